// Histograms and running sums, row by row.
#include <cub/block/block_scan.cuh>

#include "common.cuh"

namespace moelab {
namespace {

constexpr int kChunk = 16 * kThreads;  // ids that one block counts
constexpr int kSharedBins = 8192;

template <typename T>
__global__ void histogram_kernel(const T* ids, int* counts, int64_t length, int64_t num_bins) {
  extern __shared__ int own[];
  const int64_t chunks = ceil_div(length, kChunk), row = blockIdx.x / chunks, first = blockIdx.x % chunks * kChunk;
  const int shared_bins = num_bins <= kSharedBins ? num_bins : 0;
  counts += row * num_bins;
  for (int bin = threadIdx.x; bin < shared_bins; bin += kThreads) own[bin] = 0;
  __syncthreads();
  for (int64_t i = first + threadIdx.x; i < min(first + kChunk, length); i += kThreads) {
    const int64_t id = ids[row * length + i];
    if (id < 0 || id >= num_bins) continue;
    if (shared_bins) {
      atomicAdd(&own[id], 1);
    } else {
      atomicAdd(&counts[id], 1);
    }
  }
  __syncthreads();
  for (int bin = threadIdx.x; bin < shared_bins; bin += kThreads) {
    if (own[bin]) atomicAdd(&counts[bin], own[bin]);
  }
}

Tensor histogram(Tensor ids, int64_t num_bins) {
  const Device device(ids);
  ids = dense(ids);
  const int64_t rows = ids.size(0), length = ids.size(1);
  const Tensor counts = device.empty(ScalarType::Int, rows, num_bins);
  if (counts.numel() == 0) return counts;
  device.filled<int>(counts, 0);
  with_integer_type(ids, [&](auto zero) {
    using T = decltype(zero);
    device.launch(histogram_kernel<T>, rows * ceil_div(length, kChunk),
                  num_bins <= kSharedBins ? num_bins * sizeof(int) : 0, in<T>(ids), out<int>(counts), length, num_bins);
  });
  return counts;
}

// One block walks each row: rows of counts are short. Unsigned sums wrap as torch's do.
template <typename T>
__global__ void scan_kernel(const T* counts, T* sums, int64_t length, bool exclusive) {
  using Scan = cub::BlockScan<uint64_t, kThreads>;
  __shared__ Scan::TempStorage storage;
  const int64_t row = blockIdx.x * length;
  uint64_t carried = 0;
  for (int64_t first = 0; first < length; first += kThreads) {
    const int64_t i = first + threadIdx.x;
    uint64_t own = i < length ? counts[row + i] : 0, before, total;
    Scan(storage).ExclusiveSum(own, before, total);
    if (i < length) sums[row + i] = carried + before + (exclusive ? 0 : own);
    carried += total;
    __syncthreads();
  }
}

Tensor scan(Tensor counts, bool exclusive) {
  const Device device(counts);
  counts = dense(counts);
  const Tensor sums = device.empty(counts.scalar_type(), counts.size(0), counts.size(1));
  with_integer_type(counts, [&](auto zero) {
    using T = decltype(zero);
    device.launch(scan_kernel<T>, counts.size(0), 0, in<T>(counts), out<T>(sums), counts.size(1), exclusive);
  });
  return sums;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("histogram", TORCH_BOX(&histogram));
  m.impl("scan", TORCH_BOX(&scan));
}

}  // namespace moelab
