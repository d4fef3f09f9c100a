"""The block-sparse products, by persistent programs.

An expert's blocks form a rectangle. So a tile reads the topology once, to find the rectangle, and its main loop is a
dense product's: no index is loaded between one step and the next.

A tile that is two blocks tall has two bands, each with an accumulator of its own. Joining the blocks into one
factor would take it through registers, and Triton 3.6 gets that product wrong on Hopper.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.triton.operands import Operand, add_bias, grouped_order, row_operand, slices, store_rows
from moelab.kernels.triton.sparse import tiles
from moelab.kernels.triton.sparse.operands import (
    load_dense,
    load_sparse,
    sparse_operand,
    stack_operand,
    store_dense,
    store_sparse,
)
from moelab.kernels.triton.sparse.strips import clear_tail, first_row, list_strips
from moelab.kernels.triton.tiles import Tile
from moelab.routing import Topology


@triton.jit(do_not_specialize=["across"])
def _by_row_kernel(
    left: "Operand",
    right: "Operand",
    bias: tl.tensor,
    out: "Operand",
    strips: tl.tensor,
    num_strips: tl.tensor,
    across: int,
    width: int,
    depth: int,
    TILE: "Tile",
    BLOCK: tl.constexpr,
    SPARSE_OUT: tl.constexpr,
) -> None:
    """Rows times their expert's [depth, width] matrix. Either the result is sparse (sdd) or the rows are (dsd)."""
    HEIGHT: tl.constexpr = TILE.rows if SPARSE_OUT else min(TILE.rows, BLOCK)
    BANDS: tl.constexpr = TILE.rows // HEIGHT
    down = tl.load(num_strips)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=TILE.flatten):
        strip, column = grouped_order(index, down, across, TILE.group)
        column *= TILE.columns
        entry = strips + 3 * strip
        expert, row, stop = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
        top = tl.zeros((HEIGHT, TILE.columns), tl.float32)
        bottom = top
        for step in range(tl.cdiv(depth, TILE.depth)):
            inner = step * TILE.depth
            if SPARSE_OUT:
                upper = load_dense(left, 0, row, inner, HEIGHT, TILE.depth)
            else:
                upper = load_sparse(left, row, stop, inner, HEIGHT, TILE.depth, BLOCK)
            weight = load_dense(right, expert, inner, column, TILE.depth, TILE.columns)
            if BANDS == 2:
                lower = load_sparse(left, row + HEIGHT, stop, inner, HEIGHT, TILE.depth, BLOCK)
                bottom = tl.dot(lower, weight, bottom, input_precision=TILE.precision)
            top = tl.dot(upper, weight, top, input_precision=TILE.precision)
        for band in tl.static_range(BANDS):
            pieces = slices(bottom if band else top, TILE.slice)
            for i in tl.static_range(len(pieces)):
                at = column + i * TILE.slice
                piece = add_bias(pieces[i], bias, expert, at, width)
                if SPARSE_OUT:
                    store_sparse(out, row, stop, at, piece, BLOCK)
                else:
                    store_rows(out, row + band * HEIGHT, stop, at, piece)


