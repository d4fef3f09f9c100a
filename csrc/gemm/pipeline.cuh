// The one kernel behind all of Hopper's matrix products. Its blocks are persistent, and each warp has one role:
//
//   4 loaders      fill a ring of stages, by TMA and by gathering
//   8 multipliers  sum the stages' products in registers, and hand the tile over in shared memory, rounded to 16 bits
//   4 finishers    take it from there row by row, while the multipliers are at the next job
//
// A job is a tile of the result. The first finisher of a cluster also announces the jobs, two ahead of its own.
//
// A stage holds a common factor and then an own factor. The blocks of a cluster have the same common factor, and each
// loads a share of it for all. A `Problem` says what the roles do for one job: see row_product.cuh and weight_grad.cu.
#pragma once

#include "gemm/packed_stage.cuh"
#include "ptx/copies.cuh"

namespace moelab {

constexpr int kLoaderWarps = 4, kMultiplierWarps = 8, kFinisherWarps = 4, kLoaders = kLoaderWarps * kLanes;
constexpr int kPipelineWarps = kLoaderWarps + kMultiplierWarps + kFinisherWarps;
constexpr int kJobsAhead = 2, kJobSlots = kJobsAhead + 1;

// With FP8 in blocks, a stage also has room for `kFactors` floats: see blocks.cuh. With `kTheCodes`, its panels are
// those of packed_stage.cuh.
template <int kCommonPanels, int kOwnLines, int kNumStages, int kBlocksPerSm, int kNumFactors = 0,
          Codes kTheCodes = Codes::kNone>
struct Tile {
  static constexpr int kPanels = kCommonPanels, kStages = kNumStages, kResident = kBlocksPerSm, kFactors = kNumFactors;
  static constexpr int kColumns = kPanels * kPanel, kRows = kOwnLines;
  static constexpr bool kPacked = kTheCodes != Codes::kNone, kE2m1 = kTheCodes == Codes::kE2m1;
  static constexpr int kPanelSize = kPacked ? kPackedPanel : kPanelBytes;
  static constexpr int kCommonBytes = kPanels * kPanelSize, kStageBytes = kCommonBytes + kOwnLines * kLine;
  static constexpr int kToNextWarp = kPacked ? 32 : 16, kToNextSlab = kPacked ? 16 : kPanel;  // among a half's columns
};

// A multiplier's registers.
template <typename T, typename Tile>
using Sums = SumOf<T>[Tile::kPanels / 2][Tile::kRows / 2];

// Bytes between the handed-over rows. The padding spreads eight rows over all banks.
__host__ __device__ constexpr int pitch(int columns) { return 2 * columns + 16; }

struct Job {
  int expert;        // -1 after the last job
  int first, count;  // the rows of the plan
  int column;        // where the common factor starts
  int own_column;    // where the own one does, or if it is those rows, where their factors do
};

struct Schedule {
  int cluster;   // blocks that share the common factor
  int* tickets;  // counters of the jobs handed out and of the clusters that are done; or null, and clusters take turns
};

// Job `index` of a grid of `down` own factors by `across` common ones, as (own, common).
__device__ inline int2 grouped_order(int index, int down, int across) {
  constexpr int kGroup = 4;  // own factors that are walked together, to stay in L2
  const int first = index / (kGroup * across) * kGroup, height = min(kGroup, down - first);
  index -= first * across;
  return {first + index % height, index / height};
}

// The jobs of a result that has a [`own_width`, `common_width`] matrix for each expert.
template <typename Tile>
__device__ auto matrix_walk(const int* offsets, int num_experts, int own_width, int common_width, Schedule schedule) {
  const int down = ceil_div(own_width, Tile::kRows * schedule.cluster), across = ceil_div(common_width, Tile::kColumns);
  return [=](int ticket, int rank) -> Job {
    const int expert = ticket / (down * across);
    if (expert >= num_experts) return {-1};
    const int2 at = grouped_order(ticket % (down * across), down, across);
    const int first = offsets[expert];
    return {expert, first, offsets[expert + 1] - first, at.y * Tile::kColumns,
            (at.x * schedule.cluster + rank) * Tile::kRows};
  };
}

struct NoFactors {
  __device__ int operator()(uint32_t, Barrier) const { return 0; }
};

// One thread's view of its block's buffers.
template <typename Tile>
class Pipeline {
 public:
  struct Shared {
    char stages[Tile::kStages][Tile::kStageBytes];
    // With factors there is room only for rows that run along the common factor.
    char sums[std::max(Tile::kRows * pitch(Tile::kColumns), Tile::kFactors ? 0 : Tile::kColumns * pitch(Tile::kRows)) /
              16][16];
    float factors[Tile::kStages + 1][std::max(Tile::kFactors, 4)];  // they are read after their stage is given back
    Job jobs[kJobSlots];
    Ring<Tile::kStages>::Barriers of_stages;
    Ring<1>::Barriers of_sums;
    Ring<kJobSlots>::Barriers of_jobs;
  };

