"""SWIPE (Ma et al. 2022, BaGuaLu)."""

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.compat.fastmoe.fmoe_cuda import swipe_once
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.naive_gate import NaiveGate
from moelab.gates.ranks import Ranks


class SwipeGate(NaiveGate):
    """In training a collective, after which every rank receives as many routes as it sends. It sets no loss."""

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        top_k: int = 2,
        gate_bias: bool = True,
        *,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(d_model, num_expert, world_size, top_k, gate_bias)
        self._given = Ranks.of(group)

    def swipe_once(self, idx: Tensor, capacity: Tensor | int, bias: int) -> tuple[Tensor, Tensor]:
        """`fmoe_cuda.swipe_once` with this gate's sizes and group."""
        return swipe_once(idx, capacity, self.num_expert, self.world_size, bias, group=self._given.group)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scores = _stages.score(self.gate, self._tokens(inp))
        ids = _stages.choose(scores, self.top_k)
        if self.training:
            columns, capacity = list(ids.unbind(1)), torch.tensor(ids.numel(), device="cpu")
            for slot, column in enumerate(columns):
                columns[slot], capacity = self.swipe_once(column, capacity, slot % self.num_expert)
            ids = torch.stack(columns, 1)
        weights = _stages.weigh(scores, ids)
        _stages.warn_if_constant(weights)
        return ids, weights.to(inp.dtype)
