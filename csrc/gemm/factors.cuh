// The types that the experts' products multiply: 16-bit floats, or 8-bit values with scales.
#pragma once

#include "gemm/eights.cuh"

namespace moelab {

// The type of a product, in C++ and in torch.
template <typename T>
using NumberOf = std::conditional_t<sizeof(T) == 1, __nv_bfloat16, T>;

inline ScalarType product_type(const Tensor& source, const std::optional<Tensor>& row_scales,
                               const std::optional<Tensor>& weight_scales) {
  const bool scaled = source.element_size() == 1;
  STD_TORCH_CHECK(scaled == row_scales.has_value() && scaled == weight_scales.has_value(), "scales go with 8-bit rows");
  return scaled ? ScalarType::BFloat16 : source.scalar_type();
}

template <typename Body>
void with_factor_type(const Tensor& tensor, Body body) {
  with_type<__nv_bfloat16, __half, int8_t, __nv_fp8_e4m3>(tensor, body);
}

}  // namespace moelab
