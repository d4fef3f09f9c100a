// The low-latency combine. A slot holds rows [E, M]: each result goes to the place of its expert and token, and the
// token's own rank weighs and adds them. Stamps [E, M] follow, which tell this round's rows from stale ones.
#include "exchange/rows.cuh"
#include "exchange/signals.cuh"

namespace moelab {
namespace {

constexpr int kAtOnce = 8;  // of a token's results

__device__ int64_t result_row(int64_t expert, int token, int max_tokens, int bytes) {
  return (expert * max_tokens + token) * whole_lines(bytes);
}

__device__ uint64_t& stamp(char* slot, int num_experts, int64_t expert, int token, int max_tokens, int bytes) {
  return reinterpret_cast<uint64_t*>(slot + result_row(num_experts, 0, max_tokens, bytes))[expert * max_tokens + token];
}

template <bool kAligned>
__global__ void send_results_kernel(Link link, Delivery delivery, Rows rows, int pieces) {
  if (link.state->failed) return;
  const unsigned round = link.state->round + 1;
  delivery.for_each_piece(pieces, [&](const Route& route, int piece) {
    const int expert = link.rank * delivery.experts + route.expert;
    char* slot = link.slot(route.sender, round);
    copy_piece<kAligned>(slot + result_row(expert, route.token, delivery.max_tokens, rows.bytes), rows[route.row],
                         piece, rows.bytes);
    if (piece == 0 && lane() == 0) {
      stamp(slot, link.ranks * delivery.experts, expert, route.token, delivery.max_tokens, rows.bytes) =
          link.mark(round);
    }
  });
  publish(link, round);
}

// A launch of its own, so that one block spins and not a grid that fills the card.
__global__ void await_results_kernel(Link link, Watch watch) { await(link, watch, link.state->round); }

// A warp adds one access's worth of a token's results, in the order of its choices. After a failure all is NaN.
template <typename T, bool kAligned>
__global__ void sum_results_kernel(Link link, const int64_t* ids, const float* weights, Rows y, int top_k,
                                   int max_tokens, int num_experts, int pieces) {
  constexpr int kSize = Vector<T>::kSize;
  const unsigned item = grid_warp();
  const int token = item / pieces, at = first_byte(item % pieces, kStride);
  if (token >= y.count) return;
  char* slot = link.slot(link.rank, link.state->round);
  const bool failed = link.state->failed;
  float sums[kSize] = {};
  for (int base = 0; base < top_k; base += kAtOnce) {
    const int k = base + lane() % kAtOnce;
    const int64_t id = k < top_k ? ids[int64_t{token} * top_k + k] : -1;
    const float given = k < top_k ? weights[int64_t{token} * top_k + k] : 0;
    const int own = id >= 0 && id < num_experts ? id : -1;
    Vector<T> results[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int expert = __shfl_sync(kWholeWarp, own, i);
      results[i].bits = load<true>(slot + result_row(expert, token, max_tokens, y.bytes), at, expert < 0 ? 0 : y.bytes);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const float weight = __shfl_sync(kWholeWarp, own < 0 ? 0 : given, i);
#pragma unroll
      for (int j = 0; j < kSize; ++j) {  // Not fused, so that torch gives the same bits.
        sums[j] = __fadd_rn(sums[j], __fmul_rn(weight, static_cast<float>(results[i].values[j])));
      }
    }
  }
  Vector<T> rounded;
#pragma unroll
  for (int j = 0; j < kSize; ++j) rounded.values[j] = static_cast<T>(failed ? NAN : sums[j]);
  store<kAligned>(y[token], at, y.bytes, rounded.bits);

  for (int k = lane(); k < top_k && item % pieces == 0 && !failed; k += kLanes) {
    const int64_t id = ids[int64_t{token} * top_k + k];
    const bool arrived = id >= 0 && id < num_experts &&
                         stamp(slot, num_experts, id, token, max_tokens, y.bytes) == link.mark(link.state->round);
    assert((id == -1 || arrived) && "combine names an expert to which its token was not dispatched");
  }
}

void send_results(Tensor peers, Tensor state, int64_t rank, int64_t slot_bytes, int64_t call, Tensor x, Tensor sources,
                  Tensor layout, int64_t max_blocks) {
  const Device device(x);
  const Link link(peers, state, rank, slot_bytes, call);
  const Rows rows(x);
  const Delivery delivery(sources, layout, x);
  const int pieces = ceil_div(rows.bytes, kPiece);
  const auto kernel = rows.aligned ? &send_results_kernel<true> : &send_results_kernel<false>;
  device.launch(kernel, delivery.blocks(pieces, max_blocks), 0, link, delivery, rows, pieces);
}

void receive_results(Tensor peers, Tensor state, int64_t rank, int64_t slot_bytes, int64_t call, Tensor faults,
                     std::optional<Tensor> waited, int64_t timeout, Tensor y, Tensor ids, Tensor weights,
                     int64_t max_tokens, int64_t num_experts) {
  const Device device(y);
  const Link link(peers, state, rank, slot_bytes, call);
  const Watch watch(faults, waited, timeout);
  const Rows rows(y);
  const int pieces = ceil_div(rows.bytes, kStride);
  device.launch(await_results_kernel, 1, 0, link, watch);
  with_float_type(y, [&](auto zero) {
    using T = decltype(zero);
    const auto kernel = rows.aligned ? &sum_results_kernel<T, true> : &sum_results_kernel<T, false>;
    device.launch(kernel, ceil_div(rows.count * pieces, kWarps), 0, link, in<int64_t>(ids), in<float>(weights), rows,
                  ids.size(1), max_tokens, num_experts, pieces);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("send_results", TORCH_BOX(&send_results));
  m.impl("receive_results", TORCH_BOX(&receive_results));
}

}  // namespace moelab
