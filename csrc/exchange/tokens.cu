// The low-latency dispatch. A token crosses to a rank once, and the receiver copies it for each of its experts.
//
// A slot holds marks [L, R, ⌈M/32⌉], whose bits say which of a sender's tokens chose an expert, and then rows [R, M].
// Reading the marks in order gives each expert's rows by sender and token, whatever K is and however ids repeat.
#include <cuda_fp8.h>

#include "exchange/rows.cuh"
#include "exchange/signals.cuh"

namespace moelab {
namespace {

constexpr int kGroup = 128;  // channels that share a scale
constexpr float kLargestFp8 = 448, kLeastMaximum = 1e-4f;
constexpr unsigned kExponent = 0x7f800000, kMantissa = 0x007fffff, kNan = 0x7fc00000;

struct Inbox {
  int experts, max_tokens, words;  // local experts; words of marks for each expert and sender
  int groups;                      // of an FP8 row, whose scales follow its values; otherwise 0
  int64_t marks_bytes, row_bytes;

  Inbox(int ranks, int experts, int max_tokens, const Rows& rows, bool fp8)
      : experts(experts),
        max_tokens(max_tokens),
        words(ceil_div(max_tokens, kLanes)),
        groups(fp8 ? ceil_div(rows.width, kGroup) : 0),
        marks_bytes(whole_lines(int64_t{experts} * ranks * words * sizeof(unsigned))),
        row_bytes(whole_lines(fp8 ? groups * (kGroup + sizeof(float)) : rows.bytes)) {}

  __device__ int64_t row(int sender, int token) const {
    return marks_bytes + (int64_t{sender} * max_tokens + token) * row_bytes;
  }
  __device__ int scale(int group) const { return groups * kGroup + group * sizeof(float); }
};

struct Choices {
  const int64_t* ids;
  int tokens, top_k, num_experts;

  // -1 for an empty slot.
  __device__ int operator()(int token, int k) const {
    const int64_t id = ids[int64_t{token} * top_k + k];
    return id >= 0 && id < num_experts ? id : -1;
  }
};

// A piece of a row in a warp's registers, as it is.
template <bool kAligned>
struct Plain {
  static constexpr int kEach = 4;
  uint4 held[kEach];
  int at, bytes;

  static int pieces(const Rows& x) { return ceil_div(x.bytes, kEach * kStride); }

  __device__ Plain(const Rows& x, int token, int piece, bool) : at(first_byte(piece, kEach * kStride)), bytes(x.bytes) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) held[i] = load<kAligned>(x[token], at + i * kStride, bytes);
  }

  __device__ void write(char* row, const Inbox&) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) store<true>(row, at + i * kStride, bytes, held[i]);
  }
};

// The same in FP8. A lane holds 16 channels at a time, so eight lanes share a scale.
template <typename T, bool kAligned>
struct Quantized {
  static constexpr int kEach = 2, kSize = Vector<T>::kSize, kSharing = kGroup / sizeof(uint4);
  uint4 held[kEach];
  float scales[kEach];
  int at;

  static int pieces(const Rows& x) { return ceil_div(x.width, kEach * kStride); }

  __device__ Quantized(const Rows& x, int token, int piece, bool round_scale) : at(first_byte(piece, kEach * kStride)) {
    Vector<T> read[kEach][sizeof(T)];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
#pragma unroll
      for (int j = 0; j < sizeof(T); ++j) {
        read[i][j].bits = load<kAligned>(x[token], (at + i * kStride + j * kSize) * sizeof(T), x.bytes);
      }
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const auto value = [&](int channel) {
        return static_cast<float>(read[i][channel / kSize].values[channel % kSize]);
      };
      unsigned largest = __float_as_uint(kLeastMaximum);  // Compared as bits, a NaN is the largest.
#pragma unroll
      for (int channel = 0; channel < sizeof(uint4); ++channel)
        largest = max(largest, __float_as_uint(fabsf(value(channel))));
      for (int step = 1; step < kSharing; step *= 2) largest = max(largest, __shfl_xor_sync(kWholeWarp, largest, step));

      float scale = __fmul_rn(__uint_as_float(largest), 1 / kLargestFp8);
      if (round_scale) scale = __uint_as_float((__float_as_uint(scale) + kMantissa) & kExponent);
      float factor = __fdiv_rn(round_scale ? 1 : kLargestFp8, round_scale ? scale : __uint_as_float(largest));
      if (largest >= kExponent) scale = factor = __uint_as_float(kNan);
      Vector<__nv_fp8x2_storage_t> pairs;
#pragma unroll
      for (int pair = 0; pair < pairs.kSize; ++pair) {
        const float2 scaled = make_float2(value(2 * pair) * factor, value(2 * pair + 1) * factor);
        pairs.values[pair] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3);
      }
      held[i] = pairs.bits, scales[i] = scale;
    }
  }

  __device__ void write(char* row, const Inbox& inbox) const {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const int channel = at + i * kStride, group = channel / kGroup;
      store<true>(row, channel, inbox.groups * kGroup, held[i]);
      if (group < inbox.groups && lane() % kSharing == 0)
        *reinterpret_cast<float*>(row + inbox.scale(group)) = scales[i];
    }
  }
};

