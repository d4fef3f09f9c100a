"""The ranks that a gate works over: real processes, or virtual ones that share a batch."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import check_count
from moelab.gates.score import Scores


def all_ranks() -> "dist.ProcessGroup | None":
    """The default group, if torch.distributed is initialised."""
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def this_rank() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (0, 1) if all_ranks() is None else (dist.get_rank(), dist.get_world_size())


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor as it is. Importing DTensor would take a second."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@dataclass(frozen=True)
class Ranks:
    """`size` ranks, each of which holds as many neighbouring experts. Without a `group` they are virtual."""

    size: int
    group: "dist.ProcessGroup | None" = None

    def __post_init__(self) -> None:
        check_count("num_ranks", self.size)

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None") -> Self:
        """The processes of `group`, or this one alone."""
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group that holds this rank, got {group!r}")
        return cls(1 if group is None else group.size(), group)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a process group cannot be copied

    def experts_each(self, num_experts: int) -> int:
        if num_experts % self.size:
            raise ValueError(f"{self.size} ranks do not divide num_experts={num_experts}")
        return num_experts // self.size

    def scan(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of `counts` over the lower processes, and over all. Virtual ranks share one process."""
        if self.group is None:
            return torch.zeros_like(counts), counts
        rank, table = self.group.rank(), counts.new_zeros(self.size, *counts.shape)
        table[rank] = counts
        dist.all_reduce(table, group=self.group)
        return table[:rank].sum(0), table.sum(0)

    def of_tokens(self, scores: Scores) -> Tensor:
        """Each token's rank [T]. Virtual ranks share the sequences evenly if they can, and else the real tokens."""
        index = torch.arange(scores.values.shape[0], device=scores.values.device)
        if self.group is not None:
            return torch.full_like(index, self.group.rank())
        evenly = index * self.size // max(index.shape[0], 1)
        if scores.mask is None:
            return evenly
        by_real = (scores.mask.cumsum(0) - 1).clamp(min=0) * self.size // scores.mask.sum().clamp(min=1)
        # Decided on the device, so that an exported program takes any number of sequences.
        return torch.where(index.new_full((), scores.sequences[0] % self.size) == 0, evenly, by_real)
