// A stage of pipeline.cuh whose common factor has 4 bits. The multipliers decode it into the registers from which
// `wgmma` can take its left factor, one instruction's worth at a time, while the tensor cores are at the last.
//
// A panel is 64 rows of the weight as it is stored, by two runs. A transposed weight sums over the rows, and the other
// over the runs. Either way a warp has 32 neighbouring columns of the result, 16 in each of its two slabs.
#pragma once

#include "gemm/nibbles.cuh"
#include "ptx/barriers.cuh"
#include "ptx/wgmma.cuh"

namespace moelab {

constexpr int kPackedLine = 32, kPackedCodes = kPanel * kPackedLine;  // bytes
constexpr int kPackedPanel = kPackedCodes + 2 * kLine;                // with a line of scales for each run

constexpr int kPending = 2;  // products that may run while the next is decoded
// Stages after which all products are awaited. One that ran on over a loop's end would make ptxas reserve registers for
// a second copy of its sums.
constexpr int kBurst = 4;

// Eight rows' scales are in the order in which `load_matrices` gives out their codes.
template <bool kE2m1, bool kTransposed>
__device__ uint32_t load_scales(uint32_t line, int first) {
  constexpr int kSize = kE2m1 ? 1 : 2;
  const uint32_t at = line + kSize * (first + (kTransposed ? lane() % 4 * 2 : lane() / 4));
  return scale_pair<kE2m1>(load_shared<kTransposed ? 2 * kSize : kSize>(at), 0, kTransposed);
}

// `panel` is this warp's, and `own` the stage's other factor. It returns while the last products run, and calls
// `on_free()` once those of the stage before have ended.
template <bool kE2m1, bool kTransposed, int kWidth, typename Sums, typename OnFree>
__device__ void multiply_packed(Sums& sums, uint32_t panel, uint32_t own, int shift, bool add, OnFree on_free) {
  uint2 words[4], scales[4];
  const auto fetch = [&](int quarter) {
    const int side = warp() % 2, step = quarter / 2, run = kTransposed ? side : step;
    const int first = (kTransposed ? step : side) * kRun + quarter % 2 * 16;
    words[quarter] = load_two_matrices<kTransposed>(panel + (first + lane() % 16) * kPackedLine + run * 16);
    const uint32_t line = panel + kPackedCodes + (shift ? 0 : run * kLine);
    scales[quarter] = {load_scales<kE2m1, kTransposed>(line, first), load_scales<kE2m1, kTransposed>(line, first + 8)};
  };
  fetch(0);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    if (quarter < 3) fetch(quarter + 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto pair = [&](int word, int j) {
        const uint2 codes = words[quarter], factors = scales[quarter];
        return decode_pair<kE2m1>(word ? codes.y : codes.x, 2 * i + j, word ? factors.y : factors.x);
      };
      await_products_but<kPending>();
      if (2 * quarter + i == kPending) on_free();
      const uint4 left = settled(kTransposed ? uint4{pair(0, 0), pair(0, 1), pair(1, 0), pair(1, 1)}
                                             : uint4{pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)});
      const int slab = kTransposed ? i : quarter % 2, slice = kTransposed ? quarter : quarter / 2 * 2 + i;
      begin_products();
      wgmma(Width<kWidth>{}, sums[slab], left, describe<false>(own, slice), add || slice > 0);
      commit_products();
    }
  }
}

// The same for a panel of bfloat16, whose lines hold one slice.
template <int kWidth, typename Sums>
__device__ void multiply_unpacked(Sums& sums, uint32_t panel, uint32_t own) {
  const uint32_t at = panel + (warp() % 2 * kRun + lane() % 16) * kPackedLine + lane() / 16 * 16;
  const uint4 left[] = {load_matrices(at), load_matrices(at + 16 * kPackedLine)};
  begin_products();
#pragma unroll
  for (int slab = 0; slab < 2; ++slab) wgmma(Width<kWidth>{}, sums[slab], left[slab], describe<false>(own, 0), true);
  commit_products();
}

}  // namespace moelab
