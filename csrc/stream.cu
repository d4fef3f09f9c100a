// Both products in two launches, for a few routes to each expert. A block looks up its expert's routes for itself, and
// multiplies the weights on the tensor cores as they arrive in its registers.
#include "few_tokens.cuh"

namespace moelab {
namespace {

constexpr int kMostRoutes = 1024;
constexpr int kHeight = 16, kVectors = 8, kDepth = 32;  // of a warp's product: weight rows, routes, values of each
constexpr int kAhead = 4, kGroups = 2;                  // products that are loaded at once, and that share the weights

// Each expert that is hit has one seat: its own number or, if the routes are fewer, that of its first route.
inline int count_seats(Routes routes) { return std::min(routes.count, routes.num_experts); }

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

// Lane l gives eight values of weight rows l / 4 and 8 + l / 4, and of vector l / 4. All agree on their order, so it
// need not be the instruction's. It gets those rows' sums with the vectors 2(l % 4) and 2(l % 4) + 1.
template <typename T>
__device__ void multiply(float4& sums, uint4 upper, uint4 lower, uint4 vector) {
#define MOELAB_MMA(TYPES, FIRST, SECOND)                                                             \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES                                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                         \
      : "+f"(sums.x), "+f"(sums.y), "+f"(sums.z), "+f"(sums.w)                                       \
      : "r"(upper.FIRST), "r"(lower.FIRST), "r"(upper.SECOND), "r"(lower.SECOND), "r"(vector.FIRST), \
        "r"(vector.SECOND))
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
  int* places;  // each route's row for `sum_rows`, which only the first product writes
  int share, depth, width;
  Function function;
  bool gated;

  // The warps that share the depth of the same weight rows. More than one only if each gets three rounds of loads.
  __host__ __device__ int splits() const { return depth >= 3072 ? 8 : depth >= 1536 ? 4 : depth >= 768 ? 2 : 1; }

  // A warp's 16 weight rows make as many columns, or if gated half as many.
  __host__ __device__ int warp_columns() const { return gated ? kHeight / 2 : kHeight; }
  __host__ __device__ int across() const { return (width - 1) / (kWarps / splits() * warp_columns()) + 1; }
};

// A warp's sums over its share of the depth, from `at` on, go to `shares`. The pointers are to this lane's eight values
// at depth 0, and `vector(group)` gives one too.
template <int kUsed, typename T, typename Vector>
__device__ void sum_share(float4 (&shares)[kGroups][kLanes], const T* upper, const T* lower, Vector vector, int at,
                          int stride, int depth) {
  const T* vectors[kUsed];
  float4 sums[kUsed] = {};
#pragma unroll
  for (int group = 0; group < kUsed; ++group) vectors[group] = vector(group);
#pragma unroll 1
  for (; at + kAhead * kDepth <= depth; at += stride) {
    uint4 weights[kAhead][2], values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      weights[i][0] = read_once(upper + at + i * kDepth);
      weights[i][1] = read_once(lower + at + i * kDepth);
    }
#pragma unroll
    for (int group = 0; group < kUsed; ++group) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) values[i] = bits_at(vectors[group] + at + i * kDepth);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) multiply<T>(sums[group], weights[i][0], weights[i][1], values[i]);
    }
  }
#pragma unroll 1
  for (; at < depth; at += kDepth) {
    const auto rest = [&](const T* row) { return at + lane() % 4 * 8 < depth ? bits_at(row + at) : uint4{}; };
#pragma unroll
    for (int group = 0; group < kUsed; ++group)
      multiply<T>(sums[group], rest(upper), rest(lower), rest(vectors[group]));
  }
#pragma unroll
  for (int group = 0; group < kUsed; ++group) shares[group][lane()] = sums[group];
}

