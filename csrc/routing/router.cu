// Score, bias, group limit, top-k and renormalisation in one launch, and their gradient. One warp serves each token.
//
// Scores are computed with the operations of torch's own CUDA kernels, in their order, so that both choose alike.
#include <cmath>
#include <string>

#include "common.cuh"

namespace moelab {
namespace {

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus, kIdentity };

Score find_score(const std::string& name) {
  if (name == "softmax") return Score::kSoftmax;
  if (name == "sigmoid") return Score::kSigmoid;
  if (name == "sqrt_softplus") return Score::kSqrtSoftplus;
  STD_TORCH_CHECK(name == "identity", "unknown score ", name);
  return Score::kIdentity;
}

struct Router {
  int64_t num_tokens;
  int num_experts, top_k;
  Score score;
  bool renormalize;
  float scale;
};

struct Selection {
  const float* bias;
  const bool* mask;
  bool by_logit;
  int num_groups, top_groups, group_k;
};

constexpr float kLeastSoftplus = 1e-36f;  // the root's slope at 0 is infinite
constexpr float kEpsilon = 1e-20f;

__device__ float softplus(float z) { return z > 20 ? z : log1pf(expf(z)); }
__device__ float sigmoid(float z) { return 1 / (1 + expf(-z)); }

__device__ float warp_max(float value) {
  for (int step = kLanes / 2; step > 0; step /= 2) value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, step));
  return value;
}

// A token's score function. For a softmax it holds the largest of the `count` logits and their exponentials' sum.
struct Scorer {
  Score score;
  float top = -INFINITY, sum = 0;

  template <typename Logit>
  __device__ Scorer(Score score, int count, Logit logit) : score(score) {
    if (score != Score::kSoftmax) return;
    for (int i = lane(); i < count; i += kLanes) top = fmaxf(top, logit(i));
    top = warp_max(top);
    for (int i = lane(); i < count; i += kLanes) sum += expf(logit(i) - top);
    sum = warp_sum(sum);
  }

  __device__ float operator()(float z) const {
    if (score == Score::kSoftmax) return expf(z - top) / sum;
    if (score == Score::kSigmoid) return sigmoid(z);
    if (score == Score::kIdentity) return z;
    const float soft = softplus(z);
    return sqrtf(soft < kLeastSoftplus ? kLeastSoftplus : soft);
  }

  // Of all but the softmax, whose scores depend on each other.
  __device__ float slope(float z) const {
    if (score == Score::kIdentity) return 1;
    const float value = (*this)(z);
    if (score == Score::kSigmoid) return value * (1 - value);
    return softplus(z) < kLeastSoftplus ? 0 : sigmoid(z) / (2 * value);
  }
};