@triton.jit(do_not_specialize=["num_experts", "span", "num_rows", "down", "across"])
def _by_column_kernel(
    data: "Operand",
    right: "Operand",
    out: "Operand",
    column_offsets: tl.tensor,
    num_experts: int,
    span: int,
    num_rows: int,
    down: int,
    across: int,
    TILE: "Tile",
    BLOCK: tl.constexpr,
) -> None:
    """Sᵀ times dense rows: each tile sums over its expert's rows."""
    HEIGHT: tl.constexpr = min(TILE.rows, BLOCK)
    BANDS: tl.constexpr = TILE.rows // HEIGHT
    for index in tl.range(tl.program_id(0), num_experts * down * across, tl.num_programs(0), flatten=TILE.flatten):
        expert = index // (down * across)
        row, column = grouped_order(index % (down * across), down, across, TILE.group)
        row, column = row * TILE.rows, column * TILE.columns
        start, stop = first_row(column_offsets, expert, span, BLOCK), first_row(column_offsets, expert + 1, span, BLOCK)
        # Triton flattens only a loop that surely runs, so an idle expert takes one step through the zeros outside.
        steps = tl.maximum((stop - start) // TILE.depth, 1)
        tl.assume(steps > 0)
        start = tl.multiple_of(tl.where(start < stop, start, num_rows), BLOCK)
        top = tl.zeros((HEIGHT, TILE.columns), tl.float32)
        bottom = top
        for step in range(steps):
            inner = start + step * TILE.depth
            upper = load_sparse(data, inner, stop, row, TILE.depth, HEIGHT, BLOCK)
            rows = load_dense(right, 0, inner, column, TILE.depth, TILE.columns)
            if BANDS == 2:
                lower = load_sparse(data, inner, stop, row + HEIGHT, TILE.depth, HEIGHT, BLOCK)
                bottom = tl.dot(lower.T, rows, bottom, input_precision=TILE.precision)
            top = tl.dot(upper.T, rows, top, input_precision=TILE.precision)
        for band in tl.static_range(BANDS):
            pieces = slices(bottom if band else top, TILE.slice)
            for i in tl.static_range(len(pieces)):
                store_dense(out, expert, row + band * HEIGHT, column + i * TILE.slice, pieces[i])


def _by_row(
    left: Operand, right: Tensor, bias: Tensor | None, out: Operand, topology: Topology, tile: Tile, **constants: Any
) -> None:
    _, depth, width = right.shape
    block = constants["BLOCK"]
    across = triton.cdiv(triton.cdiv(width, block) * block if constants["SPARSE_OUT"] else width, tile.columns)
    strips, num_strips = list_strips(topology, block, tile.rows)
    operands = left, stack_operand(right, tile, tile.depth, tile.columns), bias, out
    grid = tile.grid(len(strips) * across, right.device)
    _by_row_kernel[grid](*operands, strips, num_strips, across, width, depth, **constants, **tile.options)


def _by_column(product: str, data: Tensor, right: Tensor, out: Tensor, topology: Topology) -> None:
    (height, span, num_experts), block, width = topology.sizes(), data.shape[1], out.shape[1]
    tile = tiles.choose(product, block, width, data, right, out)
    band = min(tile.rows, block)
    down, across = triton.cdiv(width, tile.rows), triton.cdiv(right.shape[1], tile.columns)
    _by_column_kernel[tile.grid(num_experts * down * across, out.device)](
        sparse_operand(data.unflatten(0, (height, span)), width, tile, tile.depth, band),
        stack_operand(right[None], tile, tile.depth, tile.columns),
        stack_operand(out, tile, band, tile.slice),
        topology.column_offsets,
        num_experts,
        span,
        len(right),
        down,
        across,
        BLOCK=block,
        **tile.options,
    )


def sdd(left: Tensor, right: Tensor, bias: Tensor | None, topology: Topology, block: int) -> Tensor:
    height, span, _ = topology.sizes()
    out = left.new_empty(height * span, block, block)
    tile = tiles.choose("sdd", block, right.shape[2], left, right)
    rows = stack_operand(left[None], tile, tile.rows, tile.depth)
    blocks = sparse_operand(out.unflatten(0, (height, span)), span * block, tile, tile.rows, tile.slice, written=True)
    _by_row(rows, right, bias, blocks, topology, tile, BLOCK=block, SPARSE_OUT=True)
    clear_tail(out, topology)
    return out


def dsd(data: Tensor, right: Tensor, bias: Tensor | None, topology: Topology) -> Tensor:
    (height, span, _), block, width = topology.sizes(), data.shape[1], right.shape[1]
    out = data.new_empty(height * block, right.shape[2])
    tile = tiles.choose("dsd", block, width, data, right, out)
    band = min(tile.rows, block)
    blocks = sparse_operand(data.unflatten(0, (height, span)), width, tile, band, tile.depth)
    rows = row_operand(out, tile, band, tile.slice)
    _by_row(blocks, right, bias, rows, topology, tile, BLOCK=block, SPARSE_OUT=False)
    clear_tail(out, topology)
    return out


def dsd_transposed(data: Tensor, right: Tensor, topology: Topology, width: int) -> Tensor:
    out = data.new_empty(topology.sizes()[2], width, right.shape[1])
    _by_column("dsd_transposed", data, right, out, topology)
    return out


def dds(left: Tensor, data: Tensor, topology: Topology, width: int) -> Tensor:
    out = data.new_empty(topology.sizes()[2], len(left), width)
    _by_column("dds", data, left.T, out.mT, topology)
    return out