template <typename T>
__global__ void __launch_bounds__(kThreads, 3) stream_kernel(Routes routes, Product<T> product) {
  __shared__ Queue queue;
  __shared__ float4 shares[kWarps][kGroups][kLanes];
  const auto [source, weight, bias, out, places, share, depth, width, function, gated] = product;
  const bool is_first = places != nullptr;  // the second product can read the ids while the first still runs
  if (is_first) {
    await_previous();
    for (int route = threadIdx.x; blockIdx.x == 0 && route < routes.count; route += kThreads)
      places[route] = routes.expert(route) < 0 ? -1 : route;
  }
  const int expert = queue.fill(routes, blockIdx.x / product.across()), splits = product.splits();
  const int column =
      (blockIdx.x % product.across() * (kWarps / splits) + warp() / splits) * product.warp_columns() + lane() / 4;
  const bool has_lower = column + (gated ? 0 : 8) < width;
  const int64_t upper = int64_t{expert} * (gated ? 2 : 1) * width + min(column, width - 1);
  const int64_t lower = upper + (gated ? width : has_lower ? 8 : 0);
  const int first = warp() % splits * kAhead * kDepth, own = lane() % 4 * 8;
  if (!is_first) {
    prefetch(weight + upper * depth + first + kAhead * own, expert >= 0 && first + kAhead * own < depth);
    await_previous();
  }
  if (expert < 0) return;
  const float2 shift = bias ? float2{bias[upper], bias[lower]} : float2{};

  for (int base = 0; base < queue.length; base += kGroups * kVectors) {
    const auto vector = [&](int group) {
      const int route = queue.routes[min(base + group * kVectors + lane() / 4, queue.length - 1)];
      return source + int64_t{route / share} * depth + own;
    };
    const T *upper_row = weight + upper * depth + own, *lower_row = weight + lower * depth + own;
    if (base > 0) __syncthreads();
    if (queue.length - base <= kVectors) {
      sum_share<1>(shares[warp()], upper_row, lower_row, vector, first, splits * kAhead * kDepth, depth);
    } else {
      sum_share<kGroups>(shares[warp()], upper_row, lower_row, vector, first, splits * kAhead * kDepth, depth);
    }
    __syncthreads();
    if (warp() % splits > 0 || column >= width) continue;
#pragma unroll 1
    for (int group = 0; group < kGroups && base + group * kVectors < queue.length; ++group) {
      float4 total{};
      for (int split = 0; split < splits; ++split) {
        const float4 more = shares[warp() + split][group][lane()];
        total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
      }
      const auto finish = [&](int nth, float above, float below) {
        if (nth >= queue.length) return;
        T* to = out + int64_t{queue.routes[nth]} * width + column;
        to[0] = activate(function, above + shift.x).value * (gated ? below + shift.y : 1);
        if (!gated && has_lower) to[8] = activate(function, below + shift.y).value;
      };
      finish(base + group * kVectors + lane() % 4 * 2, total.x, total.z);
      finish(base + group * kVectors + lane() % 4 * 2 + 1, total.y, total.w);
    }
  }
}

// Each route's output, and the `rows` of a plan that leaves the routes in their order.
std::tuple<Tensor, Tensor> stream(Tensor x, Tensor w1, Tensor w2, Tensor experts, std::optional<Tensor> b1,
                                  std::optional<Tensor> b2, std::string function, bool gated) {
  const Device device(x);
  experts = dense(experts);
  STD_TORCH_CHECK(experts.numel() <= kMostRoutes, "streaming takes at most ", kMostRoutes, " routes, got ",
                  experts.numel());
  const int dim = x.size(1), out_dim = w2.size(1), hidden_dim = w2.size(2);
  const Routes routes(experts, w1.size(0));
  const Tensor hidden = device.empty(x.scalar_type(), routes.count, hidden_dim);
  const Tensor rows = device.empty(x.scalar_type(), routes.count, out_dim);
  const Tensor places = device.empty(ScalarType::Int, routes.tokens, routes.top_k);
  with_half_type(x, [&]<typename T>(T) {
    const auto run = [&](Product<T> product) {
      device.chain(stream_kernel<T>, {count_seats(routes) * product.across()}, routes, product);
    };
    run({aligned<T>(x), aligned<T>(w1), aligned<T>(b1), aligned<T>(hidden), out<int>(places), routes.top_k, dim,
         hidden_dim, find_function(function), gated});
    run({aligned<T>(hidden), aligned<T>(w2), aligned<T>(b2), aligned<T>(rows), nullptr, 1, hidden_dim, out_dim,
         Function::kIdentity, false});
  });
  return {rows, places};
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("stream", TORCH_BOX(&stream)); }

}  // namespace moelab
