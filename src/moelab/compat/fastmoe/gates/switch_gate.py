"""Switch Transformers' gate (Fedus et al. 2021)."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import check_choice, check_number
from moelab.compat.fastmoe._comm import find_ranks
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.naive_gate import NaiveGate
from moelab.gates.capacity import DropSharedOverflow
from moelab.gates.ids import pick
from moelab.gates.ranks import Ranks


class SwitchGate(NaiveGate):
    """Top-1, weighted by its probability. An expert serves ⌈factor·ΣT/E⌉ tokens of all ranks, so it is a collective.

    `capacity` is the factor in training and eval. Training multiplies the router's input by U(1 ± `switch_eps`).
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 1,
        switch_eps: float = 0.1,
        capacity: Sequence[float] = (1.2, 2.4),
        gate_bias: bool = True,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_choice("SwitchGate's topk", topk, [1])
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        check_number("switch_eps", switch_eps, below=1)
        _stages.capacity_factor(capacity, self.training)
        self.switch_eps, self.capacity, self._given = switch_eps, capacity, Ranks.of(group)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        x = self._tokens(inp)
        if self.training:
            x = x * torch.empty_like(x).uniform_(1 - self.switch_eps, 1 + self.switch_eps)
        scores = _stages.score(self.gate, x)
        ids, ranks = _stages.choose(scores, 1), find_ranks(self.num_expert, self.world_size, self._given.group)
        self.set_loss(_stages.balance_loss(scores, ids))
        drops = DropSharedOverflow(_stages.capacity_factor(self.capacity, self.training), ranks, top_k=1)
        return drops(scores, ids).contiguous(), pick(scores.values, ids).to(inp.dtype)
