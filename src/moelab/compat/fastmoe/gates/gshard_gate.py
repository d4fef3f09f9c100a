"""GShard's gate (Lepikhin et al. 2020)."""

from collections.abc import Sequence

from torch import Tensor

from moelab.checks import check_choice
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.naive_gate import NaiveGate
from moelab.gates.capacity import DropOverflow, RandomRouting


class GShardGate(NaiveGate):
    """Top-2, where an expert serves ⌈factor·2T/E⌉ routes of this rank. `capacity` is the factor in training and eval.

    With `random_routing`, training first skips a second choice with probability 1 − 2·its weight.
    A dropped route has the id -1 and keeps its weight.
    """

    def __init__(
        self,
        d_model: int,
        num_expert: int,
        world_size: int,
        topk: int = 2,
        capacity: Sequence[float] = (1.2, 2.4),
        random_routing: bool = True,
        gate_bias: bool = True,
    ) -> None:
        check_choice(f"{type(self).__name__}'s topk", topk, [2])
        super().__init__(d_model, num_expert, world_size, topk, gate_bias)
        _stages.capacity_factor(capacity, self.training)
        self.capacity, self.random_routing = capacity, random_routing

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scores = _stages.score(self.gate, self._tokens(x))
        ids = _stages.choose(scores, self.top_k)
        self.set_loss(_stages.balance_loss(scores, ids))
        asking = RandomRouting()(scores, ids) if self.random_routing and self.training else ids
        served = self._drops(_stages.capacity_factor(self.capacity, self.training))(scores, asking)
        return served.contiguous(), _stages.weigh(scores, ids).to(x.dtype)

    def _drops(self, factor: float) -> DropOverflow:
        return DropOverflow(factor, top_k=self.top_k)
