// What decode.cu and stream.cu share. Both do without a plan, and take as long as reading the weights does.
#pragma once

#include "gemm/activations.cuh"

namespace moelab {

// The contiguous ids [T, K] of the experts.
struct Routes {
  const void* ids;
  bool wide;  // int64, not int32
  int tokens, top_k, count, num_experts;

  Routes(const Tensor& experts, int64_t num_experts)
      : wide(experts.scalar_type() == ScalarType::Long),
        tokens(experts.size(0)),
        top_k(experts.size(1)),
        count(experts.numel()),
        num_experts(num_experts) {
    ids = wide ? static_cast<const void*>(in<int64_t>(experts)) : in<int>(experts);
  }

  __device__ int64_t id(int route) const {
    return wide ? static_cast<const int64_t*>(ids)[route] : static_cast<const int*>(ids)[route];
  }

  // -1 for an empty slot.
  __device__ int expert(int route) const {
    const int64_t given = id(route);
    return given >= 0 && given < num_experts ? given : -1;
  }

  // One place of each call does this, outside its loops.
  __device__ void check(int route) const { assert_expert(id(route), num_experts); }
};

// Sixteen bytes that are read once, and whose neighbours are wanted next.
__device__ inline uint4 read_once(const void* address) {
  uint4 bits;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(address));
  return bits;
}

}  // namespace moelab
