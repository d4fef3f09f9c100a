// Rows times their expert's weight, as a problem for pipeline.cuh.
//
// The weight is `wgmma`'s left factor, whose height is fixed, and the rows are its right one, whose width is not. So an
// expert's rows are padded only to a multiple of 16.
//
// An adapter is a few more stages, which multiply its second factor and the rows' products with its first.
#pragma once

#include "gemm/activations.cuh"
#include "gemm/block_factors.cuh"
#include "gemm/pipeline.cuh"

namespace moelab {

using WideTile = Tile<4, 144, 3, 1>;
using NarrowTile = Tile<2, 48, 4, 2>;           // for streaming the weights past a few rows
using BlockTile = Tile<4, 144, 3, 1, 144 + 4>;  // a factor for each row, and then for each half of the weights
template <Codes kCodes, int kRows>
using PackedTile = Tile<4, kRows, 5, 1, 0, kCodes>;

// Calls `body` with the tile for a weight with these `scales`.
template <int kRows, typename Body>
void with_packed_tile(const Tensor& scales, Body body) {
  scales.scalar_type() == ScalarType::Byte ? body(PackedTile<Codes::kE2m1, kRows>{})
                                           : body(PackedTile<Codes::kInt4, kRows>{});
}

// Finds jobs from the experts' offsets, of which a warp holds 32 at a time. Each expert's rows are cut into blocks of
// nearly equal height, and each block of a cluster takes one of them.
template <int kMostUnits>
class ExpertWalk {
 public:
  __device__ ExpertWalk(const int* offsets, int num_experts, int width, int step, Schedule schedule)
      : offsets_(offsets),
        num_experts_(num_experts),
        step_(step),
        across_((width + step - 1) / step),
        schedule_(schedule) {}

  __device__ Job operator()(int ticket, int rank) {
    for (int passed; ticket >= (passed = __shfl_sync(kWholeWarp, through_, kLanes - 1));) {
      if (base_ + kLanes >= num_experts_) return {-1};
      base_ += kLanes;
      start_ = offsets_[min(base_ + lane(), num_experts_)];
      load_ = offsets_[min(base_ + lane() + 1, num_experts_)] - start_;
      through_ = passed + warp_running_sum(down(load_) * across_);
    }
    const int owner = __popc(__ballot_sync(kWholeWarp, through_ <= ticket));
    const auto its = [&](int value) { return __shfl_sync(kWholeWarp, value, owner); };
    const int load = its(load_), index = ticket - its(through_) + down(load) * across_;
    const int2 at = grouped_order(index, down(load), across_);
    const int units = (load + kUnit - 1) / kUnit, blocks = down(load) * schedule_.cluster;
    const auto edge = [&](int block) {
      return min(load, kUnit * (block * (units / blocks) + min(block, units % blocks)));
    };
    const int block = at.x * schedule_.cluster + min(rank, schedule_.cluster - 1);
    const int expert = base_ + owner, start = its(start_);
    return {expert, start + edge(block), edge(block + 1) - edge(block), at.y * step_,
            kUnit * (padded_start(start, expert, kUnit) + edge(block) / kUnit)};
  }

 private:
  __device__ int down(int load) const {
    return ((load + kMostUnits * kUnit - 1) / (kMostUnits * kUnit) + schedule_.cluster - 1) >> (schedule_.cluster - 1);
  }

  const int* offsets_;
  int num_experts_, step_, across_;
  Schedule schedule_;
  int base_ = -kLanes, start_ = 0, load_ = 0, through_ = 0;  // of this lane's expert; the last counts jobs
};

// Finisher warp w takes the rows w, w + 4, and so on. This is its `nth`.
__device__ inline int finisher_row(int nth) { return nth * kFinisherWarps + warp() % kFinisherWarps; }

// A value for each of a finisher warp's rows, fetched ahead and spread over its lanes.
template <typename Value>
class PerRow {
 public:
  template <typename Fetch>
  __device__ PerRow(Job job, Fetch fetch) {
    const auto of = [&](int nth) {
      return finisher_row(nth) < job.count ? fetch(job.first + finisher_row(nth)) : Value{};
    };
    low_ = of(lane()), high_ = of(kLanes + lane());
  }

  // All lanes call it, and all with an `nth` below 32 or none.
  __device__ Value operator[](int nth) const { return __shfl_sync(kWholeWarp, nth < kLanes ? low_ : high_, nth); }

