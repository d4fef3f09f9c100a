"""The twin of `reference.relu2`: one product, with either function in its epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.interface import Product
from moelab.kernels.triton.operands import (
    Operand,
    load_rows,
    load_weight,
    row_operand,
    slices,
    store_rows,
    weight_operand,
)
from moelab.kernels.triton.tiles import Tile, choose_relu2
from moelab.kernels.weight import Weight


@triton.jit
def _relu2_kernel(
    rows: "Operand",
    weight: "Operand",
    hidden: "Operand",
    out: "Operand",
    stop: int,
    width: int,
    depth: int,
    TILE: "Tile",
) -> None:
    down, across = tl.cdiv(stop, TILE.rows), tl.cdiv(width, TILE.columns)
    expert = tl.full((), 0, tl.int32)
    for index in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=TILE.flatten):
        first, column = index // across * TILE.rows, index % across * TILE.columns
        total = tl.zeros((TILE.rows, TILE.columns), tl.float32)
        for step in range(tl.cdiv(depth, TILE.depth)):
            inner = step * TILE.depth
            left = load_rows(rows, first, stop, inner, TILE.rows, TILE.depth)
            right = load_weight(weight, expert, column, inner, TILE.depth, TILE.columns, 1)
            total = tl.dot(left, right, total, input_precision=TILE.precision)
        pieces = slices(total, TILE.slice)
        for i in tl.static_range(len(pieces)):
            at, sums = column + i * TILE.slice, pieces[i]
            if hidden is None:
                sums = tl.where(sums <= 0, 0.0, sums * sums)
            else:
                sums *= 2 * tl.sqrt(load_rows(hidden, first, stop, at, TILE.rows, TILE.slice).to(tl.float32))
            store_rows(out, first, stop, at, sums)


def product(rows: Tensor, weight: Tensor, hidden: Tensor | None) -> Tensor:
    """`rows`, `hidden`, and `weight` or its transpose are contiguous, and the first two are aligned."""
    tile = choose_relu2(Product.of(Weight(weight[None]), rows.dtype, len(rows)), hidden is not None)
    out = rows.new_empty(len(rows), len(weight))
    factors = row_operand(rows, tile, tile.rows, tile.depth), weight_operand(weight[None], tile)
    sliced = (row_operand(each, tile, tile.rows, tile.slice) for each in (hidden, out))
    grid = tile.grid(triton.cdiv(len(rows), tile.rows) * triton.cdiv(len(weight), tile.columns), rows.device)
    _relu2_kernel[grid](*factors, *sliced, len(rows), *weight.shape, **tile.options)
    return out
