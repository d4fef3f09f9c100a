"""Small kernels on counts and ids. None makes the host wait for a GPU."""

import torch
from torch import Tensor

from moelab.routing import Topology


def assert_within(name: str, ids: Tensor, count: int, lowest: int = -1) -> Tensor:
    """A copy of `ids`, which must be in [`lowest`, `count`). Even if they are not, the copy is."""
    inside = ids.clamp(lowest, count - 1)
    rule = f"{name} must be from 0 to {count - 1}" + (", or -1 for an empty slot" if lowest < 0 else "")
    if ids.is_cuda:
        torch._assert_async((inside == ids).all(), rule)
    elif not torch.equal(inside, ids):
        raise ValueError(f"{rule}, got {ids[inside != ids][0].item()}")
    return inside


def histogram(ids: Tensor, num_bins: int) -> Tensor:
    """How often each of [0, `num_bins`) occurs in each row of integers `ids` [B, N]: int32 [B, num_bins]."""
    bins = torch.where(ids >= 0, ids, -1).long().clamp(max=num_bins) + 1
    counts = ids.new_zeros(ids.shape[0], num_bins + 2, dtype=torch.int32)
    return counts.scatter_add(1, bins, torch.ones_like(bins, dtype=torch.int32))[:, 1:-1].contiguous()


def scan(counts: Tensor, exclusive: bool) -> Tensor:
    """The running sums along each row of integers `counts` [B, N], in their dtype."""
    sums = counts.cumsum(1, dtype=counts.dtype)
    return sums - counts if exclusive else sums


def sort(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Integers `keys` [N] in stable order of their low `bits` bits, signed if those are all; and the int32 order."""
    order = (keys if bits == keys.itemsize * 8 else keys & (2**bits - 1)).argsort(stable=True)
    return keys[order], order.int()


def _bin_of(ends: Tensor, positions: int, step: int = 1) -> Tensor:
    """The bin of every `step`-th position, for bins that end at `ends` [E]; E beyond the last."""
    return torch.searchsorted(ends, torch.arange(positions, device=ends.device) * step, right=True)


def replicate(values: Tensor, ends: Tensor, width: int) -> Tensor:
    """[B, width], with column e of `values` [B, E] from `ends[e - 1]` up to int32 `ends[e]`, and then zeros."""
    return torch.nn.functional.pad(values, (0, 1))[:, _bin_of(ends, width)]


def sum_bins(values: Tensor, ends: Tensor) -> Tensor:
    """The gradient of `replicate`: floating `values` [B, N] summed over each bin, [B, E]."""
    edges = torch.nn.functional.pad(ends, (1, 0)).clamp(0, values.shape[1])
    wide = values.T.to(torch.promote_types(values.dtype, torch.float32))
    return torch.segment_reduce(wide, "sum", offsets=edges, unsafe=True).T.to(values.dtype).contiguous()


def topology(ends: Tensor, block: int, height: int, width: int) -> Topology:
    """The blocks of a matrix of `height` block rows, in which each expert's rows meet its own `width` block columns.

    The experts' rows end at int32 `ends` [E], which rise in multiples of `block`. Block rows beyond the last are empty.
    """

    def upto(stop: int) -> Tensor:
        return torch.arange(stop, device=ends.device)

    edges = torch.nn.functional.pad(ends // block, (1, 0)).clamp(max=height).long()
    index = upto(height * width)
    exists = index < edges[-1] * width
    expert = _bin_of(edges[1:], height).clamp(max=len(ends) - 1).repeat_interleave(width)
    first, count = edges[expert], edges.diff()[expert].clamp(min=1)
    within = index - first * width  # an expert's blocks have the same span in both orders
    rows_by_column = first + within % count
    lists = index // width, expert * width + index % width, rows_by_column, rows_by_column * width + within // count
    rows, columns, rows_by_column, by_column = (torch.where(exists, part, -1).int() for part in lists)
    column_starts = (edges[:-1, None] * width + edges.diff()[:, None] * upto(width)).flatten()
    column_offsets = torch.cat([column_starts, edges[-1:] * width]).int()
    row_offsets = (upto(height + 1).minimum(edges[-1]) * width).int()
    return Topology(rows, columns, row_offsets, by_column, rows_by_column, column_offsets)
