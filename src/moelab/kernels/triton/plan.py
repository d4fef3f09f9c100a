"""A counting sort of the routes, and the list of row blocks that the matrix kernels walk."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.interface import BlockedPlan, block_height
from moelab.kernels.reference.indices import assert_within

_CHUNK = 128  # routes that one program sorts
_BLOCKS = 16  # row blocks that one program lists


@triton.jit
def _load_keys(experts: tl.tensor, route: tl.tensor, num_routes: int, num_experts: int) -> tl.tensor:
    """Sort keys: the expert, or E for an empty slot and beyond the last route."""
    ids = tl.load(experts + route, route < num_routes, other=-1)
    return tl.where((ids >= 0) & (ids < num_experts), ids, num_experts).to(tl.int32)


@triton.jit(do_not_specialize=["num_routes", "num_experts"], debug=True)  # which keeps the assertion
def _count_kernel(
    experts: tl.tensor,
    counts: tl.tensor,
    num_routes: int,
    num_experts: int,
    CHUNK: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    route = chunk * CHUNK + tl.arange(0, CHUNK)
    ids = tl.load(experts + route, route < num_routes, other=-1)
    tl.device_assert((ids >= -1) & (ids < num_experts), "expert ids must be from 0 to E - 1, or -1 for an empty slot")
    keys = _load_keys(experts, route, num_routes, num_experts)
    bins = tl.arange(0, BINS)
    tl.store(counts + bins.to(tl.int64) * tl.num_programs(0) + chunk, tl.histogram(keys, BINS), bins <= num_experts)


@triton.jit(do_not_specialize=["num_routes", "num_rows", "num_experts", "top_k"])
def _place_kernel(
    experts: tl.tensor,
    ends: tl.tensor,
    routes: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    num_routes: int,
    num_rows: int,
    num_experts: int,
    top_k: int,
    CHUNK: tl.constexpr,
) -> None:
    chunk = tl.program_id(0)
    lane = tl.arange(0, CHUNK)
    route = chunk * CHUNK + lane
    keys = _load_keys(experts, route, num_routes, num_experts)
    # Count back from where this chunk's share of the expert ends.
    remaining = tl.sum(((keys[:, None] == keys[None, :]) & (lane[:, None] <= lane[None, :])).to(tl.int32), 1)
    row = tl.load(ends + keys.to(tl.int64) * tl.num_programs(0) + chunk) - remaining
    real = route < num_routes
    placed = real & (row < num_rows)
    tl.store(routes + row, route, placed)
    tl.store(tokens + row, route // top_k, placed)
    tl.store(rows + route, tl.where(placed & (keys < num_experts), row, -1), real)


@triton.jit
def list_blocks(
    start: tl.tensor, stop: tl.tensor, height: int, blocks: tl.tensor, num_blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    """Write this program's entries of a `BlockedPlan`'s list, for experts whose rows run from `start` to `stop`."""
    expert, owned = tl.arange(0, start.shape[0]), tl.cdiv(stop - start, height)
    total = tl.sum(owned)
    if tl.program_id(0) == 0:
        tl.store(num_blocks, total)

    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    nth = block[:, None] - (tl.cumsum(owned, 0) - owned)[None, :]
    mine = (nth >= 0) & (nth < owned[None, :])
    entry, exists = blocks + 3 * block, block < total
    tl.store(entry, tl.sum(tl.where(mine, expert[None, :], 0), 1), exists)
    tl.store(entry + 1, tl.sum(tl.where(mine, start[None, :] + nth * height, 0), 1), exists)
    tl.store(entry + 2, tl.sum(tl.where(mine, stop[None, :], 0), 1), exists)


@triton.jit(do_not_specialize=["num_chunks", "num_rows", "num_experts", "height"])
def _schedule_kernel(
    ends: tl.tensor,
    offsets: tl.tensor,
    blocks: tl.tensor,
    counters: tl.tensor,
    num_chunks: int,
    num_rows: int,
    num_experts: int,
    height: int,
    BLOCKS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BINS)
    last = ends + expert.to(tl.int64) * num_chunks - 1
    start = tl.minimum(tl.load(last, (expert > 0) & (expert <= num_experts), other=0), num_rows)
    stop = tl.minimum(tl.load(last + num_chunks, expert < num_experts, other=0), num_rows)
    if tl.program_id(0) == 0:
        tl.store(offsets + expert, start, expert <= num_experts)
        tl.store(counters + 1 + tl.arange(0, 2), 0)
    list_blocks(start, tl.where(expert < num_experts, stop, start), height, blocks, counters, BLOCKS)


def make_plan(experts: Tensor, num_experts: int, num_rows: int) -> BlockedPlan:
    def empty(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=experts.device)

    if not experts.is_cuda:  # the interpreter's assertion would not name the id
        assert_within("expert ids", experts, num_experts)
    num_routes, top_k = experts.numel(), experts.shape[1]
    chunks, bins = triton.cdiv(num_routes, _CHUNK), max(32, triton.next_power_of_2(num_experts + 1))
    height = block_height(num_rows, num_experts)
    bound = min(num_rows, num_rows // height + num_experts)
    plan = BlockedPlan(
        routes=empty(num_rows),
        tokens=empty(num_rows),
        rows=empty(*experts.shape),
        offsets=empty(num_experts + 1),
        blocks=empty(bound, 3),
        counters=empty(3),
    )
    counts = empty((num_experts + 1) * chunks)
    _count_kernel[(chunks,)](experts, counts, num_routes, num_experts, _CHUNK, bins)
    ends = counts.cumsum(0, dtype=torch.int32)
    _place_kernel[(chunks,)](
        experts, ends, plan.routes, plan.tokens, plan.rows, num_routes, num_rows, num_experts, top_k, _CHUNK
    )
    _schedule_kernel[(triton.cdiv(bound, _BLOCKS),)](
        ends, plan.offsets, plan.blocks, plan.counters, chunks, num_rows, num_experts, height, _BLOCKS, bins
    )
    return plan
