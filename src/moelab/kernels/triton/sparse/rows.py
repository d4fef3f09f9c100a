"""Gathers and scatters. Each program writes values of its own, so a scatter too is a gather and repeats bit for bit."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moelab.kernels.triton.combine import sum_rows

_VALUES = 2048  # that one program writes, or reads at a time
_ROWS = 256  # that one program places


@triton.jit(do_not_specialize=["num_listed", "num_experts", "halvings", "num_rows", "num_routes"])
def _place_rows_kernel(
    order: tl.tensor,
    ends: tl.tensor,
    room_ends: tl.tensor,
    routes: tl.tensor,
    rows: tl.tensor,
    num_listed: int,
    num_experts: int,
    halvings: int,
    num_rows: int,
    num_routes: int,
    ROWS: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = tl.zeros((ROWS,), tl.int32)
    for halving in range(halvings):  # a binary search for the number of rooms that end before the row
        guess = expert + (1 << (halvings - 1 - halving))
        end = tl.load(room_ends + guess - 1, guess <= num_experts, other=2**31 - 1)
        expert = tl.where(end <= row, guess, expert)
    start = tl.load(ends + expert - 1, expert > 0, other=0)
    stop = tl.minimum(tl.load(ends + expert, expert < num_experts, other=0), num_listed)
    position = start + row - tl.load(room_ends + expert - 1, expert > 0, other=0)
    route = tl.load(order + position, (row < num_rows) & (position >= 0) & (position < stop), other=-1)
    placed = (route >= 0) & (route < num_routes)
    tl.store(routes + row, tl.where(placed, route, -1), row < num_rows)
    tl.store(rows + route, row, placed)


@triton.jit
def _pick(
    source: tl.tensor, index: tl.tensor, column: tl.tensor, width: int, weights: tl.tensor, route: tl.tensor
) -> tl.tensor:
    """`source[index, column]` times `weights[route]`, in the dtype of `source`; zero where `index` is -1."""
    picked = tl.load(source + index.to(tl.int64) * width + column, (index >= 0) & (column < width), other=0.0)
    if weights is not None:
        picked = (picked.to(tl.float32) * tl.load(weights + route, index >= 0, other=0.0)).to(picked.dtype)
    return picked


@triton.jit(do_not_specialize=["num_rows", "top_k"])
def _gather_kernel(
    x: tl.tensor,
    weights: tl.tensor,
    routes: tl.tensor,
    out: tl.tensor,
    num_rows: int,
    width: int,
    top_k: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    across = tl.cdiv(width, WIDTH)
    row = tl.program_id(0) // across * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % across * WIDTH + tl.arange(0, WIDTH)[None, :]
    route = tl.load(routes + row, row < num_rows, other=-1)
    picked = _pick(x, tl.where(route < 0, -1, route // top_k), column, width, weights, route)
    tl.store(out + row.to(tl.int64) * width + column, picked, (row < num_rows) & (column < width))


@triton.jit(do_not_specialize=["num_routes", "top_k"])
def _route_dots_kernel(
    x: tl.tensor,
    source: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    num_routes: int,
    width: int,
    top_k: int,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    route = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    row = tl.load(rows + route, route < num_routes, other=-1)
    token = tl.where(row < 0, -1, route // top_k)
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for step in range(tl.cdiv(width, WIDTH)):
        column = step * WIDTH + tl.arange(0, WIDTH)[None, :]
        left, right = _pick(x, token, column, width, None, route), _pick(source, row, column, width, None, route)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(out + route, tl.sum(total, 1)[:, None], route < num_routes)


def _piece(width: int) -> tuple[int, int]:
    columns = min(_VALUES // 2, max(64, triton.next_power_of_2(width)))
    return _VALUES // columns, columns


def place(order: Tensor, ends: Tensor, room_ends: Tensor, num_rows: int, num_routes: int) -> tuple[Tensor, Tensor]:
    routes, rows = order.new_empty(num_rows), order.new_full((num_routes,), -1)
    sizes = len(order), len(ends), len(ends).bit_length(), num_rows, num_routes
    _place_rows_kernel[(triton.cdiv(num_rows, _ROWS),)](order, ends, room_ends, routes, rows, *sizes, _ROWS)
    return routes, rows


def gather(x: Tensor, weights: Tensor | None, routes: Tensor, top_k: int) -> Tensor:
    out, (height, width) = x.new_empty(len(routes), x.shape[1]), _piece(x.shape[1])
    grid = triton.cdiv(len(out), height) * triton.cdiv(x.shape[1], width)
    _gather_kernel[(grid,)](x, weights, routes, out, *out.shape, top_k, height, width)
    return out


def scatter(source: Tensor, weights: Tensor | None, rows: Tensor) -> Tensor:
    return sum_rows(source, weights, rows, rounded=True)


def route_dots(x: Tensor, source: Tensor, rows: Tensor) -> Tensor:
    out, piece = x.new_empty(rows.shape, dtype=torch.float32), _piece(x.shape[1])
    sizes = rows.numel(), x.shape[1], rows.shape[1]
    _route_dots_kernel[(triton.cdiv(rows.numel(), piece[0]),)](x, source, rows, out, *sizes, *piece)
    return out
