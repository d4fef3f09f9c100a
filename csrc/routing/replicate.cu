// Spreading one value over each bin, and its gradient.
#include <type_traits>

#include "common.cuh"

namespace moelab {
namespace {

template <typename Word>
__global__ void replicate_kernel(const Word* values, const int* ends, Word* spread, int64_t rows, int num_bins,
                                 int64_t width) {
  const int64_t i = grid_thread();
  if (i >= rows * width) return;
  const int bin = bin_of(ends, num_bins, i % width);
  spread[i] = bin < num_bins ? values[i / width * num_bins + bin] : 0;
}

Tensor replicate(Tensor values, Tensor ends, int64_t width) {
  const Device device(values);
  values = dense(values), ends = dense(ends);
  const Tensor spread = device.empty(values.scalar_type(), values.size(0), width);
  const auto copy = [&](auto zero) {
    using Word = decltype(zero);
    device.launch(replicate_kernel<Word>, ceil_div(spread.numel(), kThreads), 0,
                  static_cast<const Word*>(values.const_data_ptr()), in<int>(ends),
                  static_cast<Word*>(spread.mutable_data_ptr()), values.size(0), values.size(1), width);
    return spread;
  };
  switch (values.element_size()) {
    case 1: return copy(uint8_t{});
    case 2: return copy(uint16_t{});
    case 4: return copy(uint32_t{});
    case 8: return copy(uint64_t{});
    default: STD_TORCH_CHECK(false, "cannot replicate ", values.scalar_type());
  }
}

// One warp adds up each bin of each row.
template <typename T>
__global__ void sum_bins_kernel(const T* values, const int* ends, T* sums, int64_t rows, int num_bins, int64_t width) {
  using Wide = std::conditional_t<std::is_same_v<T, double>, double, float>;
  const int64_t row = grid_warp() / num_bins, bin = grid_warp() % num_bins;
  if (row >= rows) return;
  const int64_t first = bin ? max(ends[bin - 1], 0) : 0, stop = min(int64_t{ends[bin]}, width);
  Wide sum = 0;
  for (int64_t i = first + lane(); i < stop; i += kLanes) sum += static_cast<Wide>(values[row * width + i]);
  sum = warp_sum(sum);
  if (lane() == 0) sums[grid_warp()] = static_cast<T>(sum);
}

Tensor sum_bins(Tensor values, Tensor ends) {
  const Device device(values);
  values = dense(values), ends = dense(ends);
  const Tensor sums = device.empty(values.scalar_type(), values.size(0), ends.numel());
  const auto add = [&](auto zero) {
    using T = decltype(zero);
    device.launch(sum_bins_kernel<T>, ceil_div(sums.numel(), kWarps), 0, in<T>(values), in<int>(ends), out<T>(sums),
                  values.size(0), ends.numel(), values.size(1));
    return sums;
  };
  switch (values.scalar_type()) {
    case ScalarType::Half: return add(torch::headeronly::Half{});
    case ScalarType::BFloat16: return add(torch::headeronly::BFloat16{});
    case ScalarType::Float: return add(float{});
    case ScalarType::Double: return add(double{});
    default: STD_TORCH_CHECK(false, "expected floating values, got ", values.scalar_type());
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("replicate", TORCH_BOX(&replicate));
  m.impl("sum_bins", TORCH_BOX(&sum_bins));
}

}  // namespace moelab
