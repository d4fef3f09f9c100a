// The functions of moelab.kernels.activations. A NaN stays a NaN.
#pragma once

#include <string>

#include "eights.cuh"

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
      const float sigmoid = __fdividef(1, 1 + __expf(-z)), value = z * sigmoid;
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

struct EightActivated {
  Eight value, slope;
};

// One branch for all eight, so that their arithmetic overlaps.
__device__ inline EightActivated activate(Function function, Eight z) {
  const auto all = [&](Function known) {
    return EightActivated{each([&](int i) { return activate(known, z[i]).value; }),
                          each([&](int i) { return activate(known, z[i]).slope; })};
  };
  if (function == Function::kIdentity) return all(Function::kIdentity);
  if (function == Function::kSilu) return all(Function::kSilu);
  if (function == Function::kGelu) return all(Function::kGelu);
  return function == Function::kRelu ? all(Function::kRelu) : all(Function::kRelu2);
}

}  // namespace moelab