// Unsigned keys in the order of the floats, with NaN on top and -0 equal to 0. Key 0 is below them all.
__device__ unsigned to_key(float value) {
  const unsigned bits = __float_as_uint(__fadd_rn(value, 0));
  return isnan(value) ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ float from_key(unsigned key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// Of the lanes with the largest `key`, the lowest `id`.
__device__ int warp_best(unsigned key, int id) {
  const unsigned best = __reduce_max_sync(kWholeWarp, key);
  return __reduce_min_sync(kWholeWarp, key == best ? id : kMaxExperts);
}

// Lowers the `keys` [E] outside the best groups to that of -inf. A team of lanes shares each group.
__device__ void close_groups(unsigned* keys, unsigned* strengths, int num_experts, const Selection& selection) {
  const int groups = selection.num_groups, size = num_experts / groups;
  const int team = groups >= kLanes ? 1 : 1 << (31 - __clz(kLanes / groups)), teams = kLanes / team;
  const int member = lane() % team;
  for (int base = 0; base < groups; base += teams) {
    const int group = base + lane() / team;
    unsigned first = 0, second = 0;
    const auto offer = [&](unsigned key) { second = max(second, min(first, key)), first = max(first, key); };
    for (int i = member; group < groups && i < size; i += team) offer(keys[group * size + i]);
    for (int step = team / 2; step > 0; step /= 2) {
      const unsigned other_first = __shfl_xor_sync(kWholeWarp, first, step);
      const unsigned other_second = __shfl_xor_sync(kWholeWarp, second, step);
      offer(other_first), offer(other_second);
    }
    if (group < groups && member == 0) {
      strengths[group] = selection.group_k == 1 ? first : to_key(from_key(first) + from_key(second));
    }
  }
  __syncwarp();
  for (int round = 0; round < selection.top_groups; ++round) {
    unsigned own = 0;
    int where = 0;
    for (int group = lane(); group < groups; group += kLanes) {
      if (strengths[group] > own) own = strengths[group], where = group;
    }
    const int opened = warp_best(own, where);
    if (lane() == opened % kLanes) strengths[opened] = 0;
  }
  __syncwarp();
  for (int group = lane() / team; group < groups; group += teams) {
    for (int i = member; strengths[group] && i < size; i += team) keys[group * size + i] = to_key(-INFINITY);
  }
  __syncwarp();
}

// Writes the ids of the `top_k` largest `keys`, of which a lane holds every 32nd. Lane k % 32 writes the k-th.
template <int kEach>
__device__ void take_best(unsigned (&keys)[kEach], int top_k, int64_t* experts) {
  for (int k = 0; k < top_k; ++k) {
    unsigned own = keys[0];
    int where = 0;
#pragma unroll
    for (int i = 1; i < kEach; ++i) {
      if (keys[i] > own) own = keys[i], where = i;
    }
    const int expert = warp_best(own, where * kLanes + lane());
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (i * kLanes + lane() == expert) keys[i] = 0;
    }
    if (lane() == k % kLanes) experts[k] = expert;
  }
}

// What a renormalised score other than the softmax is divided by.
__device__ float chosen_sum(const Scorer& scorer, const float* logits, const int64_t* experts, int top_k) {
  float sum = 0;
  for (int k = lane(); k < top_k; k += kLanes) sum += scorer(logits[experts[k]]);
  return warp_sum(sum) + kEpsilon;
}

template <int kEach>
__global__ void route_kernel(const float* __restrict__ logits, Router router, Selection selection, int64_t* experts,
                             float* weights) {
  const int64_t token = grid_warp();
  const int num_experts = router.num_experts, top_k = router.top_k;
  if (token >= router.num_tokens) return;
  logits += token * num_experts, experts += token * top_k, weights += token * top_k;
  if (selection.mask && !selection.mask[token]) {
    for (int k = lane(); k < top_k; k += kLanes) experts[k] = -1, weights[k] = 0;
    return;
  }

  // All loads come first, so that they wait together.
  float own[kEach], bias[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int expert = min(i * kLanes + lane(), num_experts - 1);
    own[i] = logits[expert], bias[i] = selection.bias ? selection.bias[expert] : 0;
  }
  const Scorer scorer(router.score, num_experts, [&](int expert) { return logits[expert]; });
  unsigned keys[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    keys[i] = i * kLanes + lane() < num_experts ? to_key((selection.by_logit ? own[i] : scorer(own[i])) + bias[i]) : 0;
  }

  if (selection.top_groups < selection.num_groups) {
    extern __shared__ unsigned scratch[];
    unsigned* row = scratch + warp() * (num_experts + selection.num_groups);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i]) row[i * kLanes + lane()] = keys[i];
    }
    __syncwarp();
    close_groups(row, row + num_experts, num_experts, selection);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (keys[i]) keys[i] = row[i * kLanes + lane()];
    }
  }
  take_best(keys, top_k, experts);

  const auto chosen = [&](int k) { return logits[experts[k]]; };
  if (router.renormalize && router.score == Score::kSoftmax) {
    const Scorer among(router.score, top_k, chosen);  // the chosen probabilities may all have underflowed
    for (int k = lane(); k < top_k; k += kLanes)
      weights[k] = chosen(k) == -INFINITY ? 0 : among(chosen(k)) * router.scale;
  } else {
    const float divisor = router.renormalize ? chosen_sum(scorer, logits, experts, top_k) : 1;
    for (int k = lane(); k < top_k; k += kLanes) weights[k] = scorer(chosen(k)) / divisor * router.scale;
  }
}

