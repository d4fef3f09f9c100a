// The output's gradient, taken back through w2 and the activation. See its namesake in moelab.kernels.reference.
#include "activations.cuh"
#include "row_product.cuh"

namespace moelab {
namespace {

template <typename T>
struct Differentiation {
  using Number = T;
  static constexpr int kBatch = 2, kAhead = 4;  // rows whose pre-activation a warp loads at once, and prefetches

  const T* pre;
  const float* weights;
  const int* routes;
  T *d_pre, *weighted;
  float* dots;  // [T·K, across]. Each column of tiles has its own, because adding atomically would not repeat.
  int width, across;
  Function function;
  bool gated;

  // A warp takes a row of the tile.
  template <int kParts, typename Tile>
  __device__ void finish(Pipeline<Tile>& pipeline, Job job) const {
    static_assert(Tile::kColumns == 8 * kLanes);
    const int column = job.column + 8 * lane();
    const PerRow<int> route(job, [&](int row) { return routes[row]; });
    const PerRow<float> weight(job, [&](int row) { return weights[routes[row]]; });
    const auto exists = [&](int nth) { return column < width && finisher_row(nth) < job.count; };
    const int64_t first = job.first + finisher_row(0);
    const auto place = [&](auto* rows, int parts, int nth, int part) {
      return row_at(rows + first * parts * width + column, nth * kFinisherWarps * parts + part, sizeof(T) * width);
    };
    const auto for_batch = [&](int base, auto body) {
#pragma unroll
      for (int i = 0; i < kBatch * kParts; ++i) {
        if (exists(base + i / kParts)) body(i / kParts, i % kParts, place(pre, kParts, base + i / kParts, i % kParts));
      }
    };
    const auto announce = [](int, int, const T* address) { prefetch(address); };

    for (int base = 0; base < kAhead; base += kBatch) for_batch(base, announce);
    pipeline.take_over([&](const char* sums) {
      for (int base = 0; finisher_row(base) < job.count; base += kBatch) {
        uint4 kept[kBatch][kParts];
        for_batch(base, [&](int i, int part, const T* address) { kept[i][part] = __ldcs(reinterpret_cast<const uint4*>(address)); });
        for_batch(base + kAhead, announce);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int nth = base + i;
          const float scale = weight[nth];
          float dot = 0;
          if (exists(nth)) {
            const Eight grad = unpack<T>(bits_at(sums + finisher_row(nth) * pitch(Tile::kColumns) + 16 * lane()));
            const EightActivated gate = activate(function, unpack<T>(kept[i][0]));
            const Eight up = kParts == 2 ? unpack<T>(kept[i][kParts - 1]) : each([](int) { return 1.f; });
            const Eight hidden = each([&](int j) { return gate.value[j] * up[j]; });
            const auto store = [&](T* to, auto make) { bits_at(to) = pack<T>(each(make)); };
            store(place(d_pre, kParts, nth, 0), [&](int j) { return grad[j] * scale * gate.slope[j] * up[j]; });
            if (kParts == 2) store(place(d_pre, kParts, nth, 1), [&](int j) { return grad[j] * scale * gate.value[j]; });
            if (weighted) store(place(weighted, 1, nth, 0), [&](int j) { return hidden[j] * scale; });
#pragma unroll
            for (int j = 0; j < 8; ++j) dot += grad[j] * hidden[j];
          }
          float* slot = dots + int64_t{route[nth]} * across + job.column / Tile::kColumns;
          dot = warp_sum(dot);
          if (lane() == 0 && exists(nth)) *slot = dot;
        }
      }
    });
  }
};

// `weight` is w2 transposed.
std::tuple<Tensor, Tensor, Tensor> activation_grad(Tensor dy, Tensor weight, Tensor pre, Tensor weights, Tensor routes,
                                                   Tensor tokens, Tensor offsets, std::string function, bool gated,
                                                   bool keep, int64_t cluster, int64_t group, bool ticketed) {
  const Device device(dy);
  device.bind_context();
  const int rows = pre.size(0), width = weight.size(1), across = ceil_div(width, WideTile::kColumns);
  const Tensor d_pre = device.empty(dy.scalar_type(), rows, pre.size(1));
  const Tensor weighted = device.empty(dy.scalar_type(), keep ? rows : 0, width);
  const Tensor dots = device.empty(ScalarType::Float, weights.numel(), across);
  check(cudaMemsetAsync(out<float>(dots), 0, dots.numel() * sizeof(float), device.stream()));
  with_half_type(dy, [&]<typename T>(T) {
    const Differentiation<T> ending{aligned<T>(pre), in<float>(weights), in<int>(routes), aligned<T>(d_pre),
                                    keep ? aligned<T>(weighted) : nullptr, out<float>(dots), width, across, find_function(function), gated};
    const RowProduct<T, WideTile, true, Differentiation<T>> problem(dy, weight, tokens, offsets, 1, ending);
    run_pipeline(device, problem, {cluster, group, ticketed});
  });
  return {d_pre, dots, weighted};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("activation_grad", TORCH_BOX(&activation_grad)); }

}  // namespace moelab
