// A stable radix sort of any integer keys. Routes have a quicker way, in plan.cu.
#include <cub/device/device_radix_sort.cuh>

#include "common.cuh"

namespace moelab {
namespace {

__global__ void count_up_kernel(int* numbers, int length) {
  if (grid_thread() < length) numbers[grid_thread()] = grid_thread();
}

std::tuple<Tensor, Tensor> sort(Tensor keys, int64_t bits) {
  STD_TORCH_CHECK(keys.numel() <= INT32_MAX, "an int32 order cannot hold ", keys.numel(), " keys");
  const Device device(keys);
  keys = dense(keys);
  const int length = keys.numel();
  const Tensor sorted = device.empty(keys.scalar_type(), length), order = device.empty(ScalarType::Int, length);
  if (length == 0) return {sorted, order};
  const Tensor numbers = device.empty(ScalarType::Int, length);
  device.launch(count_up_kernel, ceil_div(length, kThreads), 0, out<int>(numbers), length);
  with_integer_type(keys, [&](auto zero) {
    using T = decltype(zero);
    size_t bytes = 0;
    const auto run = [&](void* scratch) {
      check(cub::DeviceRadixSort::SortPairs(scratch, bytes, in<T>(keys), out<T>(sorted), in<int>(numbers),
                                            out<int>(order), length, 0, bits, device.stream()));
    };
    run(nullptr);  // only asks for the size
    run(device.empty(ScalarType::Byte, bytes).mutable_data_ptr());
  });
  return {sorted, order};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("sort", TORCH_BOX(&sort)); }

}  // namespace moelab
