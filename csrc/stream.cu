// Both products for a few tokens, whose time is that of reading the weights. There is no sort and no staging: each block
// looks up its expert's routes for itself, and multiplies the weights as they arrive in its registers.
#include "activations.cuh"

namespace moelab {
namespace {

constexpr int kMostRoutes = 1024;
constexpr int kHeight = 16, kVectors = 8, kDepth = 32;  // of a warp's product: weight rows, routes, values of each

struct Routes {
  const void* ids;
  bool wide;  // int64, not int32
  int count, num_experts;

  // -1 for an empty slot.
  __device__ int expert(int route) const {
    const int64_t id = wide ? static_cast<const int64_t*>(ids)[route] : static_cast<const int*>(ids)[route];
    return id >= 0 && id < num_experts ? id : -1;
  }

  // Each expert that is hit has one seat: its own number or, if the routes are fewer, that of its first route.
  __host__ __device__ int seats() const { return count < num_experts ? count : num_experts; }
};

// The routes of a seat's expert, in no fixed order, which no result depends on. The whole block calls it.
struct Queue {
  int length;
  int16_t routes[kMostRoutes];

  // The expert, or -1 if the seat is free.
  __device__ int fill(Routes all, int seat) {
    const bool by_route = all.count < all.num_experts;
    const int expert = by_route ? all.expert(seat) : seat;
    if (threadIdx.x == 0) length = 0;
    __syncthreads();
    bool earlier = false;
    for (int route = threadIdx.x; route < all.count; route += kThreads) {
      if (all.expert(route) == expert) routes[atomicAdd(&length, 1)] = route, earlier |= by_route && route < seat;
    }
    return __syncthreads_or(earlier) || length == 0 ? -1 : expert;
  }
};

// Sixteen bytes that are read once, and whose neighbours are wanted next.
__device__ uint4 read_once(const void* address) {
  uint4 bits;
  asm volatile("ld.global.L1::no_allocate.L2::256B.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(address));
  return bits;
}

// Lane l gives eight values of weight rows l / 4 and 8 + l / 4, and of vector l / 4. All agree on their order, so it
// need not be the instruction's. It gets those rows' sums with the vectors 2(l % 4) and 2(l % 4) + 1.
template <typename T>
__device__ void multiply(float4& sums, uint4 upper, uint4 lower, uint4 vector) {
#define MOELAB_MMA(TYPES, FIRST, SECOND)                                                                                \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                                          \
      : "r"(upper.FIRST), "r"(lower.FIRST), "r"(upper.SECOND), "r"(lower.SECOND), "r"(vector.FIRST), "r"(vector.SECOND))
  if constexpr (std::is_same_v<T, __half>) {
    MOELAB_MMA("f16.f16", x, y);
    MOELAB_MMA("f16.f16", z, w);
  } else {
    MOELAB_MMA("bf16.bf16", x, y);
    MOELAB_MMA("bf16.bf16", z, w);
  }
}

// out[r] = activation(weight[e]·source[r / share] + bias[e]) for each route r and its expert e.
template <typename T>
struct Product {
  const T *source, *weight, *bias;
  T* out;
  int* places;  // if not null, each route's row for `sum_rows`
  int share, depth, width;
  Function function;
  bool gated;
  int splits, order, early;  // warps that share the depth of the same weight rows

