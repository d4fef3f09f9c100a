// The whole forward pass in two launches, for so few tokens that they hardly share an expert. Each route streams its
// expert's weights past one vector: a warp takes two rows of a weight, or if it is transposed a block takes a strip.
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
__global__ void __launch_bounds__(kThreads, 3) decode_up_kernel(Routes routes, const T* x, const T* w1, const T* b1,
                                                                T* hidden, int dim, int width, Activation activation) {
  const bool gated = activation.layout != Layout::kUngated, paired = activation.layout == Layout::kPairs;
  const int route = blockIdx.x % routes.count;
  const int column = (blockIdx.x / routes.count * kWarps + warp()) * (gated ? 1 : 2);
  await_previous();
  if (column == 0 && lane() == 0) routes.check(route);
  const int64_t expert = routes.expert(route), row = expert * (gated ? 2 : 1) * width + column * (paired ? 2 : 1);
  if (expert < 0 || column >= width) return;
  const float2 z = RowPair<T>{w1, b1, dim, {row, row + (gated && !paired ? width : 1)}}.times(
      x + int64_t{route / routes.top_k} * dim);
  if (lane() < (gated ? 1 : 2))
    hidden[int64_t{route} * width + column + lane()] = activation(lane() == 0 ? z.x : z.y, z.y);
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

// A block's sums over 32 columns of a matrix [depth, width]. Four lanes share each of its rows.
class Strip {
 public:
  static constexpr int kColumns = kLanes, kBlock = 512;

  template <typename T>
  __device__ void add(const T* matrix, int first, int width, const T* vector, int depth, float factor) {
    constexpr int kAhead = 8, kStride = kBlock / 4;
    const int column = first + lane() % 4 * 8;
    for (int base = threadIdx.x / 4; column < width && base < depth; base += kAhead * kStride) {
      uint4 loaded[kAhead] = {};
      float values[kAhead] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int at = base + i * kStride;
        if (at < depth) loaded[i] = read_once(matrix + int64_t{at} * width + column), values[i] = vector[at];
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        sums_ = each([&](int j) { return fmaf(unpack<T>(loaded[i])[j], factor * values[i], sums_[j]); });
    }
  }

  // The sum in this lane's column. The whole block calls it.
  __device__ float total() const {
    __shared__ float shares[kBlock / kLanes][kColumns];
    __syncthreads();
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      float sum = sums_[j];
      for (int step = 4; step < kLanes; step *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, step);
      if (lane() < 4) shares[warp()][8 * lane() + j] = sum;
    }
    __syncthreads();
    float sum = 0;
    for (const auto& share : shares) sum += share[lane()];
    return sum;
  }

 private:
  Eight sums_{};
};

// A block takes a strip of one route's weight and, if that is in halves, the matching strip of the second.
template <typename T>
__global__ void __launch_bounds__(Strip::kBlock, 2)
    transposed_up_kernel(Routes routes, const T* x, const T* w1, const T* b1, T* hidden, int dim, int width,
                         Activation activation) {
  const int across = gridDim.x / routes.count, route = blockIdx.x / across,
            first = blockIdx.x % across * Strip::kColumns;
  const int pre_width = count_parts(activation.layout) * width;
  await_previous();
  if (first == 0 && threadIdx.x == 0) routes.check(route);
  const int64_t expert = routes.expert(route);
  if (expert < 0) return;
  const auto product = [&](int start) {
    Strip strip;
    strip.add(w1 + expert * dim * pre_width, start, pre_width, x + int64_t{route / routes.top_k} * dim, dim, 1);
    return strip.total() + (b1 ? static_cast<float>(b1[expert * pre_width + min(start + lane(), pre_width - 1)]) : 0);
  };
  const bool paired = activation.layout == Layout::kPairs;
  const float gate = product(first);
  const float up =
      activation.layout == Layout::kHalves ? product(width + first) : __shfl_down_sync(kWholeWarp, gate, 1);
  const int column = (first + lane()) / (paired ? 2 : 1);
  if (warp() == 0 && column < width && !(paired && lane() % 2))
    hidden[int64_t{route} * width + column] = activation(gate, up);
}

