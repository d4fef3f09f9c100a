"""GShard's gate with a distributed capacity."""

from collections.abc import Sequence

import torch.distributed as dist

from moelab.compat.fastmoe._comm import find_ranks
from moelab.compat.fastmoe.gates.gshard_gate import GShardGate
from moelab.gates.capacity import DropOverflow, DropSharedOverflow
from moelab.gates.ranks import Ranks


class DCGate(GShardGate):
    """`GShardGate`, where an expert serves ⌈factor·2·ΣT/E⌉ routes of all ranks together. It is a collective."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: Sequence[float] = (1.2, 2.4),
        random_routing: bool = True,
        gate_bias: bool = True,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(d_model, num_expert, world_size, topk, capacity, random_routing, gate_bias)
        self._given = Ranks.of(group)

    def _drops(self, factor: float) -> DropOverflow:
        ranks = find_ranks(self.num_expert, self.world_size, self._given.group)
        return DropSharedOverflow(factor, ranks, top_k=self.top_k)