  static_assert(sizeof(Shared) * Tile::kResident <= 227 * 1024);

  __device__ Pipeline(Shared& shared, int cluster)
      : shared_(shared), stages_(shared.of_stages), sums_(shared.of_sums), jobs_(shared.of_jobs), cluster_(cluster) {}

  __device__ void init(bool gathers) const {
    stages_.init(gathers ? 1 + kLoaders : 1, kMultiplierWarps * cluster_);
    sums_.init(kMultiplierWarps, kFinisherWarps);
    jobs_.init(1, kPipelineWarps * cluster_);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }

  // One warp announces the next job to all blocks of its cluster. `walk(ticket, rank)` sees rising tickets.
  template <typename Walk>
  __device__ void announce(Walk& walk, int* tickets) {
    const int turn = announced_++, clusters = gridDim.x >> (cluster_ - 1);
    int ticket = turn * clusters + (blockIdx.x >> (cluster_ - 1));
    if (tickets && turn >= kJobsAhead)
      ticket = kJobsAhead * clusters + uniform(lane() == 0 ? atomicAdd(tickets, 1) : 0);
    const Job job = walk(ticket, lane());
    const Ring<kJobSlots> place(shared_.of_jobs, turn);
    place.await_empty();
    if (lane() < cluster_) {
      *static_cast<Job*>(__cluster_map_shared_rank(&shared_.jobs[place.slot()], lane())) = job;
      place.full().publish_in(lane());
    }
    __syncwarp();
  }

  template <typename Body>
  __device__ __forceinline__ void for_each_job(Body body) {
    while (true) {
      jobs_.await_full();
      const Job read = shared_.jobs[jobs_.slot()];
      const Job job{uniform(read.expert), uniform(read.first), uniform(read.count), uniform(read.column),
                    uniform(read.own_column)};
      if (job.expert < 0) return;
      if (lane() == 0) jobs_.empty().arrive_in(0);
      jobs_.advance();
      body(job);
    }
  }

  // The loaders' next stage. `common(to, arrival, blocks)` copies panel `loader` of the common factor. The own factor
  // is one `box(to, arrival)`, or each thread's `pieces(to)`. `factors(to, arrival)` returns the bytes that it copies.
  template <typename Common, typename Box, typename Factors = NoFactors>
  __device__ void copy_stage(int loader, Common common, Box box, Factors factors = {}) {
    // The ring would not wait for a warp that adds nothing to the stage, and could lap it.
    if (has_panel(loader) || is_spare(loader)) start_stage(loader, common);
    if (is_spare(loader) && elected()) {
      box(stage() + Tile::kCommonBytes, stages_.full());
      expect(Tile::kStageBytes, factors);
    }
    next_stage();
  }

  template <typename Common, typename Pieces, typename Factors = NoFactors>
  __device__ void gather_stage(int loader, Common common, Pieces pieces, Factors factors = {}) {
    start_stage(loader, common);
    pieces(stage() + Tile::kCommonBytes);
    stages_.full().arrive_after_pieces();
    if (is_spare(loader) && elected()) expect(Tile::kCommonBytes, factors);
    next_stage();
  }

