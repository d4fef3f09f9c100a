"""What the `FMOE_FASTER_*` variables ask for."""

import os
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from moelab.checks import check_number
from moelab.compat.fastmoe.fastermoe.config import count_from_env, float_from_env, switch_from_env
from moelab.parallel.shadowing import Shadowing


def ranks_per_step(world_size: int) -> int:
    """The size of the smart schedule's groups. Without the schedule all ranks are one group."""
    if not switch_from_env("FMOE_FASTER_SCHEDULE_ENABLE"):
        return world_size
    default = next(size for size in (4, 3, 2, 1) if world_size % size == 0)
    size = min(count_from_env("FMOE_FASTER_GROUP_SIZE", default), world_size)
    if world_size % size:
        raise ValueError(f"FMOE_FASTER_GROUP_SIZE must divide world_size={world_size}, got {size}")
    return size


@dataclass(frozen=True)
class Costs:
    """The figures of the cost model. Where `alpha` or `d_model` is 0, the experts' own is taken."""

    bandwidth: float
    flops: float
    alpha: float
    d_model: float

    @classmethod
    def from_env(cls) -> Self:
        return cls(_figure("NETBW", 6.25e9), _figure("GPUTP", 11.5e12), _figure("ALPHA", 0), _figure("DMODEL", 0))

    def choose(self, demand: Tensor, d_model: int, expert_size: int, element_size: int) -> list[int]:
        """`Shadowing.choose`, where an expert has 2·α·d_model² parameters."""
        alpha, width = self.alpha or expert_size / (2 * d_model**2), self.d_model or d_model
        dim, size = max(round(width), 1), max(round(2 * alpha * width**2), 1)
        return Shadowing(self.bandwidth, self.flops).choose(demand, dim, size, element_size)


def _figure(name: str, default: float) -> float:
    if not os.environ.get(key := f"FMOE_FASTER_GLBPLC_{name}"):
        return default
    check_number(key, value := float_from_env(key, default or 2), positive=True)
    return value
