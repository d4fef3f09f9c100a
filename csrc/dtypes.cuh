// From a tensor's dtype to a C++ type.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common.cuh"

namespace moelab {

inline ScalarType dtype_of(float) { return ScalarType::Float; }
inline ScalarType dtype_of(__half) { return ScalarType::Half; }
inline ScalarType dtype_of(__nv_bfloat16) { return ScalarType::BFloat16; }
inline ScalarType dtype_of(__nv_fp8_e4m3) { return ScalarType::Float8_e4m3fn; }
inline ScalarType dtype_of(int8_t) { return ScalarType::Char; }

// Calls `body` with a zero of the tensor's type, which must be one of `Types`.
template <typename... Types, typename Body>
void with_type(const Tensor& tensor, Body body) {
  const ScalarType dtype = tensor.scalar_type();
  const bool served = ((dtype == dtype_of(Types{}) && (body(Types{}), true)) || ...);
  STD_TORCH_CHECK(served, "got ", dtype, ", expected one of",
                  ((std::string(" ") + torch::headeronly::toString(dtype_of(Types{}))) + ...));
}

template <typename Body>
void with_half_type(const Tensor& tensor, Body body) {
  with_type<__nv_bfloat16, __half>(tensor, body);
}

template <typename Body>
void with_float_type(const Tensor& tensor, Body body) {
  with_type<__nv_bfloat16, __half, float>(tensor, body);
}

}  // namespace moelab
