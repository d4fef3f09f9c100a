// How Hopper's warps hand buffers to one another, within a block or across the blocks of a cluster.
// Addresses are those of shared memory.
#pragma once

#include "common.cuh"

namespace moelab {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same place in the cluster's block `rank`.
__device__ inline uint32_t in_block(int rank, uint32_t address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive;\n barrier.cluster.wait;" ::: "memory"); }

// The first lane's value, and true in one lane. Both let the compiler use the warp's uniform registers.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ inline bool elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// It opens once it has had all its arrivals and all the bytes that they announced, and then starts its next phase.
struct Barrier {
  uint32_t address;

  __device__ void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  __device__ void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  __device__ void arrive_in(int rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, address)) : "memory");
  }

  // As `arrive_in`, and that block then sees this thread's stores.
  __device__ void publish_in(int rank) const {
    asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(in_block(rank, address))
                 : "memory");
  }

  __device__ void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives once this thread's `copy_piece`s have landed.
  __device__ void arrive_after_pieces() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address) : "memory");
  }

  __device__ void wait(int parity) const {
    asm volatile(
        "{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// One thread's place in a ring of buffers, which writers fill and readers empty in order.
template <int kSlots>
class Ring {
 public:
  using Barriers = uint64_t[2 * kSlots];

  __device__ explicit Ring(Barriers& barriers, int turn = 0)
      : barriers_(shared_address(barriers)), slot_(turn % kSlots), lap_(turn / kSlots % 2) {}

  __device__ void init(int writers, int readers) const {
    for (int i = 0; i < 2 * kSlots; ++i) Barrier{barriers_ + 8 * i}.init(i < kSlots ? writers : readers);
  }

  __device__ int slot() const { return slot_; }
  __device__ Barrier full() const { return {barriers_ + 8 * slot_}; }
  __device__ Barrier empty() const { return {barriers_ + 8 * (kSlots + slot_)}; }
  __device__ void await_full() const { full().wait(lap_); }
  __device__ void await_empty() const { empty().wait(lap_ ^ 1); }

  __device__ void advance() {
    if (++slot_ == kSlots) slot_ = 0, lap_ ^= 1;
  }

 private:
  uint32_t barriers_;
  int slot_, lap_;
};

}  // namespace moelab