 private:
  Value low_, high_;
};

// Adds the `shares` floats that a finisher warp has left at the start of each of its rows, for `dots` [T·K, across].
__device__ inline void store_dots(Job job, const char* sums, int shares, const int* routes, float* dots, int across) {
  __syncwarp();
  for (int line = finisher_row(lane()); line < job.count; line += kLanes * kFinisherWarps) {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i)
      dot += i < shares ? reinterpret_cast<const float*>(sums + line * pitch(WideTile::kColumns))[i] : 0;
    dots[int64_t{routes[job.first + line]} * across + job.column / WideTile::kColumns] = dot;
  }
}

// `kTransposed` weights [E, N, M] have their unit stride along N. With two `parts`, the first half of a tile is from
// the first half of N, and the second from the same columns of the second. `Ending` has the finishers' part.
template <typename T, typename TileOf, bool kTransposed, typename Ending>
struct RowProduct {
  using Factor = T;
  using Tile = TileOf;
  static constexpr int kRankStep = Tile::kPacked ? kPackedLine : kLine;  // bytes of an adapter's rows in a stage

  Boxes weight;
  Spans spans;
  const char* source;
  const typename Ending::Number* bias;  // [E, N], or null. Not with a scale for each row
  const int *tokens, *offsets;          // without tokens, `source` holds the rows
  int num_experts, parts, width, depth_bytes;
  Ending ending;
  BlockFactors factors;  // only of a `BlockTile`
  Boxes group_scales;    // only of a `PackedTile`
  int group_shift;
  Boxes adapter;
  Spans low_spans;
  const char* low;
  int rank_bytes = 0, summed_bytes;  // of a row of the adapter; and of a row with it, each part in whole lines

  RowProduct(const Tensor& rows, const Tensor& weights, const std::optional<Tensor>& biases,
             const std::optional<Tensor>& row_tokens, const Tensor& row_offsets, int num_parts, Ending end)
      : source(reinterpret_cast<const char*>(aligned<T>(rows))),
        bias(aligned<typename Ending::Number>(biases)),
        tokens(in<int>(row_tokens)),
        offsets(in<int>(row_offsets)),
        num_experts(weights.size(0)),
        parts(num_parts),
        width(weights.size(1) * (Tile::kPacked && kTransposed ? 2 : 1) / parts),
        depth_bytes(rows.size(1) * sizeof(T)),
        ending(end),
        summed_bytes(depth_bytes) {
    const bool suits = Tile::kPacked ? weights.size(2) * (kTransposed ? 1 : 2) == rows.size(1)
                                     : weights.size(2) == rows.size(1) && weights.scalar_type() == rows.scalar_type();
    STD_TORCH_CHECK(suits && row_offsets.numel() == num_experts + 1,
                    "the weight does not suit the rows or the offsets");
    weight = boxes_of(weights, kTransposed, kPanel, Tile::kPacked ? kPackedLine : 0);
    if (!tokens) spans = Spans(source, rows.size(0), depth_bytes, Tile::kRows);
  }

  // For a `PackedTile`, whose `weights` are the bytes [E, N, M/2] or their transpose.
  void set_scales(const Tensor& scales) {
    group_shift = Packing(kTransposed ? parts * width : depth_bytes / sizeof(T), scales).shift;
    group_scales = boxes_of(scales, false, 2, kLine);
  }

  // `low_rows` are [R, r]. `second` is [E, N, r] and lies as the weight does, or if that is packed is contiguous.
  void set_adapter(const std::optional<Tensor>& low_rows, const std::optional<Tensor>& second) {
    if (!low_rows) return;
    STD_TORCH_CHECK(sizeof(T) == 2 && second && second->size(2) == low_rows->size(1) && second->size(2) % 16 == 0,
                    "an adapter needs 16-bit rows, and a rank that is a multiple of 16");
    low = reinterpret_cast<const char*>(aligned<T>(*low_rows)), rank_bytes = low_rows->size(1) * sizeof(T);
    summed_bytes = (ceil_div(depth_bytes, kLine) + ceil_div(rank_bytes, kRankStep)) * kLine;
    adapter = boxes_of(*second, kTransposed && !Tile::kPacked, kPanel, Tile::kPacked ? kPackedLine : 0);
    if (!tokens) low_spans = Spans(low, low_rows->size(0), rank_bytes, Tile::kRows);
  }

  __device__ auto walk(Schedule schedule) const {
    return ExpertWalk<Tile::kRows / kUnit>(offsets, num_experts, width, Tile::kColumns / parts, schedule);
  }