// A block makes a strip of a token's outputs, from all its slots.
template <typename T>
__global__ void __launch_bounds__(Strip::kBlock, 2)
    transposed_down_kernel(Routes routes, const T* hidden, const T* w2, const T* b2, const float* weights, T* y,
                           int depth, int width) {
  const int across = gridDim.x / routes.tokens, token = blockIdx.x / across,
            first = blockIdx.x % across * Strip::kColumns;
  const int column = first + lane();
  Strip strip;
  float biases = 0;
  await_previous();
  for (int route = token * routes.top_k; route < (token + 1) * routes.top_k; ++route) {
    const int64_t expert = routes.expert(route);
    if (expert < 0) continue;
    if (b2 && column < width) biases += weights[route] * static_cast<float>(b2[expert * width + column]);
    strip.add(w2 + expert * depth * width, first, width, hidden + int64_t{route} * depth, depth, weights[route]);
  }
  const float total = strip.total() + biases;
  if (warp() == 0 && column < width) y[int64_t{token} * width + column] = total;
}

// Each weight is contiguous, or the transpose of a contiguous one.
Tensor decode(Tensor x, Tensor w1, Tensor w2, Tensor experts, Tensor weights, std::optional<Tensor> b1,
              std::optional<Tensor> b2, std::string function, int64_t layout, double alpha, double limit,
              double shift) {
  const Device device(x);
  const Activation activation(function, layout, alpha, limit, shift);
  experts = dense(experts), weights = dense(weights);
  const int tokens = x.size(0), dim = x.size(1), top_k = experts.size(1), out_dim = w2.size(1), hidden_dim = w2.size(2);
  STD_TORCH_CHECK(top_k > 0 && top_k <= kMostSlots, "decoding takes 1 to ", kMostSlots, " slots, got ", top_k);
  STD_TORCH_CHECK(out_dim % 2 == 0, "decoding takes an even output width, got ", out_dim);
  const Routes routes(experts, w1.size(0));
  const Tensor hidden = device.empty(x.scalar_type(), tokens * top_k, hidden_dim),
               y = device.empty(x.scalar_type(), tokens, out_dim);
  const int pairs = std::max(1, kWarps / top_k);
  const auto strips = [](int64_t count, int columns) {
    return Grid{count * ceil_div(columns, Strip::kColumns), 0, Strip::kBlock};
  };
  with_half_type(x, [&]<typename T>(T) {
    const auto up = [&](auto kernel, Grid grid) {
      device.chain(kernel, grid, routes, aligned<T>(x), static_cast<const T*>(w1.data_ptr()), aligned<T>(b1),
                   aligned<T>(hidden), dim, hidden_dim, activation);
    };
    const auto down = [&](auto kernel, Grid grid, auto... more) {
      device.chain(kernel, grid, routes, aligned<T>(hidden), static_cast<const T*>(w2.data_ptr()), aligned<T>(b2),
                   in<float>(weights), aligned<T>(y), hidden_dim, out_dim, more...);
    };
    w1.is_contiguous() ? up(decode_up_kernel<T>, {routes.count * ceil_div(w1.size(1) / 2, kWarps)})
                       : up(transposed_up_kernel<T>,
                            strips(routes.count, activation.layout == Layout::kPairs ? 2 * hidden_dim : hidden_dim));
    w2.is_contiguous() ? down(decode_down_kernel<T>, {tokens * ceil_div(out_dim, 2 * pairs)}, pairs)
                       : down(transposed_down_kernel<T>, strips(tokens, out_dim));
  });
  return y;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("decode", TORCH_BOX(&decode)); }

}  // namespace moelab
