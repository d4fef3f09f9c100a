"""Policies: functions from counts of routes to the experts to shadow, as bool [E] on the CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_tensor
from moelab.compat.fastmoe._comm import find_ranks, share
from moelab.compat.fastmoe._counts import as_counts
from moelab.compat.fastmoe._settings import Costs
from moelab.compat.fastmoe.fastermoe.config import switch_from_env


def global_policy(
    local_expert_count: Tensor,
    global_expert_count: Tensor | None,
    num_expert: int,
    world_size: int,
    *rest: Any,
    device: torch.device | str | None = None,
    d_model: int = 2048,
) -> Tensor:
    """The cost model's choice for fp32 experts with a hidden width of 2·`d_model`. The second argument is unused.

    Given this rank's routes to each expert [E], it is a collective, and `rest` may be the `device` for that.
    As `FasterGate`'s `policy_fn` it is given all ranks' routes [W, W, n], and `rest` starts with `d_model`.
    """
    check_tensor("local_expert_count", local_expert_count)
    total = num_expert * world_size
    if local_expert_count.dim() == 3:
        demand, d_model = local_expert_count.flatten(1), rest[0] if rest else d_model
    else:
        ranks = find_ranks(num_expert, world_size, None)
        counts = local_expert_count.to(rest[0] if rest else device)
        demand = share(ranks, counts, total, lambda: as_counts("local_expert_count", counts, total, counts.device))
    mask = no_shadow_policy(demand, None, num_expert, world_size)
    mask[Costs.from_env().choose(demand.cpu(), d_model, 4 * d_model**2, 4)] = True
    return mask


def no_shadow_policy(sent: Tensor, received: Tensor | None, num_expert: int, world_size: int, *rest: object) -> Tensor:
    return torch.zeros(num_expert * world_size, dtype=torch.bool, device="cpu")


def get_shadow_policy(d_model: int | None = None) -> Callable[..., Tensor]:
    """`global_policy` if `FMOE_FASTER_SHADOW_ENABLE` is on, and else `no_shadow_policy`."""
    if not switch_from_env("FMOE_FASTER_SHADOW_ENABLE"):
        return no_shadow_policy
    return global_policy if d_model is None else partial(global_policy, d_model=d_model)
