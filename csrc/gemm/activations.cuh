// The functions of moelab.kernels.activations. A NaN stays a NaN.
#pragma once

#include <string>

#include "gemm/eights.cuh"

namespace moelab {

enum class Function { kIdentity, kSilu, kGelu, kRelu, kRelu2 };

inline Function find_function(const std::string& name) {
  if (name == "identity") return Function::kIdentity;
  if (name == "silu") return Function::kSilu;
  if (name == "gelu") return Function::kGelu;
  if (name == "relu") return Function::kRelu;
  STD_TORCH_CHECK(name == "relu2", "unknown function ", name);
  return Function::kRelu2;
}

struct Activated {
  float value, slope;
};

__device__ inline Activated activate(Function function, float z) {
  const float positive = z <= 0 ? 0 : z;
  switch (function) {
    case Function::kSilu: {
      float sigmoid;  // without the instructions that __expf and __fdividef spend on subnormal numbers
      asm("ex2.approx.ftz.f32 %0, %1;\n add.f32 %0, %0, 1.0;\n rcp.approx.ftz.f32 %0, %0;"
          : "=f"(sigmoid)
          : "f"(-1.44269504f * z));
      const float value = z * sigmoid;
      return {value, sigmoid + value * (1 - sigmoid)};
    }
    case Function::kGelu: {
      const float cdf = 0.5f + 0.5f * erff(z * 0.70710678f);
      return {z * cdf, cdf + z * 0.39894228f * __expf(-0.5f * z * z)};
    }
    case Function::kRelu: return {positive, z <= 0 ? 0.f : 1.f};
    case Function::kRelu2: return {positive * positive, 2 * positive};
    default: return {z, 1};
  }
}

// Calls `body` with `function` as a constant, so that a loop in it has no branches.
template <typename Body>
__device__ void with_constant(Function function, Body body) {
  switch (function) {
    case Function::kSilu: return body(std::integral_constant<Function, Function::kSilu>{});
    case Function::kGelu: return body(std::integral_constant<Function, Function::kGelu>{});
    case Function::kRelu: return body(std::integral_constant<Function, Function::kRelu>{});
    case Function::kRelu2: return body(std::integral_constant<Function, Function::kRelu2>{});
    default: return body(std::integral_constant<Function, Function::kIdentity>{});
  }
}

}  // namespace moelab
