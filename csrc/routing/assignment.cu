// BASE's balanced assignment (Lewis et al. 2021): prices that nearly even the load, and an auction that finishes.
//
// Every round needs all tokens' results of the one before, so each is a launch, chained to its predecessor.
#include <cmath>
#include <cub/block/block_scan.cuh>

#include "common.cuh"

namespace moelab {
namespace {

using Fixed = unsigned long long;  // blocks add their loads as integers, so their order does not matter
constexpr float kFixedOne = 1ull << 40;

struct Pricing {
  const float *gains, *shares;  // [E, N] and [N]
  Fixed* loads;                 // [rounds, E]
  float2* states;               // [2, E] prices and velocities, of the even rounds and of the odd
  float* prices;
  int num_rows, num_experts;
};

// Moves the prices by the last round's loads, and adds up this round's. A thread has a row.
__global__ void price_kernel(Pricing p, int round, float last_temperature, float temperature) {
  extern __shared__ float memory[];
  const int num_experts = p.num_experts;
  float *prices = memory, *loads = memory + num_experts;  // [E], and [E] for each warp
  await_previous();
  for (int expert = threadIdx.x; expert < num_experts; expert += kThreads) {
    float2 state{0, 0};
    if (round > 0) {
      const float load = p.loads[int64_t{round - 1} * num_experts + expert] / kFixedOne;
      state = p.states[(round - 1) % 2 * num_experts + expert];
      state.y = 0.8f * state.y + 2 * last_temperature * logf(max(load, 0.01f));
      state.x += state.y;
    }
    prices[expert] = state.x;
    if (blockIdx.x == 0) p.states[round % 2 * num_experts + expert] = state, p.prices[expert] = state.x;
  }
  if (temperature == 0) return;  // the launch after the last round
  __syncthreads();

  const int64_t row = min(grid_thread(), int64_t{p.num_rows - 1});
  const auto offer = [&](int expert) { return __ldg(p.gains + int64_t{expert} * p.num_rows + row) - prices[expert]; };
  float top = -INFINITY, sum = 0;
#pragma unroll 16
  for (int expert = 0; expert < num_experts; ++expert) top = max(top, offer(expert));
  const float sharpness = 1 / temperature;
  const auto liking = [&](int expert) { return __expf((offer(expert) - top) * sharpness); };
#pragma unroll 16
  for (int expert = 0; expert < num_experts; ++expert) sum += liking(expert);
  const float scale = grid_thread() == row ? p.shares[row] / sum : 0;
#pragma unroll 8
  for (int expert = 0; expert < num_experts; ++expert) {
    const float load = warp_sum(liking(expert) * scale);
    if (lane() == 0) loads[warp() * num_experts + expert] = load;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < num_experts; expert += kThreads) {
    float load = 0;
    for (int other = 0; other < kWarps; ++other) load += loads[other * num_experts + expert];
    atomicAdd(&p.loads[int64_t{round} * num_experts + expert], __float2ull_rn(load * kFixedOne));
  }
}

void check_sizes(int64_t num_rows, int64_t num_experts) {
  STD_TORCH_CHECK(num_rows >= 1 && num_rows <= 1 << 30, "expected 1 to 2^30 tokens, got ", num_rows);
  STD_TORCH_CHECK(num_experts >= 1 && num_experts <= kMaxExperts, "expected 1 to ", kMaxExperts, " experts, got ",
                  num_experts);
}

Tensor prices(Tensor gains, Tensor shares, int64_t rounds) {
  const Device device(gains);
  gains = dense(gains), shares = dense(shares);
  check_sizes(gains.size(1), gains.size(0));
  const int num_experts = gains.size(0), num_rows = gains.size(1);
  STD_TORCH_CHECK(shares.numel() == num_rows, "expected ", num_rows, " shares, got ", shares.numel());
  STD_TORCH_CHECK(rounds >= 1, "expected a round or more, got ", rounds);
  const Tensor loads = device.empty(ScalarType::Long, rounds, num_experts);
  const Tensor states = device.empty(ScalarType::Float, 4, num_experts);
  const Tensor found = device.empty(ScalarType::Float, num_experts);
  const Pricing pricing{in<float>(gains),
                        in<float>(shares),
                        reinterpret_cast<Fixed*>(device.filled<int64_t>(loads, 0)),
                        reinterpret_cast<float2*>(out<float>(states)),
                        out<float>(found),
                        num_rows,
                        num_experts};
  const auto temperature = [&](int round) -> float { return 2 * std::pow(0.001, static_cast<double>(round) / rounds); };
  const Grid grid{ceil_div(num_rows, kThreads), (1 + kWarps) * num_experts * sizeof(float)};
  device.launch(price_kernel, grid.blocks, grid.shared_bytes, pricing, 0, 0.f, temperature(0));
  for (int round = 1; round < rounds; ++round) {
    device.chain(price_kernel, grid, pricing, round, temperature(round - 1), temperature(round));
  }
  device.chain(price_kernel, Grid{1, grid.shared_bytes}, pricing, static_cast<int>(rounds), temperature(rounds - 1),
               0.f);
  return found;
}

struct Auction {
  const float* gains;  // [T, E]
  const bool* real;
  const int64_t* limit;
  int* ids;  // -1 while a token waits
  float *bids, *prices;
  int num_tokens, num_experts;
};

// A waiting token bids for its favourite what it would lose by taking its second choice.
__global__ void bid_kernel(Auction a) {
  await_previous();
  const int64_t token = grid_thread();
  if (token >= a.num_tokens || !a.real[token] || a.ids[token] >= 0) return;
  float first = -INFINITY, second = -INFINITY;
  int favourite = 0;
#pragma unroll 8
  for (int expert = 0; expert < a.num_experts; ++expert) {
    const float offer = a.gains[token * a.num_experts + expert] - a.prices[expert];
    second = max(second, min(first, offer));
    if (offer > first) first = offer, favourite = expert;
  }
  a.ids[token] = favourite;
  a.bids[token] = a.prices[favourite] + first - second + 0.01f;
}

constexpr int kDigitBits = 10, kBins = 1 << kDigitBits;  // a block has a thread for each bin

// Calls `body(token, key)` on the tokens of this block's expert. Their keys differ, and the best bid has the lowest.
template <typename Body>
__device__ void for_each_bidder(Auction a, Body body) {
  constexpr int kAhead = 8;
  for (int first = threadIdx.x; first < a.num_tokens; first += kAhead * kBins) {
    bool own[kAhead];
    unsigned bits[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      own[i] = first + i * kBins < a.num_tokens && a.ids[first + i * kBins] == blockIdx.x;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) bits[i] = own[i] ? __float_as_uint(a.bids[first + i * kBins]) : 0;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const unsigned falling = bits[i] >> 31 ? bits[i] : bits[i] ^ 0x7fffffffu;
      if (own[i]) body(first + i * kBins, uint64_t{falling} << 32 | (first + i * kBins));
    }
  }
}

// A block is an expert. It finds the last key that it can keep digit by digit, and sends away those behind it.
__global__ __launch_bounds__(kBins) void keep_kernel(Auction a) {
  using Scan = cub::BlockScan<int, kBins, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ int bins[kBins];
  __shared__ int3 chosen;  // a digit, how many keys come before it, and how many have it
  await_previous();
  int64_t wanted = max(*a.limit, int64_t{1});
  uint64_t known = 0, prefix = 0;
  for (int shift = 64 - kDigitBits, left = 2; left > 1; shift = max(shift - kDigitBits, 0)) {
    bins[threadIdx.x] = 0;
    __syncthreads();
    for_each_bidder(a, [&](int, uint64_t key) {
      if ((key & known) == prefix) atomicAdd(&bins[key >> shift & (kBins - 1)], 1);
    });
    __syncthreads();
    int own = bins[threadIdx.x], before, total;
    Scan(storage).ExclusiveSum(own, before, total);
    if (total < wanted) return;  // there is room for all
    if (before < wanted && wanted <= before + own) chosen = {static_cast<int>(threadIdx.x), before, own};
    __syncthreads();
    known |= uint64_t{kBins - 1} << shift, prefix |= static_cast<uint64_t>(chosen.x) << shift;
    wanted -= chosen.y, left = chosen.z;
  }
  for_each_bidder(a, [&](int token, uint64_t key) {
    if ((key & known) > prefix) a.ids[token] = -1;
    if ((key & known) == prefix) a.prices[blockIdx.x] = max(a.prices[blockIdx.x], a.bids[token]);
  });
}

Tensor auction(Tensor gains, Tensor real, Tensor limit, int64_t rounds) {
  const Device device(gains);
  gains = dense(gains), real = dense(real);
  check_sizes(gains.size(0), gains.size(1));
  const int num_tokens = gains.size(0), num_experts = gains.size(1);
  STD_TORCH_CHECK(real.numel() == num_tokens && limit.numel() == 1, "expected a flag for each token, and one limit");
  const Tensor ids = device.empty(ScalarType::Int, num_tokens), bids = device.empty(ScalarType::Float, num_tokens);
  const Tensor prices = device.empty(ScalarType::Float, num_experts);
  const Auction state{in<float>(gains),   in<bool>(real),
                      in<int64_t>(limit), device.filled<int>(ids, -1),
                      out<float>(bids),   device.filled<float>(prices, 0),
                      num_tokens,         num_experts};
  const Grid tokens{ceil_div(num_tokens, kThreads)}, experts{num_experts, 0, kBins};
  for (int round = 0; round < rounds; ++round) {
    round == 0 ? device.launch(bid_kernel, tokens.blocks, 0, state) : device.chain(bid_kernel, tokens, state);
    device.chain(keep_kernel, experts, state);
  }
  return ids;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) {
  m.impl("prices", TORCH_BOX(&prices));
  m.impl("auction", TORCH_BOX(&auction));
}

}  // namespace moelab
