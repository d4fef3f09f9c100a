// What all kernel families share. Schemas and twins are in moelab.kernels.cuda, and moelab.ops checks the
// arguments.
#pragma once

#include <cuda_runtime.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <optional>
#include <tuple>

namespace moelab {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int kLanes = 32;
constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kLanes;
constexpr unsigned kWholeWarp = 0xffffffffu;
constexpr int kMaxExperts = 1024;  // of the kernels that keep all experts in registers or shared memory

__host__ __device__ constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void check(cudaError_t status) {
  STD_TORCH_CHECK(status == cudaSuccess, "moelab's CUDA extension: ", cudaGetErrorString(status));
}

// Whoever reads the id must still treat it as an empty slot: other threads run on until the failure stops them.
__device__ inline void assert_expert(int64_t id, int num_experts) {
  assert(id >= -1 && id < num_experts && "expert ids must be from 0 to E - 1, or -1 for an empty slot");
}

struct Grid {
  int64_t blocks;
  size_t shared_bytes = 0;
  int threads = kThreads, cluster = 1;
};

// While it lives, a tensor's device is the current one. Work goes to torch's current stream there.
class Device {
 public:
  explicit Device(const Tensor& like) : index_(like.get_device_index()), guard_(index_) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(index_, reinterpret_cast<void**>(&stream_)));
  }

  cudaStream_t stream() const { return stream_; }

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index_));
    return value;
  }

  // Of up to two dimensions. Not new_empty, which would go through the dispatcher for each of a plan's six tensors.
  Tensor empty(ScalarType dtype, std::optional<int64_t> rows = {}, std::optional<int64_t> columns = {}) const {
    const int64_t sizes[] = {rows.value_or(1), columns.value_or(1)}, strides[] = {std::max<int64_t>(sizes[1], 1), 1};
    const auto code = torch::stable::detail::to<int32_t>(torch::stable::detail::from(dtype));
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(columns ? 2
                                                    : rows  ? 1
                                                            : 0,
                                                    sizes, strides, code, aoti_torch_device_type_cuda(), index_,
                                                    &handle));
    return Tensor(handle);
  }

  // Sets every byte of a tensor of T, and returns its address.
  template <typename T>
  T* filled(const Tensor& tensor, int byte) const {
    check(cudaMemsetAsync(tensor.mutable_data_ptr<T>(), byte, tensor.numel() * sizeof(T), stream_));
    return tensor.mutable_data_ptr<T>();
  }

  template <typename... Parameters, typename... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, size_t shared_bytes, Arguments... arguments) const {
    start(kernel, Grid{blocks, shared_bytes}, false, arguments...);
  }

  // From Hopper on, the kernel may start while the one before it still runs. It must call `await_previous`.
  template <typename... Parameters, typename... Arguments>
  void chain(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) const {
    start(kernel, grid, attribute(cudaDevAttrComputeCapabilityMajor) >= 9, arguments...);
  }

 private:
  template <typename... Parameters, typename... Arguments>
  void start(void (*kernel)(Parameters...), Grid grid, bool early, Arguments... arguments) const {
    if (grid.blocks == 0) return;
    STD_TORCH_CHECK(grid.blocks <= INT32_MAX, "too many blocks for one launch: ", grid.blocks);
    cudaLaunchAttribute options[2];
    cudaLaunchConfig_t config{dim3(grid.blocks), dim3(grid.threads), grid.shared_bytes, stream_, options, 0};
    if (early) {
      options[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
      options[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
    }
    if (grid.cluster > 1) {
      options[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
      options[config.numAttrs++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
    }
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  int32_t index_;
  torch::stable::accelerator::DeviceGuard guard_;
  cudaStream_t stream_;
};

inline Tensor dense(const Tensor& tensor) {
  return tensor.is_contiguous() ? tensor : torch::stable::contiguous(tensor);
}

inline std::optional<Tensor> dense(const std::optional<Tensor>& tensor) {
  return tensor ? std::optional(dense(*tensor)) : std::nullopt;
}

// These raise if the tensor's dtype is not T, or if an input is not on a GPU.
template <typename T>
const T* in(const Tensor& tensor) {
  STD_TORCH_CHECK(tensor.is_cuda(), "expected all tensors on the GPU");
  return tensor.const_data_ptr<T>();
}

template <typename T>
const T* in(const std::optional<Tensor>& tensor) {
  return tensor ? in<T>(*tensor) : nullptr;
}

template <typename T>
T* out(const Tensor& tensor) {
  return tensor.mutable_data_ptr<T>();
}

// Calls `body` with a value of the tensor's integer type.
template <typename Body>
void with_integer_type(const Tensor& tensor, Body body) {
  switch (tensor.scalar_type()) {
    case ScalarType::Short: return body(int16_t{});
    case ScalarType::Int: return body(int32_t{});
    case ScalarType::Long: return body(int64_t{});
    default: STD_TORCH_CHECK(false, "expected int16, int32 or int64, got ", tensor.scalar_type());
  }
}

__device__ inline int lane() { return threadIdx.x % kLanes; }
__device__ inline int warp() { return threadIdx.x / kLanes; }
__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }
__device__ inline int64_t grid_warp() { return int64_t{blockIdx.x} * kWarps + warp(); }

// Waits until all earlier work on the stream is done, and then lets a chained successor start. Before this call a
// kernel writes no global memory, and reads only what its predecessor took as input.
__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Every lane gets the sum, which is added in a fixed order.
template <typename T>
__device__ T warp_sum(T value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value += __shfl_xor_sync(kWholeWarp, value, step);
  return value;
}

// The sum over the lanes up to and including this one.
template <typename T>
__device__ T warp_running_sum(T value) {
  for (int step = 1; step < kLanes; step *= 2) {
    const T lower = __shfl_up_sync(kWholeWarp, value, step);
    if (lane() >= step) value += lower;
  }
  return value;
}

// The bin that holds `position`, for bins that end at the rising `ends`; `num_bins` beyond the last.
__device__ inline int bin_of(const int* ends, int num_bins, int64_t position) {
  int low = 0, high = num_bins;
  while (low < high) {
    const int middle = low + (high - low) / 2;
    if (ends[middle] <= position) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace moelab
