// The whole forward pass in two launches, for so few tokens that they hardly share an expert. Each route streams its
// expert's weights past one vector.
#include "gemm/few_tokens.cuh"

namespace moelab {
namespace {

constexpr int kMostSlots = 64;

// Two rows of the experts' weight, [E·N, depth], and of its bias, [E·N], for one warp.
template <typename T>
struct RowPair {
  static constexpr int kAhead = 4, kStride = 8 * kLanes;

  const T *weight, *bias;
  int depth;
  int64_t rows[2];

  // Starts the first 512 bytes of each on their way to L2. More would hold up the kernel before.
  __device__ void announce() const {
#if __CUDA_ARCH__ >= 900
    const T* row = weight + (lane() ? rows[1] : rows[0]) * depth;
    if (lane() < 2) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(min(512, 2 * depth)));
#endif
  }

  __device__ float2 times(const T* vector) const {
    float sums[2] = {};
    for (int base = 8 * lane(); base < depth; base += kAhead * kStride) {
      uint4 loaded[kAhead][3] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int at = base + i * kStride;
        if (at < depth) loaded[i][0] = read_once(weight + rows[0] * depth + at);
        if (at < depth) loaded[i][1] = read_once(weight + rows[1] * depth + at);
        if (at < depth) loaded[i][2] = bits_at(vector + at);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
#pragma unroll
        for (int j = 0; j < 16; ++j) sums[j % 2] += unpack<T>(loaded[i][j % 2])[j / 2] * unpack<T>(loaded[i][2])[j / 2];
      }
    }
    const auto total = [&](int i) { return warp_sum(sums[i]) + (bias ? static_cast<float>(bias[rows[i]]) : 0); };
    return {total(0), total(1)};
  }
};

// A warp makes one hidden value from its gate and up rows, or two that are not gated.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    decode_up_kernel(Routes routes, const T* x, const T* w1, const T* b1, T* hidden, int dim, int width,
                     Function function, bool gated) {
  const int route = blockIdx.x % routes.count;
  const int column = (blockIdx.x / routes.count * kWarps + warp()) * (gated ? 1 : 2);
  await_previous();
  if (column == 0 && lane() == 0) routes.check(route);
  const int64_t expert = routes.expert(route), row = expert * (gated ? 2 : 1) * width + column;
  if (expert < 0 || column >= width) return;
  const float2 z =
      RowPair<T>{w1, b1, dim, {row, row + (gated ? width : 1)}}.times(x + int64_t{route / routes.top_k} * dim);
  if (lane() < (gated ? 1 : 2)) {
    const float value = activate(function, lane() == 0 ? z.x : z.y).value;
    hidden[int64_t{route} * width + column + lane()] = gated ? value * z.y : value;
  }
}

// A block makes `pairs` pairs of a token's outputs, and a warp one slot's share of a pair.
template <typename T>
__global__ void __launch_bounds__(kThreads, 3)
    decode_down_kernel(Routes routes, const T* hidden, const T* w2, const T* b2, const float* weights, T* y, int depth,
                       int width, int pairs) {
  __shared__ float shares[kMostSlots][2];
  const int token = blockIdx.x % routes.tokens, first = blockIdx.x / routes.tokens * 2 * pairs;
  const auto for_own_shares = [&](auto body) {
    for (int share = warp(); share < pairs * routes.top_k; share += kWarps) {
      const int route = token * routes.top_k + share % routes.top_k, column = first + share / routes.top_k * 2;
      const int64_t expert = routes.expert(route), row = expert * width + column;
      if (expert >= 0 && column < width) body(share, route, RowPair<T>{w2, b2, depth, {row, row + 1}});
    }
  };
  if (threadIdx.x < 2 * kMostSlots) shares[threadIdx.x / 2][threadIdx.x % 2] = 0;
  for_own_shares([](int, int, RowPair<T> pair) { pair.announce(); });
  __syncthreads();
  await_previous();
  for_own_shares([&](int share, int route, RowPair<T> pair) {
    const float weight = weights[route];
    const float2 sums = pair.times(hidden + int64_t{route} * depth);
    if (lane() < 2) shares[share][lane()] = weight * (lane() == 0 ? sums.x : sums.y);
  });
  __syncthreads();
  if (threadIdx.x >= 2 * pairs || first + threadIdx.x >= width) return;
  float total = 0;
  for (int slot = 0; slot < routes.top_k; ++slot)
    total += shares[threadIdx.x / 2 * routes.top_k + slot][threadIdx.x % 2];
  y[int64_t{token} * width + first + threadIdx.x] = total;
}

Tensor decode(Tensor x, Tensor w1, Tensor w2, Tensor experts, Tensor weights, std::optional<Tensor> b1,
              std::optional<Tensor> b2, std::string function, bool gated) {
  const Device device(x);
  experts = dense(experts), weights = dense(weights);
  const int tokens = x.size(0), dim = x.size(1), top_k = experts.size(1), out_dim = w2.size(1), hidden_dim = w2.size(2);
  STD_TORCH_CHECK(top_k > 0 && top_k <= kMostSlots, "decoding takes 1 to ", kMostSlots, " slots, got ", top_k);
  STD_TORCH_CHECK(out_dim % 2 == 0, "decoding takes an even output width, got ", out_dim);
  const Routes routes(experts, w1.size(0));
  const Tensor hidden = device.empty(x.scalar_type(), tokens * top_k, hidden_dim),
               y = device.empty(x.scalar_type(), tokens, out_dim);
  const int pairs = std::max(1, kWarps / top_k);
  with_half_type(x, [&]<typename T>(T) {
    device.chain(decode_up_kernel<T>, {tokens * top_k * ceil_div(w1.size(1) / 2, kWarps)}, routes, aligned<T>(x),
                 aligned<T>(w1), aligned<T>(b1), aligned<T>(hidden), dim, hidden_dim, find_function(function), gated);
    device.chain(decode_down_kernel<T>, {tokens * ceil_div(out_dim, 2 * pairs)}, routes, aligned<T>(hidden),
                 aligned<T>(w2), aligned<T>(b2), in<float>(weights), aligned<T>(y), hidden_dim, out_dim, pairs);
  });
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("decode", TORCH_BOX(&decode)); }

}  // namespace moelab
