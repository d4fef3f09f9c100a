// How ranks that write into each other's memory keep in step.
//
// Every dispatch and every combine is a round. A rank's memory holds two rows of flags and two slots, which serve odd
// and even rounds. In a round, each rank writes into its peers' slots and then raises its flag at every peer, also
// where it wrote nothing. It reads its own slot once all flags are up.
//
// No slot is overwritten while it is read: A sends round n + 2 after receiving n + 1, which B sent after receiving n.
// Sending never waits, and the few blocks that do wait need nothing from their own grid. So ranks may share a card.
#pragma once

#include <cuda/atomic>
#include <cuda/std/chrono>

#include "common.cuh"

namespace moelab {

constexpr int kLine = 128;  // bytes. Everything in a rank's memory starts on such a boundary.
constexpr int kLate = 1, kDisagrees = 2;

__host__ __device__ constexpr int64_t whole_lines(int64_t bytes) { return ceil_div(bytes, kLine) * kLine; }

// A rank's own. It is on the device, so that a graph's replays advance it.
struct State {
  unsigned round;     // the last one sent
  unsigned finished;  // blocks of the running send
  unsigned failed;    // once set, nothing more is sent or awaited
};

struct Link {
  char* const* peers;  // each rank's memory
  State* state;
  int rank, ranks;
  int64_t slot_bytes;
  unsigned call;  // a digest of the arguments on which the ranks must agree

  Link(const Tensor& table, const Tensor& own, int64_t rank, int64_t slot_bytes, int64_t call)
      : peers(reinterpret_cast<char* const*>(in<int64_t>(table))),
        state(reinterpret_cast<State*>(out<int>(own))),
        rank(rank),
        ranks(table.numel()),
        slot_bytes(slot_bytes),
        call(call) {}

  __device__ char* slot(int owner, unsigned round) const {
    return peers[owner] + whole_lines(2 * ranks * sizeof(uint64_t)) + round % 2 * slot_bytes;
  }

  // The call above the round. What holds one never needs clearing.
  __device__ uint64_t mark(unsigned round) const { return uint64_t{call} << 32 | round; }

  __device__ auto flag(int owner, int sender, unsigned round) const {
    uint64_t* flags = reinterpret_cast<uint64_t*>(peers[owner]);
    return cuda::atomic_ref<uint64_t, cuda::thread_scope_system>(flags[round % 2 * ranks + sender]);
  }
};

// All threads of a sending grid end with this. The last block to get here raises the flags.
__device__ inline void publish(const Link& link, unsigned round) {
  __syncthreads();
  if (warp() > 0) return;
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> finished(link.state->finished);
  const bool last = lane() == 0 && finished.fetch_add(1, cuda::memory_order_acq_rel) == gridDim.x - 1;
  if (!__any_sync(kWholeWarp, last)) return;
  __syncwarp();
  for (int peer = lane(); peer < link.ranks; peer += kLanes) {
    link.flag(peer, link.rank, round).store(link.mark(round), cuda::memory_order_release);
  }
  if (last) link.state->finished = 0, link.state->round = round;
}

struct Watch {
  int* faults;      // for each rank, in the host's pinned memory
  int64_t* waited;  // nanoseconds for each rank, or null
  int64_t timeout;  // nanoseconds

  Watch(const Tensor& pinned, const std::optional<Tensor>& costs, int64_t timeout)
      : faults(out<int>(pinned)), waited(costs ? out<int64_t>(*costs) : nullptr), timeout(timeout) {}
};

__device__ inline int64_t nanoseconds() {
  namespace chrono = cuda::std::chrono;
  return chrono::duration_cast<chrono::nanoseconds>(chrono::system_clock::now().time_since_epoch()).count();
}

// Whether every rank has sent this round. All threads of a block call it, and get the same answer.
__device__ inline bool await(const Link& link, const Watch& watch, unsigned round) {
  cuda::atomic_ref<unsigned, cuda::thread_scope_device> failed(link.state->failed);
  if (__syncthreads_or(failed.load(cuda::memory_order_relaxed))) return false;
  const int64_t start = nanoseconds();
  bool whole = true;
  for (int sender = threadIdx.x; sender < link.ranks; sender += kThreads) {
    uint64_t flag;
    int64_t waited;
    do {  // The clock comes first: a block that was off the card for long must look once more.
      waited = nanoseconds() - start;
      flag = link.flag(link.rank, sender, round).load(cuda::memory_order_acquire);
    } while (static_cast<unsigned>(flag) != round && waited < watch.timeout);
    if (watch.waited && blockIdx.x == 0) watch.waited[sender] += waited;
    if (const int fault = static_cast<unsigned>(flag) != round ? kLate : flag >> 32 != link.call ? kDisagrees : 0) {
      cuda::atomic_ref<int, cuda::thread_scope_system>(watch.faults[sender]).store(fault, cuda::memory_order_relaxed);
      failed.store(1, cuda::memory_order_relaxed);
      whole = false;
    }
  }
  return __syncthreads_and(whole);
}

}  // namespace moelab
