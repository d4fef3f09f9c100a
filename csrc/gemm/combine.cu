// Each token sums its own rows, in slot order, so the result repeats bit for bit.
#include "gemm/eights.cuh"

namespace moelab {
namespace {

// A thread takes eight columns of a token, and loads `kBatch` of its rows at once.
template <typename T, int kBatch>
__global__ void combine_kernel(const T* source, const float* weights, const int* rows, T* sums, int64_t num_tokens,
                               int top_k, int width) {
  const int64_t token = grid_thread() / (width / 8);
  const int column = (grid_thread() - token * (width / 8)) * 8;
  prefetch(rows + token * top_k, token < num_tokens);
  prefetch(weights + token * top_k, weights && token < num_tokens);
  await_previous();
  if (token >= num_tokens) return;
  Eight total{};
  for (int base = 0; base < top_k; base += kBatch) {
    int row[kBatch];
    float weight[kBatch];
    uint4 terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      row[i] = base + i < top_k ? rows[token * top_k + base + i] : -1;
      weight[i] = weights && base + i < top_k ? weights[token * top_k + base + i] : 1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      terms[i] =
          row[i] < 0 ? uint4{} : __ldcs(reinterpret_cast<const uint4*>(source + int64_t{row[i]} * width + column));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float factor = row[i] < 0 ? 0 : weight[i];  // an empty slot's weight may be NaN
      total = each([&](int j) { return fmaf(unpack<T>(terms[i])[j], factor, total[j]); });
    }
  }
  bits_at(sums + token * width + column) = pack<T>(total);
}

Tensor combine(Tensor source, std::optional<Tensor> weights, Tensor rows) {
  const Device device(source);
  weights = dense(weights), rows = dense(rows);
  const int64_t num_tokens = rows.size(0), top_k = rows.size(1), width = source.size(1);
  const Tensor sums = device.empty(source.scalar_type(), num_tokens, width);
  with_half_type(source, [&]<typename T>(T) {
    device.chain(top_k <= 2 ? combine_kernel<T, 2> : combine_kernel<T, 8>, {ceil_div(num_tokens * width / 8, kThreads)},
                 aligned<T>(source), in<float>(weights), in<int>(rows), aligned<T>(sums), num_tokens, top_k, width);
  });
  return sums;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("combine", TORCH_BOX(&combine)); }

}  // namespace moelab
