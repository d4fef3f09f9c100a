// The output's gradient, taken back through w2 and the activation. See its namesake in moelab.kernels.reference.
#include "gemm/activations.cuh"
#include "gemm/row_product.cuh"

namespace moelab {
namespace {

template <typename T>
struct Differentiation {
  using Number = T;
  static constexpr int kBatch = 2, kAhead = 6;  // rows whose pre-activation a warp loads at once, and prefetches

  const T* pre;
  const float* weights;
  const int* routes;
  T *d_pre, *weighted;
  float* dots;  // [T·K, across]. Each column of tiles has its own, because adding atomically would not repeat.
  int width, across;
  Function function;
  bool gated;

  // A warp takes a row of the tile. Each lane leaves its share of the row's dot product where it found its sums.
  template <int kParts, typename Tile>
  __device__ void finish(Pipeline<Tile>& pipeline, Job job) const {
    static_assert(Tile::kColumns == 8 * kLanes);
    const int column = job.column + 8 * lane(),
              rows = (job.count - finisher_row(0) + kFinisherWarps - 1) / kFinisherWarps;
    const int own_rows = column < width ? rows : 0;
    const PerRow<float> weight(job, [&](int row) { return weights[routes[row]]; });
    const int64_t first = job.first + finisher_row(0);
    const auto place = [&](auto* matrix, int parts, int nth, int part) {
      return row_at(matrix + first * parts * width + column, nth * kFinisherWarps * parts + part, sizeof(T) * width);
    };
    uint4 next[kBatch * kParts] = {};
    const auto fetch = [&](int base) {
#pragma unroll
      for (int i = 0; i < kBatch * kParts; ++i) {
        const int nth = base + i / kParts;
        const T* address = place(pre, kParts, nth, i % kParts);
        if (nth < own_rows) next[i] = __ldcs(reinterpret_cast<const uint4*>(address));
        prefetch(place(pre, kParts, nth + kAhead, i % kParts), nth + kAhead < own_rows);
      }
    };
    for (int i = 0; i < kAhead * kParts; ++i)
      prefetch(place(pre, kParts, i / kParts, i % kParts), i / kParts < own_rows);
    fetch(0);

    pipeline.take_over([&](char* sums) {
      const auto sums_of = [&](int nth) { return sums + finisher_row(nth) * pitch(Tile::kColumns); };
      with_constant(function, [&](auto known) {
        for (int base = 0; base < rows; base += kBatch) {
          uint4 kept[kBatch * kParts], grads[kBatch];
          float scales[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch * kParts; ++i) kept[i] = next[i];
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            grads[i] = bits_at(sums_of(base + i) + 16 * lane()), scales[i] = weight[base + i];
          __syncwarp();
          fetch(base + kBatch);
#pragma unroll
          for (int i = 0; i < kBatch; ++i) {
            const int nth = base + i;
            const Eight grad = unpack<T>(grads[i]), gate = unpack<T>(kept[i * kParts]);
            const Eight up = kParts == 2 ? unpack<T>(kept[i * kParts + kParts - 1]) : each([](int) { return 1.f; });
            Eight d_gate, d_up, scaled;
            float dot = 0;
#pragma unroll
            for (int j = 0; j < 8; ++j) {
              const auto [value, slope] = activate(known, gate[j]);
              const float hidden = value * up[j], back = grad[j] * scales[i];
              d_gate[j] = back * slope * up[j], d_up[j] = back * value, scaled[j] = hidden * scales[i];
              dot += grad[j] * hidden;
            }
            store(place(d_pre, kParts, nth, 0), pack<T>(d_gate), nth < own_rows);
            if (kParts == 2) store(place(d_pre, kParts, nth, 1), pack<T>(d_up), nth < own_rows);
            store(place(weighted, 1, nth, 0), pack<T>(scaled), weighted && nth < own_rows);
            reinterpret_cast<float*>(sums_of(nth))[lane()] = nth < own_rows ? dot : 0;
          }
        }
      });
      __syncwarp();
      for (int nth = lane(); nth < rows; nth += kLanes) {
        float dot = 0;
#pragma unroll
        for (int i = 0; i < kLanes; ++i) dot += reinterpret_cast<float*>(sums_of(nth))[i];
        dots[int64_t{routes[job.first + finisher_row(nth)]} * across + job.column / Tile::kColumns] = dot;
      }
    });
  }
};

// `weight` is w2 transposed.
std::tuple<Tensor, Tensor, Tensor> activation_grad(Tensor dy, Tensor weight, Tensor pre, Tensor weights, Tensor routes,
                                                   Tensor tokens, Tensor offsets, std::string function, bool gated,
                                                   bool keep, int64_t cluster, bool ticketed) {
  const Device device(dy);
  const int rows = pre.size(0), width = weight.size(1), across = ceil_div(width, WideTile::kColumns);
  const Tensor d_pre = device.empty(dy.scalar_type(), rows, pre.size(1));
  const Tensor weighted = device.empty(dy.scalar_type(), keep ? rows : 0, width);
  const Tensor dots = device.empty(ScalarType::Float, weights.numel(), across);
  device.filled<float>(dots, 0);
  with_half_type(dy, [&]<typename T>(T) {
    const Differentiation<T> ending{aligned<T>(pre),
                                    in<float>(weights),
                                    in<int>(routes),
                                    aligned<T>(d_pre),
                                    keep ? aligned<T>(weighted) : nullptr,
                                    out<float>(dots),
                                    width,
                                    across,
                                    find_function(function),
                                    gated};
    const RowProduct<T, WideTile, true, Differentiation<T>> problem(dy, weight, tokens, offsets, 1, ending);
    run_pipeline(device, problem, cluster, ticketed);
  });
  return {d_pre, dots, weighted};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("activation_grad", TORCH_BOX(&activation_grad)); }

}  // namespace moelab