__global__ void route_grad_kernel(const float* d_weights, const float* logits, const int64_t* experts,
                                  const float* weights, Router router, float* d_logits) {
  const int64_t token = grid_warp();
  const int num_experts = router.num_experts, top_k = router.top_k;
  if (token >= router.num_tokens) return;
  logits += token * num_experts, d_logits += token * num_experts;
  experts += token * top_k, weights += token * top_k, d_weights += token * top_k;
  const bool real = experts[0] >= 0, softmax = router.score == Score::kSoftmax;
  const bool all_move = real && softmax && !router.renormalize;

  float dot = 0;
  for (int k = lane(); k < top_k; k += kLanes) dot += d_weights[k] * weights[k];
  dot = warp_sum(dot);
  const Scorer scorer(router.score, all_move ? num_experts : 0, [&](int expert) { return logits[expert]; });
  for (int expert = lane(); expert < num_experts; expert += kLanes) {
    d_logits[expert] = all_move ? -dot * scorer(logits[expert]) : 0;
  }
  if (!real) return;
  __syncwarp();

  const float shared = router.renormalize ? dot : 0;
  const float divisor = router.renormalize && !softmax ? chosen_sum(scorer, logits, experts, top_k) : 1;
  for (int k = lane(); k < top_k; k += kLanes) {
    d_logits[experts[k]] += softmax
                                ? weights[k] * (d_weights[k] - shared / router.scale)
                                : (d_weights[k] * router.scale - shared) / divisor * scorer.slope(logits[experts[k]]);
  }
}

Router describe(const Tensor& logits, int64_t top_k, const std::string& score, bool renormalize, double scale) {
  STD_TORCH_CHECK(logits.size(1) <= kMaxExperts, "at most ", kMaxExperts, " experts, got ", logits.size(1));
  STD_TORCH_CHECK(top_k >= 1 && top_k <= logits.size(1), "cannot choose ", top_k, " of ", logits.size(1), " experts");
  return {logits.size(0), static_cast<int>(logits.size(1)), static_cast<int>(top_k), find_score(score),
          renormalize,    static_cast<float>(scale)};
}

std::tuple<Tensor, Tensor> route(Tensor logits, std::optional<Tensor> bias, std::optional<Tensor> mask, int64_t top_k,
                                 int64_t num_groups, int64_t top_groups, int64_t group_k, bool by_logit,
                                 std::string score, bool renormalize, double scale) {
  STD_TORCH_CHECK(group_k == 1 || group_k == 2, "a group is scored by its best 1 or 2 experts, not ", group_k);
  const Device device(logits);
  logits = dense(logits), bias = dense(bias), mask = dense(mask);
  const Router router = describe(logits, top_k, score, renormalize, scale);
  const Selection selection{
      in<float>(bias),          in<bool>(mask), by_logit, static_cast<int>(num_groups), static_cast<int>(top_groups),
      static_cast<int>(group_k)};
  const Tensor experts = device.empty(ScalarType::Long, router.num_tokens, top_k);
  const Tensor weights = device.empty(ScalarType::Float, router.num_tokens, top_k);
  const int each = ceil_div(router.num_experts, kLanes);
  const auto kernel = each <= 1    ? route_kernel<1>
                      : each <= 2  ? route_kernel<2>
                      : each <= 4  ? route_kernel<4>
                      : each <= 8  ? route_kernel<8>
                      : each <= 16 ? route_kernel<16>
                                   : route_kernel<32>;
  const size_t bytes = top_groups < num_groups ? kWarps * (router.num_experts + num_groups) * sizeof(unsigned) : 0;
  if (bytes > 48 * 1024) {  // beyond what a kernel gets without asking
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               kWarps * 2 * kMaxExperts * sizeof(unsigned)));
  }
  device.launch(kernel, ceil_div(router.num_tokens, kWarps), bytes, in<float>(logits), router, selection,
                out<int64_t>(experts), out<float>(weights));
  return {experts, weights};
}

Tensor route_grad(Tensor d_weights, Tensor logits, Tensor experts, Tensor weights, std::string score, bool renormalize,
                  double scale) {
  const Device device(logits);
  d_weights = dense(d_weights), logits = dense(logits), experts = dense(experts), weights = dense(weights);
  const Router router = describe(logits, experts.size(1), score, renormalize, scale);
  const Tensor d_logits = device.empty(ScalarType::Float, router.num_tokens, router.num_experts);
  device.launch(route_grad_kernel, ceil_div(router.num_tokens, kWarps), 0, in<float>(d_weights), in<float>(logits),
                in<int64_t>(experts), in<float>(weights), router, out<float>(d_logits));
  return d_logits;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("route", TORCH_BOX(&route));
  m.impl("route_grad", TORCH_BOX(&route_grad));
}

}  // namespace moelab
