"""The sparsely-gated layer's gate (Shazeer et al. 2017)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.checks import check_count
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.base_gate import BaseGate
from moelab.gates.balance import ImportanceLoss, LoadLoss, cv_squared
from moelab.gates.score import Scores, noisy_scores


class NoisyGate(BaseGate):
    """Top-k of x·`w_gate`, in training plus noise scaled by x·`w_noise`. The loss is CV²(importance) + CV²(load)."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        check_count("d_model", d_model)
        _stages.check_top_k(top_k, self.tot_expert)
        self.w_gate = nn.Parameter(torch.zeros(d_model, self.tot_expert))
        self.w_noise = nn.Parameter(torch.zeros(d_model, self.tot_expert))
        self.top_k, self.noise_epsilon = top_k, 0.01

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.w_gate)
        nn.init.zeros_(self.w_noise)

    def cv_squared(self, x: Tensor) -> Tensor:
        """The sample variance of `x` [E] over its squared mean; 0 for one expert."""
        return cv_squared(x.float())

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        x = _stages.tokens(inp, self, len(self.w_gate))
        with torch.autocast(x.device.type, enabled=False):
            scores = self._score(x)
        routing = _stages.routing(scores, _stages.choose(scores, self.top_k))
        _stages.warn_if_constant(routing.weights)
        self.set_loss(ImportanceLoss(1.0)(scores, routing) + LoadLoss(1.0)(scores, routing))
        return routing.experts, routing.weights.to(inp.dtype)

    def _score(self, x: Tensor) -> Scores:
        logits = x @ self.w_gate.to(x.dtype)
        if not self.training:
            return Scores(logits, logits.softmax(-1), exponents=logits)
        return noisy_scores(logits, F.softplus(x @ self.w_noise.to(x.dtype)) + self.noise_epsilon)