  // A warp's 16 weight rows make as many columns, or if gated half as many.
  __host__ __device__ int warp_columns() const { return gated ? kHeight / 2 : kHeight; }
  __host__ __device__ int across() const { return (width - 1) / (kWarps / splits * warp_columns()) + 1; }
};

template <typename T, int kAhead>
__global__ void __launch_bounds__(kThreads, kAhead == 4 ? 3 : 2) stream_kernel(Routes routes, Product<T> product) {
  __shared__ Queue queue;
  __shared__ float4 shares[kWarps][kLanes];
  const auto [source, weight, bias, out, places, share, depth, width, function, gated, splits, order, early] = product;
  if (places) {  // the first product. The second can rely on the ids while the first still runs.
    await_previous();
    for (int route = threadIdx.x; blockIdx.x == 0 && route < routes.count; route += kThreads)
      places[route] = routes.expert(route) < 0 ? -1 : route;
  }
  const int seat = order ? blockIdx.x % routes.seats() : blockIdx.x / product.across();
  const int tile = order ? blockIdx.x / routes.seats() : blockIdx.x % product.across();
  const int expert = queue.fill(routes, seat);
  const int column = (tile * (kWarps / splits) + warp() / splits) * product.warp_columns() + lane() / 4;
  const bool has_upper = column < width, has_lower = column + (gated ? 0 : 8) < width;
  const int64_t upper = int64_t{expert} * (gated ? 2 : 1) * width + min(column, width - 1);
  const int64_t lower = upper + (gated ? width : has_lower ? 8 : 0);
  const int first = warp() % splits * kAhead * kDepth, own = lane() % 4 * 8;
  const T *upper_row = weight + upper * depth + own, *lower_row = weight + lower * depth + own;
  if (!places) {
    if (early) {
      prefetch(upper_row + first + 3 * own, expert >= 0 && first + 4 * own < depth);
      if (early > 1) prefetch(lower_row + first + 3 * own, expert >= 0 && first + 4 * own < depth);
    }
    await_previous();
  }
  if (expert < 0) return;

  for (int base = 0; base < queue.length; base += kVectors) {
    const T* vector = source + int64_t{queue.routes[min(base + lane() / 4, queue.length - 1)] / share} * depth + own;
    float4 sums{};
    int at = first;
#pragma unroll 1
    for (; at + kAhead * kDepth <= depth; at += splits * kAhead * kDepth) {
      uint4 loaded[kAhead][3];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        loaded[i][0] = read_once(upper_row + at + i * kDepth);
        loaded[i][1] = read_once(lower_row + at + i * kDepth);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) loaded[i][2] = bits_at(vector + at + i * kDepth);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) multiply<T>(sums, loaded[i][0], loaded[i][1], loaded[i][2]);
    }
#pragma unroll 1
    for (; at < depth; at += kDepth) {
      const auto rest = [&](const T* row) { return at + own < depth ? bits_at(row + at) : uint4{}; };
      multiply<T>(sums, rest(upper_row), rest(lower_row), rest(vector));
    }

    if (base > 0) __syncthreads();
    shares[warp()][lane()] = sums;
    __syncthreads();
    if (warp() % splits > 0 || !has_upper) continue;
    for (int other = 1; other < splits; ++other) {
      const float4 more = shares[warp() + other][lane()];
      sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
    }
    const auto finish = [&](int nth, float above, float below) {
      if (nth >= queue.length) return;
      if (bias) above += static_cast<float>(bias[upper]);
      if (bias && has_lower) below += static_cast<float>(bias[lower]);
      T* to = out + int64_t{queue.routes[nth]} * width + column;
      to[0] = activate(function, above).value * (gated ? below : 1);
      if (!gated && has_lower) to[8] = activate(function, below).value;
    };
    finish(base + lane() % 4 * 2, sums.x, sums.z);
    finish(base + lane() % 4 * 2 + 1, sums.y, sums.w);
  }
}

// Each route's output, and the `rows` of a plan that leaves the routes in their order.
std::tuple<Tensor, Tensor> stream(Tensor x, Tensor w1, Tensor w2, Tensor experts, std::optional<Tensor> b1,
                                  std::optional<Tensor> b2, std::string function, bool gated, std::vector<int64_t> knobs) {
  const Device device(x);
  experts = dense(experts);
  STD_TORCH_CHECK(experts.numel() <= kMostRoutes, "streaming takes at most ", kMostRoutes, " routes, got ", experts.numel());
  const int dim = x.size(1), top_k = experts.size(1), out_dim = w2.size(1), hidden_dim = w2.size(2);
  const bool wide = experts.scalar_type() == ScalarType::Long;
  const void* ids = wide ? static_cast<const void*>(in<int64_t>(experts)) : in<int>(experts);
  const Routes routes{ids, wide, static_cast<int>(experts.numel()), static_cast<int>(w1.size(0))};
  const Tensor hidden = device.empty(x.scalar_type(), routes.count, hidden_dim);
  const Tensor rows = device.empty(x.scalar_type(), routes.count, out_dim), places = device.empty(ScalarType::Int, x.size(0), top_k);
  with_half_type(x, [&]<typename T>(T) {
    const auto run = [&](Product<T> product) { device.chain(knobs[4] == 4 ? stream_kernel<T, 4> : stream_kernel<T, 8>, {routes.seats() * product.across()}, routes, product); };
    run({aligned<T>(x), aligned<T>(w1), aligned<T>(b1), aligned<T>(hidden), out<int>(places), top_k, dim, hidden_dim, find_function(function), gated, int(knobs[0]), int(knobs[2]), 0});
    run({aligned<T>(hidden), aligned<T>(w2), aligned<T>(b2), aligned<T>(rows), nullptr, 1, hidden_dim, out_dim, Function::kIdentity, false, int(knobs[1]), int(knobs[2]), int(knobs[3])});
  });
  return {rows, places};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("stream", TORCH_BOX(&stream)); }

}  // namespace moelab
