// Moving rows of any width, for the low-latency kernels. A warp takes a piece of a row at a time.
#pragma once

#include "dtypes.cuh"

namespace moelab {

// A contiguous tensor, as rows of its last dimension.
struct Rows {
  char* data;
  int width, bytes;  // of a row
  int64_t count;
  bool aligned;  // every row starts on 16 bytes

  explicit Rows(const Tensor& tensor)
      : data(static_cast<char*>(tensor.data_ptr())),
        width(tensor.size(tensor.dim() - 1)),
        bytes(width * tensor.element_size()),
        count(tensor.numel() / width),
        aligned((reinterpret_cast<uintptr_t>(data) | bytes) % sizeof(uint4) == 0) {
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.is_contiguous(), "expected contiguous rows on the GPU");
  }

  __device__ char* operator[](int64_t row) const { return data + row * bytes; }
};

// Sixteen bytes of a row.
template <typename T>
union Vector {
  static constexpr int kSize = sizeof(uint4) / sizeof(T);
  uint4 bits;
  T values[kSize];
  __device__ Vector() : bits{} {}
};

// The vector that starts `at` bytes into a row. Beyond the row's end it holds zeros, and is not stored.
template <bool kAligned>
__device__ uint4 load(const char* row, int at, int bytes) {
  if constexpr (kAligned) return at < bytes ? __ldcs(reinterpret_cast<const uint4*>(row + at)) : uint4{};
  Vector<char> vector;
#pragma unroll
  for (int i = 0; i < vector.kSize; ++i) vector.values[i] = at + i < bytes ? row[at + i] : 0;
  return vector.bits;
}

template <bool kAligned>
__device__ void store(char* row, int at, int bytes, uint4 bits) {
  if constexpr (kAligned) {
    if (at < bytes) *reinterpret_cast<uint4*>(row + at) = bits;
  } else {
    Vector<char> vector;
    vector.bits = bits;
#pragma unroll
    for (int i = 0; i < vector.kSize; ++i) {
      if (at + i < bytes) row[at + i] = vector.values[i];
    }
  }
}

constexpr int kStride = kLanes * sizeof(uint4);  // the bytes of one access by a warp
constexpr int kDepth = 7;                        // accesses in flight. Seven leave no rest at a width of 7168.
constexpr int kPiece = kDepth * kStride;

__device__ inline int first_byte(int piece, int piece_bytes) { return piece * piece_bytes + lane() * sizeof(uint4); }

template <bool kAligned>
__device__ void copy_piece(char* to, const char* from, int piece, int bytes) {
  const int at = first_byte(piece, kPiece);
  uint4 held[kDepth];
#pragma unroll
  for (int i = 0; i < kDepth; ++i) held[i] = load<kAligned>(from, at + i * kStride, bytes);
#pragma unroll
  for (int i = 0; i < kDepth; ++i) store<kAligned>(to, at + i * kStride, bytes, held[i]);
}

// One of the rows that a rank's experts received.
struct Route {
  int expert, place;  // the local expert, and the row's number among its own
  int sender, token;
  int64_t row;  // in the tensor
};

// What a dispatch delivered. The rows are [L, R·M, H], or if `compact` [N, H] with no gaps between the experts.
struct Delivery {
  int* tokens;      // [L, R·M]
  int64_t* ranges;  // [L, R]: the first place above the count
  int experts, ranks, max_tokens;
  bool compact;
  int64_t capacity;

  Delivery(const Tensor& sources, const Tensor& layout, const Tensor& rows)
      : tokens(out<int>(sources)),
        ranges(out<int64_t>(layout)),
        experts(layout.size(0)),
        ranks(layout.size(1)),
        max_tokens(sources.size(1) / ranks),
        compact(rows.dim() == 2),
        capacity(Rows(rows).count) {}

  __host__ __device__ int places() const { return ranks * max_tokens; }

  // The grid that `for_each_piece` needs, up to `limit` blocks.
  int64_t blocks(int pieces, int64_t limit) const {
    return std::clamp<int64_t>(ceil_div(capacity * pieces, kWarps), 1, limit);
  }

  // Shares the filled rows evenly among the grid's warps, however they fall on the experts. Indices are clamped,
  // because a combine gets them back from the caller.
  template <typename Visit>
  __device__ void for_each_piece(int pieces, Visit visit) const {
    const auto end = [&](int expert, int sender) {
      const int64_t range = ranges[expert * ranks + sender];
      return min(static_cast<unsigned>(range >> 32) + static_cast<unsigned>(range), static_cast<unsigned>(places()));
    };
    unsigned item = grid_warp(), earlier = 0;
    for (int base = 0; base < experts; base += kLanes) {
      const unsigned count = base + lane() < experts ? end(base + lane(), ranks - 1) : 0;
      const unsigned through = warp_running_sum(count), total = __shfl_sync(kWholeWarp, through, kLanes - 1);
      for (; item < total * pieces; item += gridDim.x * kWarps) {
        const unsigned number = item / pieces;
        const int owner = __popc(__ballot_sync(kWholeWarp, through <= number));
        const int expert = base + owner, place = number - __shfl_sync(kWholeWarp, through - count, owner);
        const int64_t padded = int64_t{expert} * places() + place;
        const int token = min(static_cast<unsigned>(tokens[padded]), max_tokens - 1u);
        int sender = 0;
        for (int first = 0; first < ranks - 1; first += kLanes) {
          const int other = first + lane();
          sender += __popc(__ballot_sync(kWholeWarp, other < ranks - 1 && end(expert, other) <= place));
        }
        const Route route{expert, place, sender, token, compact ? earlier + number : padded};
        if (route.row < capacity) visit(route, item - number * pieces);
      }
      item -= total * pieces, earlier += total;
    }
  }
};

}  // namespace moelab
