"""What the products that walk S by row need around them: its rows cut into strips, and zeros past the last block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.triton.plan import list_blocks
from moelab.routing import Topology

_STRIPS = 16  # that one program lists
_ZEROS, _CLEARERS = 4096, 1024  # values that a program clears at a time, and programs


@triton.jit
def first_row(column_offsets: tl.tensor, expert: tl.tensor, span: int, BLOCK: tl.constexpr) -> tl.tensor:
    """Where an expert's rows start. All experts before it have `span` blocks in each block row."""
    return tl.load(column_offsets + expert * span) // span * BLOCK


@triton.jit(do_not_specialize=["num_experts", "span"])
def _list_strips_kernel(
    column_offsets: tl.tensor,
    strips: tl.tensor,
    num_strips: tl.tensor,
    num_experts: int,
    span: int,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    STRIPS: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    expert = tl.arange(0, BINS)
    start = first_row(column_offsets, tl.minimum(expert, num_experts), span, BLOCK)
    stop = first_row(column_offsets, tl.minimum(expert + 1, num_experts), span, BLOCK)
    list_blocks(start, stop, HEIGHT, strips, num_strips, STRIPS)


@triton.jit(do_not_specialize=["height", "span"])
def _clear_tail_kernel(
    out: tl.tensor, row_offsets: tl.tensor, height: int, span: int, block_row_size: int, ZEROS: tl.constexpr
) -> None:
    start = (tl.load(row_offsets + height) // span).to(tl.int64) * block_row_size
    size = tl.cast(height, tl.int64) * block_row_size - start
    for step in range(tl.program_id(0), tl.cdiv(size, ZEROS).to(tl.int32), tl.num_programs(0)):
        offsets = tl.cast(step, tl.int64) * ZEROS + tl.arange(0, ZEROS)
        tl.store(out + start + offsets, 0.0, offsets < size)


def list_strips(topology: Topology, block: int, rows: int) -> tuple[Tensor, Tensor]:
    """The experts cut into strips of `rows` rows: [bound, 3] expert, first row and its end row; and their number."""
    height, span, num_experts = topology.sizes()
    bound = height * triton.cdiv(block, rows)
    strips, num_strips = (topology.rows.new_empty(shape, dtype=torch.int32) for shape in ((bound, 3), (1,)))
    bins = max(32, triton.next_power_of_2(num_experts))
    _list_strips_kernel[(triton.cdiv(bound, _STRIPS),)](
        topology.column_offsets, strips, num_strips, num_experts, span, block, rows, _STRIPS, bins
    )
    return strips, num_strips


def clear_tail(out: Tensor, topology: Topology) -> None:
    """Zero the block rows of contiguous `out` that hold no blocks."""
    height, span, _ = topology.sizes()
    grid = min(_CLEARERS, triton.cdiv(out.numel(), 16 * _ZEROS))
    _clear_tail_kernel[(grid,)](out, topology.row_offsets, height, span, out.numel() // height, _ZEROS)
