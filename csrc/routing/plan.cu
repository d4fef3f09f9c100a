// The dispatch plan: a stable counting sort of the routes, and the list of row blocks that the matrix kernels walk.
#include <cub/block/block_scan.cuh>

#include "routing/queues.cuh"

namespace moelab {
namespace {

template <typename T>
struct ExpertKeys {
  const T* ids;
  int length, num_keys;
  __device__ int operator()(int route) const {
    assert_expert(ids[route], num_keys - 1);
    return key_of_id(ids[route], num_keys - 1);
  }
};

struct Plan {
  int *routes, *tokens, *rows, *offsets, *blocks, *counters;
};

// sums[i] = count(0) + ... + count(i - 1), for i up to and including `length`. `sums` may be what `count` reads at i.
template <typename Count>
__device__ void running_sums(Count count, int* sums, int length) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  constexpr int kEach = kMaxExperts / kThreads + 1;
  __shared__ Scan::TempStorage storage;
  const int first = threadIdx.x * kEach;
  int own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) own[i] = first + i < length ? count(first + i) : 0;
  Scan(storage).ExclusiveSum(own, own);
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    if (first + i <= length) sums[first + i] = own[i];
  }
  __syncthreads();
}

template <typename T>
__global__ void plan_kernel(Queues<ExpertKeys<T>> queues, Plan plan, int top_k, int num_rows, int height, int bound) {
  const int num_experts = queues.keys.num_keys - 1;
  int *starts = queues.totals(), *first_blocks = queues.spare();
  const auto offset = [&](int expert) { return min(starts[expert], num_rows); };
  queues.count();
  running_sums([&](int expert) { return starts[expert]; }, starts, num_experts);
  running_sums([&](int expert) { return (offset(expert + 1) - offset(expert) + height - 1) / height; }, first_blocks,
               num_experts);

  queues.visit([&](int route, int key, int place) {
    if (key < 0) return;
    const int row = starts[key] + place;
    plan.rows[route] = row < num_rows && key < num_experts ? row : -1;
    if (row < num_rows) plan.routes[row] = route, plan.tokens[row] = route / top_k;
  });

  const int threads = gridDim.x * kThreads;
  for (int expert = grid_thread(); expert <= num_experts; expert += threads) plan.offsets[expert] = offset(expert);
  for (int block = grid_thread(); block < bound; block += threads) {
    const int expert = bin_of(first_blocks + 1, num_experts, block);
    const bool exists = expert < num_experts;
    int* entry = plan.blocks + int64_t{3} * block;
    entry[0] = exists ? expert : 0;
    entry[1] = exists ? offset(expert) + (block - first_blocks[expert]) * height : 0;
    entry[2] = exists ? offset(expert + 1) : 0;
  }
  if (grid_thread() < 3) plan.counters[grid_thread()] = grid_thread() == 0 ? first_blocks[num_experts] : 0;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> blocked_plan(Tensor experts, int64_t num_experts,
                                                                        int64_t num_rows, int64_t height) {
  const Device device(experts);
  experts = dense(experts);
  const int64_t top_k = experts.size(1), bound = std::min(num_rows, num_rows / height + num_experts);
  const auto ints = [&](auto... sizes) { return device.empty(ScalarType::Int, sizes...); };
  const std::tuple result{ints(num_rows),        ints(num_rows), ints(experts.size(0), top_k),
                          ints(num_experts + 1), ints(bound, 3), ints(3)};
  const auto plan = std::apply([](const auto&... each) { return Plan{out<int>(each)...}; }, result);
  with_integer_type(experts, [&](auto zero) {
    using T = decltype(zero);
    const ExpertKeys<T> keys{in<T>(experts), count_routes(experts), static_cast<int>(num_experts + 1)};
    launch_on_queues(device, plan_kernel<T>, keys, plan, top_k, num_rows, height, bound);
  });
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("blocked_plan", TORCH_BOX(&blocked_plan)); }

}  // namespace moelab