  // The multipliers' next stage. Each `half` of them takes half of the common panels, times `kWidth` of the own factor.
  template <typename T, bool kCommonTransposed, bool kOwnTransposed, int kWidth>
  __device__ void multiply_stage(Sums<T, Tile>& sums, int half, bool add, int slices = kSlices) {
    const uint32_t at = uniform(stage());
    stages_.await_full();
    begin_products();
#pragma unroll
    for (int slice = 0; slice < slices; ++slice) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const uint64_t common = describe<kCommonTransposed>(at + (half * kSlabs + slab) * kPanelBytes, slice);
        const uint64_t own = describe<kOwnTransposed>(at + Tile::kCommonBytes, slice);
        wgmma<T, kCommonTransposed, kOwnTransposed>(Width<kWidth>{}, sums[slab], common, own, add || slice > 0);
      }
    }
    await_products();
    if (lane() < cluster_) stages_.empty().arrive_in(lane());
    next_stage();
  }

  // In place of `kCount` of those, for a packed tile. `multiply(panel, own, nth, on_free)` gets this warp's panel and
  // the own factor, and starts their products as in `multiply_packed`.
  template <int kCount, typename Multiply>
  __device__ void decode_stages(int half, Multiply multiply) {
    Barrier last{};
    const auto give_back = [&] {
      if (lane() < cluster_) last.arrive_in(lane());
    };
#pragma unroll
    for (int nth = 0; nth < kCount; ++nth) {
      const uint32_t at = uniform(stage());
      stages_.await_full();
      multiply(at + (half * kSlabs + warp() % 4 / 2) * Tile::kPanelSize, at + Tile::kCommonBytes, nth, [&] {
        if (nth > 0) give_back();
      });
      last = stages_.empty();
      next_stage();
    }
    await_products_but<0>();
    give_back();
  }

  // In place of either, for a half whose panels lie beyond the result. It leaves the tensor cores to the
  // other.
  __device__ void pass_stage() {
    stages_.await_full();
    __syncwarp();
    if (lane() < cluster_) stages_.empty().arrive_in(lane());
    next_stage();
  }

  __device__ const float* last_factors() const { return shared_.factors[(passed_ - 1) % (Tile::kStages + 1)]; }

  // Hands the sums over as `Number`s, in rows that run along the common factor or else along the own one.
  template <typename Number, bool kAlongCommon, int kWidth, typename Sums>
  __device__ void hand_over(Sums& sums, int half) {
    static_assert(kAlongCommon || !Tile::kFactors);
    constexpr int kPitch = pitch(kAlongCommon ? Tile::kColumns : Tile::kRows);
    const auto offset = [](int common, int own) {
      return kAlongCommon ? own * kPitch + 2 * common : common * kPitch + 2 * own;
    };
    const int common = half * kSlabs * kPanel + warp() % 4 * Tile::kToNextWarp + lane() / 8 % 2 * 8;
    const uint32_t first = shared_address(shared_.sums) + offset(common, lane() / 16 * 8) + lane() % 8 * kPitch;
    sums_.await_empty();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int own = 0; own < kWidth; own += 16) {
        const uint4 pairs = pack<Number>(each([&](int i) { return settled(sums[slab][own / 2 + i]); }));
        store_matrices<kAlongCommon>(first + offset(slab * Tile::kToNextSlab, own), pairs);
      }
    }
    __syncwarp();
    if (lane() == 0) sums_.full().arrive();
    sums_.advance();
  }

  // The finishers' next tile, for `read(sums)`.
  template <typename Read>
  __device__ void take_over(Read read) {
    sums_.await_full();
    read(shared_.sums[0]);
    __syncwarp();
    if (lane() == 0) sums_.empty().arrive();
    sums_.advance();
  }

 private:
  static constexpr int kSlabs = Tile::kPanels / 2;

  // Issuing a copy takes a warp long, so each has one panel. In a cluster, every other panel comes from the other
  // block.
  template <typename Common>
  __device__ void start_stage(int loader, Common common) const {
    stages_.await_empty();
    if (has_panel(loader) && elected()) common(stage() + loader * Tile::kPanelSize, stages_.full(), cluster_);
  }

  template <typename Factors>
  __device__ void expect(int bytes, Factors factors) const {
    const uint32_t to = shared_address(shared_.factors[passed_ % (Tile::kStages + 1)]);
    stages_.full().arrive_expecting(bytes + factors(to, stages_.full()));
  }

  __device__ void next_stage() { stages_.advance(), ++passed_; }
  __device__ int rank() const { return blockIdx.x & (cluster_ - 1); }
  __device__ bool has_panel(int loader) const { return loader < Tile::kPanels && (loader & (cluster_ - 1)) == rank(); }
  __device__ bool is_spare(int loader) const { return loader == kLoaderWarps - 1 - rank(); }
  __device__ uint32_t stage() const { return shared_address(shared_.stages) + stages_.slot() * Tile::kStageBytes; }

  Shared& shared_;
  Ring<Tile::kStages> stages_;
  Ring<1> sums_;
  Ring<kJobSlots> jobs_;
  int cluster_, announced_ = 0;
  unsigned passed_ = 0;  // stages
};