  // Calls `body` with the job's rows, rounded up to a unit, as a constant.
  template <int kRows = Tile::kRows, typename Body>
  __device__ __forceinline__ static void with_height(Job job, Body body) {
    if constexpr (kRows > kUnit) {
      if (job.count <= kRows - kUnit) return with_height<kRows - kUnit>(job, body);
    }
    body(Width<kRows>{});
  }

  // The weight's row at which a panel of the job starts.
  __device__ int column_of(Job job, int panel) const {
    const bool second_part = parts == 2 && panel >= Tile::kPanels / 2;
    return job.column + panel * kPanel + (second_part ? width - Tile::kColumns / 2 : 0);
  }

  // The copy of the panel at `column` of the weight or the adapter, from `byte` of a row on.
  template <bool kOfAdapter>
  __device__ auto panel_copy(int expert, int column, int byte) const {
    return [=, this](uint32_t to, Barrier arrival, int blocks) {
      const Boxes& boxes = kOfAdapter ? adapter : weight;
      const int row = kTransposed ? byte / 2 : column, inner = kTransposed ? column : byte / 2;
      if constexpr (!Tile::kPacked) {
        boxes.copy(to, arrival, {kTransposed ? 2 * column : byte, row, expert, 0}, blocks);
      } else {  // an adapter has no use for scales, but every stage expects them
        boxes.copy(to, arrival, {kOfAdapter ? byte : inner / 2, kOfAdapter ? column : row, expert, 0}, blocks);
        const int4 at{row * (Tile::kE2m1 ? 1 : 2), inner / kRun >> group_shift, expert, 0};
        group_scales.copy(to + kPackedCodes, arrival, kOfAdapter ? int4{} : at, blocks);
      }
    };
  }

  __device__ void load(Pipeline<Tile>& pipeline, Job job, int loader) const {
    load_weight(pipeline, job, loader);
#pragma unroll 1
    for (int byte = 0; sizeof(T) == 2 && byte < rank_bytes; byte += kRankStep) {
      const auto panel = panel_copy<true>(job.expert, column_of(job, loader), byte);
      const auto box = [&](uint32_t to, Barrier arrival) {
        low_spans.copy(to, arrival, byte, job.first, job.count, 1);
      };
      const auto pieces = [&](uint32_t to) {
        const int piece = threadIdx.x % 8;
#pragma unroll 1
        for (int line = threadIdx.x / 8; line < job.count; line += kUnit)
          copy_piece(to + swizzled(line, piece), row_at(low + byte + 16 * piece, job.first + line, rank_bytes),
                     byte + 16 * piece < rank_bytes);
      };
      tokens ? pipeline.gather_stage(loader, panel, pieces) : pipeline.copy_stage(loader, panel, box);
    }
  }

  __device__ void load_weight(Pipeline<Tile>& pipeline, Job job, int loader) const {
    const int column = column_of(job, loader);
    const auto panel = [&](int byte) { return panel_copy<false>(job.expert, column, byte); };
    const auto its_factors = [&](int byte) {
      return [=, this](uint32_t to, Barrier arrival) {
        if constexpr (Tile::kFactors == 0) return 0;
        copy_bytes(to, factors.of_row(byte / kLine, job.own_column), factors.size() * Tile::kRows, arrival);
        const int tile = job.column * parts / Tile::kColumns;
        copy_bytes(to + 4 * Tile::kRows, factors.of_weight(job.expert, tile, byte / kLine), 16, arrival);
        return factors.size() * Tile::kRows + 16;
      };
    };
    if (!tokens) {
#pragma unroll 1
      for (int byte = 0; byte < depth_bytes; byte += kLine) {
        pipeline.copy_stage(
            loader, panel(byte),
            [&](uint32_t to, Barrier arrival) { spans.copy(to, arrival, byte, job.first, job.count, 1); },
            its_factors(byte));
      }
      return;
    }
    // Eight threads gather a line, and all a unit. Lines past the job's last row repeat it, or if the job has
    // none, the last of its cluster.
    static_assert(kLoaders / 8 == kUnit);
    const int line = threadIdx.x / 8, piece = threadIdx.x % 8;
    with_height(job, [&]<int kRows>(Width<kRows>) {
      int token[kRows / kUnit];
#pragma unroll
      for (int unit = 0; unit < kRows / kUnit; ++unit)
        token[unit] = tokens[job.first + min(unit * kUnit + line, job.count - 1)];
#pragma unroll 1
      for (int byte = 0; byte < depth_bytes; byte += kLine) {
        const char* from[kRows / kUnit];
#pragma unroll
        for (int unit = 0; unit < kRows / kUnit; ++unit)
          from[unit] = row_at(source + byte + 16 * piece, token[unit], depth_bytes);
        pipeline.gather_stage(
            loader, panel(byte),
            [&](uint32_t to) {
#pragma unroll
              for (int unit = 0; unit < kRows / kUnit; ++unit)
                copy_piece(to + swizzled(line, piece) + unit * kUnit * kLine, from[unit],
                           byte + 16 * piece < depth_bytes);
            },
            its_factors(byte));
      }
    });
  }

