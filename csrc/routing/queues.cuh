// Each item's place in the queue of those with its key: the heart of the plan, of pruning and of SWIPE.
//
// A block owns a tile of the items, and each of its warps a segment of that tile. Once a warp knows how
// many of each key come before its segment, it hands out places in order and waits for no other warp.
// Only counts are added atomically, so the result repeats.
//
// `Keys` has `length`, `num_keys` and `int operator()(int item)`, which is in [0, num_keys).
#pragma once

#include "common.cuh"

namespace moelab {

constexpr int kMaxTiles = 64;
constexpr int kOneLaunch = 8192;  // up to here each block counts all the items itself

// Calls `body(item, key)` on the items from `first` up to `stop`, with several loads in flight.
template <typename Keys, typename Body>
__device__ void for_each_key(Keys keys, int first, int stop, Body body) {
  constexpr int kAhead = 8;
  for (first += threadIdx.x; first < stop; first += kAhead * kThreads) {
    int loaded[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) loaded[i] = keys(min(first + i * kThreads, stop - 1));
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * kThreads < stop) body(first + i * kThreads, loaded[i]);
    }
  }
}

template <typename Keys>
__global__ void count_tiles_kernel(Keys keys, int tile, int* table) {
  extern __shared__ int counts[];
  for (int key = threadIdx.x; key < keys.num_keys; key += kThreads) counts[key] = 0;
  __syncthreads();
  const int first = blockIdx.x * tile;
  for_each_key(keys, first, min(first + tile, keys.length), [&](int, int key) { atomicAdd(&counts[key], 1); });
  __syncthreads();
  for (int key = threadIdx.x; key < keys.num_keys; key += kThreads)
    table[blockIdx.x * keys.num_keys + key] = counts[key];
}

template <typename Keys>
struct Queues {
  // Shared memory has a row of counts for the earlier tiles, one for each warp, and one for the later tiles.
  static constexpr int kRows = kWarps + 2;

  Keys keys;
  int tile;
  const int* table;  // [tiles, num_keys] counts, or null in a single launch

  __device__ int* row(int index) const {
    extern __shared__ int counts[];
    return counts + index * keys.num_keys;
  }

  // After `count`: how often each key occurs in all, and before this warp's next item; and a row that is free.
  __device__ int* totals() const { return row(0); }
  __device__ int* ahead() const { return row(1 + warp()); }
  __device__ int* spare() const { return row(kRows - 1); }

  // The whole block calls it, before it touches global memory.
  __device__ void count() const {
    for (int i = threadIdx.x; i < kRows * keys.num_keys; i += kThreads) row(0)[i] = 0;
    await_previous();
    __syncthreads();
    const int first = blockIdx.x * tile, stop = min(first + tile, keys.length), segment = tile / kWarps;
    for_each_key(keys, table ? first : 0, table ? stop : keys.length, [&](int item, int key) {
      atomicAdd(&row(item < first ? 0 : item >= stop ? kRows - 1 : 1 + (item - first) / segment)[key], 1);
    });
    if (table) {
      const auto counted = [&](int cell) { return table[cell]; };
      for_each_key(counted, 0, gridDim.x * keys.num_keys, [&](int cell, int count) {
        const int other = cell / keys.num_keys;
        if (other != blockIdx.x)
          atomicAdd(&row(other < blockIdx.x ? 0 : kRows - 1)[cell - other * keys.num_keys], count);
      });
    }
    __syncthreads();
    for (int key = threadIdx.x; key < keys.num_keys; key += kThreads) {
      int sum = row(0)[key];
      for (int index = 1; index < kRows; ++index) {
        const int count = row(index)[key];
        row(index)[key] = sum;
        sum += count;
      }
      totals()[key] = sum;
    }
    __syncthreads();
  }

  // Calls `body(item, key, place)` on this warp's items, 32 at a time and in order. All lanes take part in
  // each call; beyond the last item their key is -1.
  template <typename Body>
  __device__ void visit(Body body) const {
    const int segment = tile / kWarps, first = blockIdx.x * tile + warp() * segment;
    const int stop = min(first + segment, keys.length);
    const auto key_of = [&](int item) { return item < stop ? keys(item) : -1; };
    int next = key_of(first + lane());
    for (int item = first + lane(); item - lane() < stop; item += kLanes) {
      const int key = next;
      next = key_of(item + kLanes);
      const unsigned alike = __match_any_sync(kWholeWarp, key);
      const int place = key < 0 ? 0 : ahead()[key] + __popc(alike & ((1u << lane()) - 1));
      __syncwarp();
      if (key >= 0 && alike >> lane() == 1) ahead()[key] = place + 1;
      __syncwarp();
      body(item, key, place);
    }
  }
};

// Launches `kernel(queues, arguments...)`, after a launch that counts the tiles if the items are many.
template <typename Keys, typename... Parameters, typename... Arguments>
void launch_on_queues(const Device& device, void (*kernel)(Queues<Keys>, Parameters...), Keys keys,
                      Arguments... arguments) {
  STD_TORCH_CHECK(keys.num_keys <= kMaxExperts + 1, "at most ", kMaxExperts, " experts, got ", keys.num_keys - 1);
  const int tile = ceil_div(std::max(keys.length, 1), kMaxTiles * kThreads) * kThreads;
  const int tiles = ceil_div(std::max(keys.length, 1), tile);
  const size_t row_bytes = keys.num_keys * sizeof(int);
  std::optional<Tensor> table;
  if (keys.length > kOneLaunch) {
    table = device.empty(ScalarType::Int, tiles, keys.num_keys);
    device.launch(count_tiles_kernel<Keys>, tiles, row_bytes, keys, tile, out<int>(*table));
  }
  const Grid grid{tiles, Queues<Keys>::kRows * row_bytes};
  device.chain(kernel, grid, Queues<Keys>{keys, tile, in<int>(table)}, arguments...);
}

// The length of `Keys`. The bound leaves room for an int to step past the end.
inline int count_routes(const Tensor& ids) {
  STD_TORCH_CHECK(ids.numel() <= 1 << 30, "one call takes at most 2^30 routes, got ", ids.numel());
  return ids.numel();
}

// Empty slots queue under a key of their own, after the experts'.
__device__ inline int key_of_id(int64_t id, int64_t num_experts) {
  return id >= 0 && id < num_experts ? id : num_experts;
}

}  // namespace moelab
