// The blocks of a dropless layer's sparse matrix (Gale et al. 2023, MegaBlocks), by row and by column.
// An expert's blocks form a full rectangle, so both orders have a closed form and nothing is sorted.
#include "common.cuh"

namespace moelab {
namespace {

struct Lists {
  int *rows, *columns, *row_offsets, *by_column, *rows_by_column, *column_offsets;
};

__global__ void topology_kernel(const int* ends, Lists lists, int num_experts, int block, int height, int width) {
  const auto first_row = [&](int expert) { return expert ? min(ends[expert - 1] / block, height) : 0; };
  const int used = first_row(num_experts);
  const int64_t i = grid_thread();
  if (i <= height) lists.row_offsets[i] = min(static_cast<int>(i), used) * width;
  if (i < num_experts * width) {
    const int expert = i / width, first = first_row(expert);
    lists.column_offsets[i] = first * width + (first_row(expert + 1) - first) * (i % width);
  }
  if (i == 0) lists.column_offsets[num_experts * width] = used * width;
  if (i >= height * width) return;

  const int row = i / width, expert = bin_of(ends, num_experts, int64_t{row} * block + block - 1);
  const int first = first_row(expert), count = expert < num_experts ? first_row(expert + 1) - first : 0;
  if (row >= used || count <= 0) {
    lists.rows[i] = lists.columns[i] = lists.by_column[i] = lists.rows_by_column[i] = -1;
    return;
  }
  const int within = i - first * width, row_by_column = first + within % count;
  lists.rows[i] = row;
  lists.columns[i] = expert * width + i % width;
  lists.rows_by_column[i] = row_by_column;
  lists.by_column[i] = row_by_column * width + within / count;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> topology(Tensor ends, int64_t block, int64_t height,
                                                                    int64_t width) {
  const int64_t bound = height * width, block_columns = ends.numel() * width;
  const int64_t threads = std::max({bound, block_columns, height + 1});
  STD_TORCH_CHECK(threads < INT32_MAX, "int32 cannot number ", threads, " blocks");
  const Device device(ends);
  ends = dense(ends);
  const auto list = [&](int64_t length) { return device.empty(ScalarType::Int, length); };
  const std::tuple result{list(bound), list(bound), list(height + 1),
                          list(bound), list(bound), list(block_columns + 1)};
  const auto lists = std::apply([](const auto&... each) { return Lists{out<int>(each)...}; }, result);
  device.launch(topology_kernel, ceil_div(threads, kThreads), 0, in<int>(ends), lists, ends.numel(), block, height,
                width);
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(moelab, CUDA, m) { m.impl("topology", TORCH_BOX(&topology)); }

}  // namespace moelab
