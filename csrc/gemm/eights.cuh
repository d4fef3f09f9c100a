// Eight 16-bit numbers: one access in memory, and floats in registers.
#pragma once

#include "dtypes.cuh"

namespace moelab {

// The data of a contiguous tensor whose rows all start on 16 bytes.
template <typename T>
T* aligned(const Tensor& tensor) {
  const auto row_bytes = tensor.size(tensor.dim() - 1) * sizeof(T);
  STD_TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous() && tensor.element_size() == sizeof(T) &&
                      (reinterpret_cast<uintptr_t>(tensor.data_ptr()) | row_bytes) % 16 == 0,
                  "expected contiguous rows on the GPU, of ", sizeof(T), "-byte values and aligned to 16 bytes");
  return static_cast<T*>(tensor.data_ptr());
}

template <typename T>
T* aligned(const std::optional<Tensor>& tensor) {
  return tensor ? aligned<T>(*tensor) : nullptr;
}

__device__ inline uint4& bits_at(void* address) { return *static_cast<uint4*>(address); }
__device__ inline uint4 bits_at(const void* address) { return *static_cast<const uint4*>(address); }

// With `wanted` in the instruction, the compiler does not branch around it and the arithmetic that leads to it.
__device__ inline void store(void* address, uint4 bits, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(address),
               "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w), "r"(int{wanted}));
}

__device__ inline void prefetch(const void* address, bool wanted = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address), "r"(int{wanted}));
}

struct Eight {
  float values[8];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

// The eight values of `make(i)`.
template <typename Make>
__device__ Eight each(Make make) {
  return {make(0), make(1), make(2), make(3), make(4), make(5), make(6), make(7)};
}

template <typename T>
__device__ Eight unpack(uint4 bits) {
  const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
  return each([&](int i) {
    const uint32_t word = words[i / 2];
    if constexpr (std::is_same_v<T, __half>) return __half2float(__ushort_as_half(word >> i % 2 * 16));
    return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
  });
}

template <typename T>
__device__ uint4 pack(Eight eight) {
  const auto pair = [&](int i) {
    if constexpr (std::is_same_v<T, __half>) {
      const __half2 both = __floats2half2_rn(eight[i], eight[i + 1]);
      return reinterpret_cast<const uint32_t&>(both);
    } else {
      const __nv_bfloat162 both = __floats2bfloat162_rn(eight[i], eight[i + 1]);
      return reinterpret_cast<const uint32_t&>(both);
    }
  };
  return {pair(0), pair(2), pair(4), pair(6)};
}

}  // namespace moelab