// A warp's lanes read the choices of 32 tokens, and write the marks of 32 experts.
__device__ void send_marks(const Link& link, const Inbox& inbox, const Choices& choices, unsigned round, int item) {
  const int word = item % inbox.words, token = word * kLanes + lane(), base = item / inbox.words * kLanes;
  unsigned chosen = 0, marks = 0;
  for (int k = 0; k < (token < choices.tokens ? choices.top_k : 0); ++k) {
    assert_expert(choices.ids[int64_t{token} * choices.top_k + k], choices.num_experts);
    const unsigned bit = choices(token, k) - base;
    chosen |= bit < kLanes ? 1u << bit : 0;
  }
  for (int bit = 0; bit < kLanes; ++bit) {
    const unsigned column = __ballot_sync(kWholeWarp, chosen >> bit & 1);
    if (bit == lane()) marks = column;
  }
  if (const int expert = base + lane(); expert < choices.num_experts) {
    unsigned* all = reinterpret_cast<unsigned*>(link.slot(expert / inbox.experts, round));
    all[(expert % inbox.experts * link.ranks + link.rank) * inbox.words + word] = marks;
  }
}

template <typename Piece>
__global__ void send_tokens_kernel(Link link, Inbox inbox, Choices choices, Rows x, int marking, int pieces,
                                   bool round_scale) {
  if (link.state->failed) return;
  const unsigned round = link.state->round + 1;
  const int item = grid_warp() - marking, token = item / pieces;
  if (item < 0) {
    send_marks(link, inbox, choices, round, grid_warp());
  } else if (token < choices.tokens) {
    const Piece piece(x, token, item % pieces, round_scale);
    for (int base = 0; base < link.ranks; base += kLanes) {
      unsigned targets = 0;
      for (int k = lane(); k < choices.top_k; k += kLanes) {
        const int expert = choices(token, k);
        const unsigned bit = expert / inbox.experts - base;
        targets |= expert >= 0 && bit < kLanes ? 1u << bit : 0;
      }
      for (targets = __reduce_or_sync(kWholeWarp, targets); targets; targets &= targets - 1) {
        piece.write(link.slot(base + __ffs(targets) - 1, round) + inbox.row(link.rank, token), inbox);
      }
    }
  }
  publish(link, round);
}

// Waits, and then a warp lists each expert's rows. An expert that waited in vain has no rows and a count of -1.
__global__ void list_tokens_kernel(Link link, Watch watch, Inbox inbox, Delivery delivery, int* counts, int* totals) {
  const unsigned round = link.state->round;
  const bool whole = await(link, watch, round);
  const int expert = grid_warp();
  if (expert >= inbox.experts) return;
  const unsigned* marks = reinterpret_cast<unsigned*>(link.slot(link.rank, round)) + expert * link.ranks * inbox.words;
  int* tokens = delivery.tokens + int64_t{expert} * delivery.places();
  int total = 0;
  for (int base = 0; base < link.ranks; base += kLanes) {
    const int sender = base + lane(), words = whole && sender < link.ranks ? inbox.words : 0;
    int count = 0;
    for (int word = 0; word < words; ++word) count += __popc(marks[sender * words + word]);
    const int through = total + warp_running_sum(count);
    int place = through - count;
    if (sender < link.ranks) delivery.ranges[expert * link.ranks + sender] = int64_t{place} << 32 | count;
    for (int word = 0; word < words; ++word) {
      for (unsigned bits = marks[sender * words + word]; bits; bits &= bits - 1) {
        tokens[place++] = word * kLanes + __ffs(bits) - 1;
      }
    }
    total = __shfl_sync(kWholeWarp, through, kLanes - 1);
  }
  if (lane() == 0) counts[expert] = whole ? total : -1;
  if (lane() == 0 && totals) totals[expert] += total;
}

// [L, columns, R·M]: a float for each group, or if `exponents` the exponents of four groups in a word.
struct Scales {
  unsigned* data;
  int columns;
  bool exponents;
};

template <bool kAligned>
__global__ void unpack_tokens_kernel(Link link, Inbox inbox, Delivery delivery, Rows rows, Scales scales, int pieces) {
  const char* slot = link.slot(link.rank, link.state->round);
  delivery.for_each_piece(pieces, [&](const Route& route, int piece) {
    const char* from = slot + inbox.row(route.sender, route.token);
    const auto scale = [&](int group) {
      return group < inbox.groups ? *reinterpret_cast<const unsigned*>(from + inbox.scale(group)) : 0;
    };
    const auto word = [&](int column) {
      if (!scales.exponents) return scale(column);
      unsigned four = 0;
      for (int i = 0; i < 4; ++i) four |= scale(4 * column + i) >> 23 << 8 * i;
      return four;
    };
    // A piece has fewer groups than a warp has lanes. Its scales are read first, to be in flight with its values.
    const int column = piece * kLanes + lane();
    const unsigned held = word(column);
    copy_piece<kAligned>(rows[route.row], from, piece, rows.bytes);
    if (column < scales.columns) {
      scales.data[(int64_t{route.expert} * scales.columns + column) * delivery.places() + route.place] = held;
    }
  });
}

