"""Checked counts of a caller's ids, and the granting of capacity."""

import torch
from torch import Tensor

from moelab.checks import check_ids
from moelab.gates.ids import tally


def flat_ids(ids: Tensor, num_experts: int) -> Tensor:
    """`ids` as int64 [N], each an expert or -1."""
    check_ids("expert ids", ids)
    ids = ids.flatten().long()
    if len(bad := ids[(ids < -1) | (ids >= num_experts)]):
        raise ValueError(f"expert ids must be from -1 to {num_experts - 1}, got {int(bad[0])}")
    return ids


def count_ids(ids: Tensor, num_experts: int) -> Tensor:
    return tally(flat_ids(ids, num_experts), num_experts)


def as_counts(name: str, value: Tensor | int, size: int, device: torch.device) -> Tensor:
    """`value`, which is one count for all or `size` of them, as int64 [size]."""
    if not isinstance(value, Tensor) and not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer or a tensor of integers, got {value!r}")
    counts = torch.as_tensor(value, device=device).flatten()
    if counts.is_floating_point() or counts.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, got {counts.dtype}")
    if len(counts) not in (1, size):
        raise ValueError(f"{name} must have {size} entries, got {len(counts)}")
    if (counts < 0).any():
        raise ValueError(f"{name} must not be negative, got {int(counts.min())}")
    return counts.long().expand(size)


def grant(asked: Tensor, capacity: Tensor) -> Tensor:
    """How much of `asked` [W, N] fits `capacity` [N], if the lower sources are served first."""
    return torch.minimum(asked, (capacity - (asked.cumsum(0) - asked)).clamp(min=0))
