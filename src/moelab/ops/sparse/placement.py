"""`place`, `gather` and `scatter`: from tokens to rows grouped by expert, and back."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moelab.checks import check_ids
from moelab.ops.backends import check_backend
from moelab.ops.operands import MAX_ROWS, count_rows
from moelab.ops.plain import refuse_transforms
from moelab.ops.sparse import row_passes
from moelab.ops.sparse.arguments import check_block_size, check_floats, check_size


@dataclass(frozen=True)
class Placement:
    """Where `place` has put the routes. All tensors are int32.

    Attributes:
        routes: [R] the route in each row; -1 in padding.
        rows: [T, K] the row of each route; -1 for an empty slot or a dropped route.
        ends: [E] where each expert's rows end, with their padding.
        block_size: a divisor of every end, or None.
        backend: the back end of everything that is done with these rows.
    """

    routes: Tensor
    rows: Tensor
    ends: Tensor
    block_size: int | None
    backend: str


def place(
    experts: Tensor,
    num_experts: int,
    *,
    block_size: int | None = None,
    capacity: int | None = None,
    max_routes: int | None = None,
    backend: str = "auto",
) -> Placement:
    """Give each route a row, in order of expert and then token. R follows from the sizes alone, so it is a bound.

    Args:
        experts: int32 or int64 [T, K]. Ids may repeat. -1 is an empty slot, and any other outside [0, E) an error.
        num_experts: E.
        block_size: 64 or 128 pads each expert's rows to a multiple of it.
        capacity: gives each expert exactly this many rows, and drops the routes that do not fit.
        max_routes: a bound on the filled slots, as in `fused_moe`.
        backend: as in `fused_moe`.
    """
    check_ids("experts", experts)
    if experts.dim() != 2:
        raise ValueError(f"experts must be [T, K], got {list(experts.shape)}")
    check_block_size(block_size)
    check_backend(backend)
    check_size("num_experts", num_experts)
    num_routes, block = count_rows(experts, max_routes), block_size or 1
    if capacity is not None:
        check_size("capacity", capacity)
        if capacity % block:
            raise ValueError(f"capacity must be a multiple of block_size {block}, got {capacity}")
        num_rows = num_experts * capacity
    elif block_size is not None:  # never none, so that no product is empty
        num_rows = max(1, (num_routes + min(num_routes, num_experts) * (block - 1)) // block) * block
    else:
        num_rows = num_routes
    if not torch.compiler.is_exporting() and (num_rows > MAX_ROWS or experts.numel() > MAX_ROWS):
        raise ValueError(f"one call takes at most {MAX_ROWS} routes and rows, got {experts.numel()} and {num_rows}")

    order, ends = row_passes.sort_routes(experts, num_experts, num_routes, backend)
    counts = ends.diff(prepend=ends.new_zeros(1))
    rooms = (counts + (block - 1)) // block * block if capacity is None else torch.full_like(counts, capacity)
    room_ends = rooms.cumsum(0, dtype=torch.int32)
    routes, rows = row_passes.place(order, ends, room_ends, num_rows, experts.numel(), backend)
    return Placement(routes, rows.view(experts.shape), room_ends, block_size, backend)


def gather(x: Tensor, placement: Placement, weights: Tensor | None = None) -> Tensor:
    """Copy tokens `x` [T, N] to their routes' rows, times `weights` [T, K]: [R, N], zero in padding."""
    check_placement(placement)
    check_floats("x", x, placement.rows.device, ("T", placement.rows.shape[0]), ("N", None))
    refuse_transforms("gather", x, weights)
    return row_passes.gather(x, _widened(weights, x, placement), placement.routes, placement.rows, placement.backend)


def scatter(rows: Tensor, placement: Placement, weights: Tensor | None = None) -> Tensor:
    """Sum each token's `rows` [R, N], times `weights` [T, K]: [T, N]. Padding is not read."""
    check_placement(placement)
    check_floats("rows", rows, placement.rows.device, ("R", placement.routes.shape[0]), ("N", None))
    refuse_transforms("scatter", rows, weights)
    weights = _widened(weights, rows, placement)
    return row_passes.scatter(rows, weights, placement.routes, placement.rows, placement.backend)


def check_placement(placement: Placement) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"placement must be a result of place(), got {type(placement).__name__}")


def _widened(weights: Tensor | None, moved: Tensor, placement: Placement) -> Tensor | None:
    if weights is None:
        return None
    check_floats("weights", weights, moved.device, ("T", placement.rows.shape[0]), ("K", placement.rows.shape[1]))
    return weights.to(torch.promote_types(moved.dtype, torch.float32))
