"""MegaBlocks' gathers and scatters. Each names a placement, and `moelab.ops.sparse` moves the rows."""

import torch
from torch import Tensor

from moelab.checks import check_count, check_tensor
from moelab.compat.megablocks._arguments import as_ends, as_int32, check_kind
from moelab.ops import sparse
from moelab.ops.ids import checked_ids
from moelab.ops.operands import FLOATS, MAX_ROWS
from moelab.ops.sparse import row_passes
from moelab.ops.sparse.placement import Placement


def _placement(order: Tensor, ends: Tensor, room_ends: Tensor, num_rows: int, top_k: int) -> Placement:
    check_count("top_k", top_k)
    check_count("the number of rows", num_rows, 0, MAX_ROWS)
    check_count("the length of indices", len(order), 0, MAX_ROWS)
    if len(order) % top_k:
        raise ValueError(f"indices must hold top_k = {top_k} routes for each token, got {len(order)}")
    if len(room_ends) != len(ends):
        raise ValueError(f"bins has {len(ends)} experts but the padded layout has {len(room_ends)}")
    order = checked_ids("indices", order, len(order), lowest=0)
    room_ends = checked_ids("the padded bins", room_ends, num_rows + 1, lowest=0)
    routes, rows = row_passes.place(order, ends, room_ends, num_rows, len(order), "auto")
    return Placement(routes, rows.view(len(order) // top_k, top_k), room_ends, None, "auto")


def _sorted(x: Tensor, indices: Tensor, bin_ids: Tensor | None, bins: Tensor, rank: int = 2) -> tuple[Tensor, Tensor]:
    """The checked `indices` and `bins`."""
    check_kind("x", x, FLOATS, (rank,))
    order = as_int32("indices", indices, x.device)
    if bin_ids is not None:
        check_tensor("bin_ids", bin_ids)
        if bin_ids.numel() != len(order):
            raise ValueError(f"bin_ids must have the {len(order)} entries of indices, got shape {list(bin_ids.shape)}")
    return order, as_ends("bins", bins, x.device)


def _plain(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Placement:
    order, _ = _sorted(x, indices, bin_ids, bins)
    everything = order.new_full((1,), len(order))
    return _placement(order, everything, everything, len(order), top_k)


def _binned(order: Tensor, ends: Tensor, num_experts: int, bin_size: int, top_k: int) -> Placement:
    room_ends = torch.arange(1, num_experts + 1, dtype=torch.int32, device=ends.device) * bin_size
    return _placement(order, ends, room_ends, num_experts * bin_size, top_k)


def _count_padded_rows(num_routes: int, ends: Tensor, room_ends: Tensor) -> int:
    """The one host read, which also shows whether a route would be lost."""
    edges = torch.cat([ends, room_ends]).cpu().long().split([len(ends), len(room_ends)])
    counts, rooms = (part.diff(prepend=part.new_zeros(1)).tolist() for part in edges)
    if min(counts) < 0 or sum(counts) != num_routes:
        raise ValueError(f"bins must be running counts that rise to the {num_routes} indices, got {edges[0]}")
    for expert, (count, room) in enumerate(zip(counts, rooms, strict=False)):  # `_placement` compares the lengths
        if room < count:
            raise ValueError(f"padded_bins gives expert {expert} {room} rows for its {count} routes")
    return sum(rooms)


def _scatter(x: Tensor, placement: Placement, weights: Tensor | None) -> Tensor:
    if weights is not None:
        check_kind("weights", weights, FLOATS, None)
        if weights.numel() != placement.rows.numel():
            raise ValueError(
                f"weights must have the {placement.rows.numel()} entries of indices, got {weights.numel()}"
            )
        weights = weights.reshape(placement.rows.shape)
    return sparse.scatter(x, placement, weights)


def gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, top_k: int) -> Tensor:
    """[T·K, H], whose row p is token `indices[p] // top_k` of `x` [T, H]."""
    return sparse.gather(x, _plain(x, indices, bin_ids, bins, top_k))


def scatter(x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """The sum [T, H] of each token's rows of `x` [T·K, H], times `weights` [T·K] in the routes' own order."""
    return _scatter(x, _plain(x, indices, bin_ids, bins, top_k), weights)


def padded_gather(x: Tensor, indices: Tensor, bin_ids: Tensor, bins: Tensor, padded_bins: Tensor, top_k: int) -> Tensor:
    """As `gather`, with each expert's rows padded by zeros up to `padded_bins`. Their number is read on the host."""
    order, ends = _sorted(x, indices, bin_ids, bins)
    room_ends = as_ends("padded_bins", padded_bins, x.device)
    return sparse.gather(x, _placement(order, ends, room_ends, _count_padded_rows(len(order), ends, room_ends), top_k))


def padded_scatter(
    x: Tensor, indices: Tensor, bin_ids: Tensor, weights: Tensor | None, bins: Tensor, padded_bins: Tensor, top_k: int
) -> Tensor:
    """As `scatter`, from the rows of `padded_gather`."""
    order, ends = _sorted(x, indices, bin_ids, bins)
    return _scatter(x, _placement(order, ends, as_ends("padded_bins", padded_bins, x.device), len(x), top_k), weights)


def binned_gather(x: Tensor, indices: Tensor, bins: Tensor, bin_size: int, top_k: int) -> Tensor:
    """[E, `bin_size`, H]: the tokens of each expert's first `bin_size` routes, and then zeros."""
    order, ends = _sorted(x, indices, None, bins)
    check_count("bin_size", bin_size, 0, MAX_ROWS)
    return sparse.gather(x, _binned(order, ends, len(ends), bin_size, top_k)).view(len(ends), bin_size, x.shape[1])


def binned_scatter(x: Tensor, indices: Tensor, weights: Tensor | None, bins: Tensor, top_k: int) -> Tensor:
    """As `scatter`, from the rows of `binned_gather`. A dropped route adds zero."""
    order, ends = _sorted(x, indices, None, bins, rank=3)
    return _scatter(x.flatten(0, 1), _binned(order, ends, len(x), x.shape[1], top_k), weights)
