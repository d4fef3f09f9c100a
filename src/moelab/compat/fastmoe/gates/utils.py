"""`fmoe.gates.utils`: a capacity that all ranks share, for a gate of one's own."""

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.compat.fastmoe._comm import find_ranks, own_rank, received, share
from moelab.compat.fastmoe._counts import as_counts, count_ids, grant
from moelab.compat.fastmoe.fmoe_cuda import prune_gate_by_capacity


def limit_by_capacity(
    topk_idx: Tensor,
    num_expert: int,
    world_size: int,
    capacity: Tensor | int,
    *,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Let each of this rank's experts serve `capacity` routes, lower ranks and earlier slots first. A collective.

    Returns the two counts of `count_by_gate` for the routes that are served, and `topk_idx` with -1 for the others.
    """
    ranks, total = find_ranks(num_expert, world_size, group), num_expert * world_size

    def asked_and_room() -> Tensor:
        return torch.cat([count_ids(topk_idx, total), as_counts("capacity", capacity, num_expert, topk_idx.device)])

    table = share(ranks, topk_idx, total + num_expert, asked_and_room)
    granted = grant(table[:, :total], table[:, total:].flatten())
    local = granted[own_rank(ranks)]
    return local, received(granted, ranks), prune_gate_by_capacity(topk_idx, local, num_expert, world_size)