// The same for rows that crossed in FP8 and are wanted as T.
template <typename T, bool kAligned>
__global__ void widen_tokens_kernel(Link link, Inbox inbox, Delivery delivery, Rows rows, int pieces) {
  constexpr int kSize = Vector<T>::kSize;
  struct alignas(kSize) Narrow {
    __nv_fp8_e4m3 values[kSize];
  };
  const char* slot = link.slot(link.rank, link.state->round);
  delivery.for_each_piece(pieces, [&](const Route& route, int piece) {
    const char* from = slot + inbox.row(route.sender, route.token);
    const int at = first_byte(piece, kPiece);
    Narrow narrow[kDepth];
    float scales[kDepth];
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const int channel = at + i * kStride < rows.bytes ? (at + i * kStride) / sizeof(T) : 0;
      narrow[i] = *reinterpret_cast<const Narrow*>(from + channel);
      scales[i] = *reinterpret_cast<const float*>(from + inbox.scale(channel / kGroup));
    }
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      Vector<T> wide;
#pragma unroll
      for (int j = 0; j < kSize; ++j)
        wide.values[j] = static_cast<T>(static_cast<float>(narrow[i].values[j]) * scales[i]);
      store<kAligned>(rows[route.row], at + i * kStride, rows.bytes, wide.bits);
    }
  });
}

template <typename Piece>
void launch_send(const Device& device, const Link& link, const Inbox& inbox, const Choices& choices, const Rows& x,
                 bool round_scale) {
  const int marking = inbox.words * ceil_div(choices.num_experts, kLanes), pieces = Piece::pieces(x);
  const int64_t blocks = ceil_div(marking + x.count * pieces, kWarps);
  device.launch(send_tokens_kernel<Piece>, blocks, 0, link, inbox, choices, x, marking, pieces, round_scale);
}

void send_tokens(Tensor peers, Tensor state, int64_t rank, int64_t slot_bytes, int64_t call, Tensor x, Tensor ids,
                 int64_t max_tokens, int64_t num_experts, bool fp8, bool round_scale) {
  const Device device(x);
  const Link link(peers, state, rank, slot_bytes, call);
  const Rows rows(x);
  const Inbox inbox(link.ranks, num_experts / link.ranks, max_tokens, rows, fp8);
  const Choices choices{in<int64_t>(ids), int(rows.count), int(ids.size(1)), int(num_experts)};
  with_float_type(x, [&](auto zero) {
    using T = decltype(zero);
    const auto plain = rows.aligned ? &launch_send<Plain<true>> : &launch_send<Plain<false>>;
    const auto quantized = rows.aligned ? &launch_send<Quantized<T, true>> : &launch_send<Quantized<T, false>>;
    (fp8 ? quantized : plain)(device, link, inbox, choices, rows, round_scale);
  });
}

void receive_tokens(Tensor peers, Tensor state, int64_t rank, int64_t slot_bytes, int64_t call, Tensor faults,
                    std::optional<Tensor> waited, int64_t timeout, Tensor x, std::optional<Tensor> scales,
                    Tensor counts, Tensor sources, Tensor layout, std::optional<Tensor> totals, bool fp8,
                    int64_t max_blocks) {
  const Device device(x);
  const Link link(peers, state, rank, slot_bytes, call);
  const Watch watch(faults, waited, timeout);
  const Rows rows(x);
  const Delivery delivery(sources, layout, x);
  const Inbox inbox(link.ranks, delivery.experts, delivery.max_tokens, rows, fp8);
  device.launch(list_tokens_kernel, ceil_div(inbox.experts, kWarps), 0, link, watch, inbox, delivery, out<int>(counts),
                totals ? out<int>(*totals) : nullptr);

  const int pieces = ceil_div(rows.bytes, kPiece);
  const int64_t blocks = delivery.blocks(pieces, max_blocks);
  if (fp8 && !scales) {
    return with_float_type(x, [&](auto zero) {
      using T = decltype(zero);
      const auto kernel = rows.aligned ? &widen_tokens_kernel<T, true> : &widen_tokens_kernel<T, false>;
      device.launch(kernel, blocks, 0, link, inbox, delivery, rows, pieces);
    });
  }
  Scales table{};
  if (scales) {
    table = {static_cast<unsigned*>(scales->data_ptr()), int(scales->size(2)),
             scales->scalar_type() == ScalarType::Int};
  }
  const auto kernel = rows.aligned ? &unpack_tokens_kernel<true> : &unpack_tokens_kernel<false>;
  device.launch(kernel, blocks, 0, link, inbox, delivery, rows, table, pieces);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("send_tokens", TORCH_BOX(&send_tokens));
  m.impl("receive_tokens", TORCH_BOX(&receive_tokens));
}

}  // namespace moelab