// The finishers copy `count` handed-over rows as they are, `kLanesEach` lanes to a row. `to` is this lane's place in
// the first row.
template <int kLanesEach, int kPitch, typename T>
__device__ void copy_rows(T* to, int64_t width, const char* sums, int count) {
  constexpr int kAtOnce = kFinisherWarps * kLanes / kLanesEach;
#pragma unroll 4
  for (int line = threadIdx.x / kLanesEach % kAtOnce; line < count; line += kAtOnce)
    bits_at(to + line * width) = bits_at(sums + line * kPitch + lane() % kLanesEach * 16);
}

// Four warps change their share of the SM's registers from the 128 that each thread starts with.
template <typename Tile, int kRegisters>
__device__ void claim_registers() {
  if constexpr (Tile::kResident > 1)
    return;
  else if constexpr (kRegisters > 128)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <typename Problem, typename Tile = Problem::Tile>
__global__ void __launch_bounds__(kPipelineWarps* kLanes, Tile::kResident)
    pipeline_kernel(const __grid_constant__ Problem problem, const Schedule schedule) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char memory[];
  Pipeline<Tile> pipeline(*reinterpret_cast<Pipeline<Tile>::Shared*>(memory), schedule.cluster);
  if (threadIdx.x == 0) pipeline.init(problem.tokens != nullptr);
  sync_cluster();
  await_previous();

  constexpr bool kTight = Tile::kPacked && Tile::kRows > 128;  // decoding takes registers beside the sums
  const int role = uniform(warp());
  if (role < kLoaderWarps) {
    claim_registers<Tile, 48>();
    pipeline.for_each_job([&](Job job) { problem.load(pipeline, job, role); });
    await_pieces();
  } else if (role < kLoaderWarps + kMultiplierWarps) {
    claim_registers<Tile, kTight ? 184 : 176>();
    Sums<typename Problem::Factor, Tile> sums{};
    pipeline.for_each_job([&](Job job)
                              __attribute__((always_inline)) { problem.multiply(pipeline, job, sums, role / 4 - 1); });
  } else {
    claim_registers<Tile, kTight ? 96 : 112>();
    auto walk = problem.walk(schedule);
    const bool announces = role == kLoaderWarps + kMultiplierWarps && blockIdx.x % schedule.cluster == 0;
#pragma unroll 1
    for (int job = 0; announces && job < kJobsAhead; ++job) pipeline.announce(walk, schedule.tickets);
    pipeline.for_each_job([&](Job job) {
      if (announces) pipeline.announce(walk, schedule.tickets);
      problem.finish(pipeline, job);
    });
    if (announces && schedule.tickets && lane() == 0) {  // the last cluster leaves both at zero for the next launch
      if (atomicAdd(schedule.tickets + 1, 1) == gridDim.x / schedule.cluster - 1)
        schedule.tickets[0] = schedule.tickets[1] = 0;
    }
  }
  if (schedule.cluster > 1) sync_cluster();  // no block may leave while another can still arrive in it
#else
  __trap();
#endif
}

// `cluster` is what moelab.kernels.cuda.tiles chose. If that chose tickets, `counters` are the plan's.
template <typename Problem>
void run_pipeline(const Device& device, const Problem& problem, int cluster, const std::optional<Tensor>& counters) {
  using Tile = Problem::Tile;
  STD_TORCH_CHECK(device.attribute(cudaDevAttrComputeCapabilityMajor) == 9, "this kernel needs a Hopper card");
  STD_TORCH_CHECK(cluster == 1 || cluster == 2, "expected a cluster of 1 or 2, got ", cluster);
  const Schedule schedule{cluster, counters ? out<int>(*counters) + 1 : nullptr};
  const int clusters = device.attribute(cudaDevAttrMultiProcessorCount) * Tile::kResident / schedule.cluster;
  const Grid grid{clusters * schedule.cluster, sizeof(typename Pipeline<Tile>::Shared), kPipelineWarps * kLanes,
                  schedule.cluster};
  check(cudaFuncSetAttribute(pipeline_kernel<Problem>, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes));
  device.chain(pipeline_kernel<Problem>, grid, problem, schedule);
}

}  // namespace moelab
