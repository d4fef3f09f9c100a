"""`fmoe.functions`: counting routes, and the names that FastMoE keeps beside it."""

import torch.distributed as dist
from torch import Tensor

from moelab.compat.fastmoe._comm import ensure_comm, find_ranks, get_moe_group, own_rank, received, share
from moelab.compat.fastmoe._counts import count_ids
from moelab.compat.fastmoe._rows import MOEGather, MOEScatter
from moelab.compat.fastmoe._slices import AllGather, Slice

__all__ = [
    "AllGather",
    "MOEGather",
    "MOEScatter",
    "Slice",
    "count_by_gate",
    "ensure_comm",
    "get_moe_group",
    "prepare_forward",
]


def count_by_gate(
    gate: Tensor,
    num_expert: int,
    world_size: int,
    require_pos: bool = True,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor | None, Tensor, Tensor]:
    """Count the ids `gate` [T, K], ignoring -1. It is a collective.

    Returns:
        The slots t·K + k in order of expert and then of slot, or None without `require_pos`.
        [E] this rank's routes to each expert.
        [W·n] at s·n + j, the routes from rank s to this rank's expert j.
    """
    ranks, total = find_ranks(num_expert, world_size, group), num_expert * world_size
    table = share(ranks, gate, total, lambda: count_ids(gate, total))
    local = table[own_rank(ranks)]
    pos = gate.flatten().argsort(stable=True)[gate.numel() - int(local.sum()) :] if require_pos else None
    return pos, local, received(table, ranks)


def prepare_forward(
    gate: Tensor, num_expert: int, world_size: int, *, group: "dist.ProcessGroup | None" = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, int]:
    """What `count_by_gate` returns, then the rows [n] of this rank's experts and their sum. Counts are on the CPU."""
    pos, local, incoming = count_by_gate(gate, num_expert, world_size, group=group)
    assert pos is not None
    incoming = incoming.cpu()
    return pos, local.cpu(), incoming, incoming.view(world_size, -1).sum(0), int(incoming.sum())
