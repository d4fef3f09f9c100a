"""The twins of `reference.muon`. An MoE has many weights for each FLOP, so its optimiser is bound by memory traffic.

Each elementwise step is one pass. Two of a round's three products are symmetric, so only the tiles from the diagonal
up are computed, and their epilogues do the scaling and the sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.reference.muon import LEAST_NORM, QUINTIC, ROUNDS

_BLOCK = 2048  # values of an elementwise program
_ENOUGH_TILES = 256  # of 128 × 128, to fill a card


@triton.jit
def _look_ahead_kernel(
    grad: tl.tensor, velocity: tl.tensor, look: tl.tensor, momentum: float, count: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    new = tl.load(grad + at, at < count).to(tl.float32)
    moved = new + momentum * tl.load(velocity + at, at < count).to(tl.float32)
    tl.store(velocity + at, moved, at < count)
    tl.store(look + at, new + momentum * moved, at < count)


def look_ahead(grad: Tensor, velocity: Tensor, momentum: float, look: Tensor) -> None:
    count = look.numel()
    _look_ahead_kernel[(triton.cdiv(count, _BLOCK),)](grad.contiguous(), velocity, look, momentum, count, _BLOCK)


@triton.jit
def _symmetric_kernel(
    x: tl.tensor,
    out: tl.tensor,
    norms: tl.tensor,
    side: int,
    depth: int,
    TRANSPOSED: tl.constexpr,
    TERMS: tl.constexpr,
    LEAST: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    across = tl.cdiv(side, TILE)
    tiles = across * (across + 1) // 2
    matrix, place = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    # Row r of the triangle and row `across - 1 - r` make one line of `across + 1` tiles.
    line, place = place // (across + 1), place % (across + 1)
    first = place < across - line
    down, right = tl.where(first, line, across - 1 - line), tl.where(first, line + place, place - 1)
    rows, columns = down * TILE + tl.arange(0, TILE)[:, None], right * TILE + tl.arange(0, TILE)[None, :]
    x, out = x + matrix * side * depth, out + matrix * side * side
    sums = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, STEP):
        inner = start + tl.arange(0, STEP)
        left = x + (inner[None, :] * side + rows if TRANSPOSED else rows * depth + inner[None, :])
        other = x + (inner[:, None] * side + columns if TRANSPOSED else columns * depth + inner[:, None])
        left = tl.load(left, (rows < side) & (inner[None, :] < depth), other=0.0)
        other = tl.load(other, (columns < side) & (inner[:, None] < depth), other=0.0)
        sums = tl.dot(left, other, sums, input_precision="ieee")
    inside = (rows < side) & (columns < side)
    if TERMS is not None:
        sums = TERMS[2] * sums + TERMS[1] * tl.load(x + rows * side + columns, inside).to(tl.float32)
        sums += tl.where(rows == columns, TERMS[0], 0.0)
    if norms is not None:
        scale = 1 / tl.maximum(tl.load(norms + matrix), LEAST, tl.PropagateNan.ALL)
        sums *= scale * scale if TERMS is None else scale
    sums = sums.to(out.dtype.element_ty)
    tl.store(out + rows * side + columns, sums, inside)
    if down != right:
        tl.store(out + columns * side + rows, sums, inside)


def _count_tiles(side: int, tile: int) -> int:
    """Those of one matrix, from the diagonal up."""
    across = triton.cdiv(side, tile)
    return across * (across + 1) // 2


def _symmetric(x: Tensor, norms: Tensor | None, terms: tuple[float, ...] | None = None) -> Tensor:
    """The smaller Gram matrix of each x / norm. Or, for symmetric ones and `terms`, (a + b·x + c·x²) / norm."""
    count, (side, depth) = len(x), sorted(x.shape[1:])
    out, tile = x.new_empty(count, side, side), 128 if count * _count_tiles(side, 128) >= _ENOUGH_TILES else 64
    sizes = {"TILE": tile, "STEP": 128 // x.itemsize, "num_warps": tile // 16, "num_stages": 3}
    grid = count * _count_tiles(side, tile)
    _symmetric_kernel[(grid,)](x, out, norms, side, depth, x.shape[1] > side, terms, LEAST_NORM, **sizes)
    return out


def orthogonalize(matrices: Tensor) -> Tensor:
    x, wide = matrices, matrices.shape[1] <= matrices.shape[2]
    norms = torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32)
    for _ in range(ROUNDS):
        factor = _symmetric(_symmetric(x, norms), norms, QUINTIC)
        x, norms = factor @ x if wide else x @ factor, None
    return x


@triton.jit
def _descend_kernel(
    weight: tl.tensor,
    remainder: tl.tensor,
    update: tl.tensor,
    rate: tl.tensor,
    size: float,
    decay: float,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exact = tl.load(weight + at, at < count).to(tl.float32)
    if remainder is not None:
        exact += tl.load(remainder + at, at < count).to(tl.float32)
    exact -= tl.load(rate) * (decay * exact + size * tl.load(update + at, at < count).to(tl.float32))
    rounded = exact.to(weight.dtype.element_ty)
    tl.store(weight + at, rounded, at < count)
    if remainder is not None:
        tl.store(remainder + at, exact - rounded.to(tl.float32), at < count)


def descend(weight: Tensor, remainder: Tensor | None, update: Tensor, rate: Tensor, size: float, decay: float) -> None:
    count = weight.numel()
    grid = triton.cdiv(count, _BLOCK)
    _descend_kernel[(grid,)](weight, remainder, update.contiguous(), rate, size, float(decay), count, _BLOCK)
