// Rows times their expert's weight, with scales and an activation on the way out.
#include "gemm/activations.cuh"
#include "gemm/factors.cuh"
#include "gemm/row_product.cuh"

namespace moelab {
namespace {

// 8-bit products are handed over before they are scaled, which only bfloat16 has the range for.
template <typename T, bool kScaled>
struct Projection {
  using Number = T;

  T *out, *pre;  // [R, width] and, if it is kept, [R, parts·width]
  const float *row_scales, *weight_scales;
  const int* tokens;
  int width;
  Function function;
  bool gated;

  template <int kParts, typename Tile>
  __device__ void finish(Pipeline<Tile>& pipeline, Job job) const {
    constexpr int kSpan = Tile::kColumns / kParts, kLanesEach = kSpan / 8;
    const int at = lane() % kLanesEach * 8, column = job.column + at;
    const bool inside = column < width;
    Eight factors[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int64_t channel = (int64_t{job.expert} * kParts + part) * width + (inside ? column : 0);
      if (kScaled) factors[part] = each([&](int i) { return weight_scales[channel + i]; });
    }
    const PerRow<float> scales(job, [&](int row) { return kScaled ? row_scales[tokens ? tokens[row] : row] : 1; });

    pipeline.take_over([&](const char* sums) {
      if (!kScaled && function == Function::kIdentity) {
        if (inside)
          copy_rows<kLanesEach, pitch(Tile::kColumns)>(out + int64_t{job.first} * width + column, width, sums,
                                                       job.count);
        return;
      }
      with_constant(function, [&](auto known) {
        for (int base = 0; finisher_row(base) < job.count; base += kLanes / kLanesEach) {
          const int nth = base + lane() / kLanesEach, line = finisher_row(nth);
          const float scale = kScaled ? scales[nth] : 1;
          if (!inside || line >= job.count) continue;
          const int64_t row = job.first + line;
          Eight z[kParts];
#pragma unroll
          for (int part = 0; part < kParts; ++part) {
            z[part] = unpack<T>(bits_at(sums + line * pitch(Tile::kColumns) + 2 * (part * kSpan + at)));
            if (kScaled) z[part] = each([&](int i) { return z[part][i] * scale * factors[part][i]; });
            if (pre) bits_at(pre + (row * kParts + part) * width + column) = pack<T>(z[part]);
          }
          const Eight value = each([&](int i) { return activate(known, z[0][i]).value; });
          bits_at(out + row * width + column) =
              pack<T>(each([&](int i) { return kParts == 2 ? value[i] * z[kParts - 1][i] : value[i]; }));
        }
      });
    });
  }
};

std::tuple<Tensor, Tensor> matmul(Tensor source, Tensor weight, std::optional<Tensor> tokens, Tensor offsets,
                                  std::optional<Tensor> row_scales, std::optional<Tensor> weight_scales,
                                  std::string function, bool gated, bool keep, bool narrow, int64_t cluster,
                                  bool ticketed) {
  const Device device(source);
  STD_TORCH_CHECK(function != "identity" || !(gated || keep), "gating and keeping need an activation");
  const ScalarType dtype = product_type(source, row_scales, weight_scales);
  const int64_t rows = tokens ? tokens->numel() : source.size(0);
  const int parts = gated ? 2 : 1, width = weight.size(1) / parts;
  const Tensor result = device.empty(dtype, rows, width), pre = device.empty(dtype, keep ? rows : 0, parts * width);

  const auto run = [&]<typename T, bool kTransposed>(T, std::bool_constant<kTransposed>) {
    using Number = NumberOf<T>;
    using Ending = Projection<Number, sizeof(T) == 1>;
    const Ending ending{aligned<Number>(result), keep ? aligned<Number>(pre) : nullptr,
                        in<float>(row_scales),   in<float>(weight_scales),
                        in<int>(tokens),         width,
                        find_function(function), gated};
    const auto with = [&]<typename Tile>(Tile) {
      const RowProduct<T, Tile, kTransposed, Ending> problem(source, weight, tokens, offsets, parts, ending);
      run_pipeline(device, problem, cluster, ticketed);
    };
    narrow ? with(NarrowTile{}) : with(WideTile{});
  };
  with_factor_type(source, [&](auto zero) {
    constexpr bool kCanTranspose = sizeof(zero) == 2;
    weight.stride(2) == 1 ? run(zero, std::false_type{}) : run(zero, std::bool_constant<kCanTranspose>{});
  });
  return {result, pre};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("matmul", TORCH_BOX(&matmul)); }

}  // namespace moelab