  // The bias joins the sums before they are rounded: as their start, or in FP8 once they are scaled. A thread has two
  // columns of each panel.
  __device__ void take_bias(Job job, Sums<T, Tile>& sums, int half) const {
    constexpr int kSlabs = Tile::kPanels / 2;
    const auto* own = bias + int64_t{job.expert} * parts * width;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      const int column =
          column_of(job, half * kSlabs) + slab * Tile::kToNextSlab + warp() % 4 * Tile::kToNextWarp + lane() / 4;
      const float values[] = {own[min(column, parts * width - 1)], own[min(column + 8, parts * width - 1)]};
#pragma unroll
      for (int i = 0; i < Tile::kRows / 2; ++i)
        sums[slab][i] = settled(sizeof(T) == 1 ? sums[slab][i] + values[i / 2 % 2] : values[i / 2 % 2]);
    }
  }

  template <int kRows>
  __device__ void decode_stages(Pipeline<Tile>& pipeline, Sums<T, Tile>& sums, int half, int byte) const {
    const auto packed = [&](uint32_t panel, uint32_t own, int nth, auto on_free) {
      multiply_packed<Tile::kE2m1, kTransposed, kRows>(sums, panel, own, Tile::kE2m1 ? 0 : group_shift,
                                                       nth > 0 || byte > 0 || bias, on_free);
    };
    const auto unpacked = [&](uint32_t panel, uint32_t own, int, auto) { multiply_unpacked<kRows>(sums, panel, own); };
#pragma unroll 1
    for (; byte + (kBurst - 1) * kLine < depth_bytes; byte += kBurst * kLine)
      pipeline.template decode_stages<kBurst>(half, packed);
#pragma unroll 1
    for (; byte < depth_bytes; byte += kLine) pipeline.template decode_stages<1>(half, packed);
#pragma unroll 1
    for (; byte < summed_bytes; byte += kLine) pipeline.template decode_stages<1>(half, unpacked);
  }

  __device__ __forceinline__ void multiply(Pipeline<Tile>& pipeline, Job job, Sums<T, Tile>& sums, int half) const {
    if constexpr (sizeof(T) == 2 && Ending::kTakesBias) {
      if (bias) take_bias(job, sums, half);
    }
    int start = 0;
    if (half && column_of(job, Tile::kPanels / 2) >= parts * width) {
      for (; start < summed_bytes; start += kLine) pipeline.pass_stage();
    }
    with_height(job, [&]<int kRows>(Width<kRows>) {
      if constexpr (Tile::kPacked) decode_stages<kRows>(pipeline, sums, half, start);
#pragma unroll 1
      for (int byte = start; !Tile::kPacked && byte < summed_bytes; byte += kLine) {
        pipeline.template multiply_stage<T, kTransposed, false, kRows>(sums, half,
                                                                       byte > 0 || (sizeof(T) == 2 && bias));
        if constexpr (Tile::kFactors > 0) {
          const float *own = pipeline.last_factors(), common = own[Tile::kRows + half];
          const auto* exponents = reinterpret_cast<const uint8_t*>(own);
          const auto times = [&](float sum, float factor, int, int) { return sum * (factor * common); };
          if (!factors.powers) {
            rescale<kRows>(sums, own, times);
          } else if (!are_ones<kRows>(exponents, common)) {
            rescale<kRows>(sums, exponents, times);
          }
        }
      }
      if constexpr (Tile::kFactors > 0 && Ending::kTakesBias) {
        if (bias) take_bias(job, sums, half);
      }
      pipeline.template hand_over<typename Ending::Number, true, kRows>(sums, half);
    });
  }

  __device__ void finish(Pipeline<Tile>& pipeline, Job job) const {
    switch (ending.activation.layout) {
      case Layout::kUngated: return ending.template finish<Layout::kUngated>(pipeline, job);
      case Layout::kHalves: return ending.template finish<Layout::kHalves>(pipeline, job);
      default:
        if constexpr (Tile::kFactors == 0 && !Tile::kPacked) ending.template finish<Layout::kPairs>(pipeline, job);
    }
  }
};

}  // namespace moelab
