"""SparseMixer's select and weigh stages (Liu et al. 2024, GRIN), as Phi-3.5-MoE uses them."""

import torch
from torch import Tensor, nn

from moelab.checks import check_number
from moelab.gates.ids import pick, tally
from moelab.gates.score import Scores
from moelab.gates.select import TopK


def _contenders(logits: Tensor, taken: Tensor, epsilon: float) -> Tensor:
    """The experts [T, E] not yet taken whose logit z has m − z ≤ 2ε·max(|z|, m), where m is the best of them."""
    top = logits.masked_fill(taken, -torch.inf).amax(1, keepdim=True)
    return ~taken & ~(top - logits > 2 * epsilon * torch.maximum(logits.abs(), top))


class SampleContenders(TopK):
    """Each pick is drawn from the softmax q over the contenders; in eval it is the best."""

    def __init__(self, top_k: int, epsilon: float) -> None:
        super().__init__(top_k, by_logit=True)
        check_number("epsilon", epsilon, positive=True)
        self.epsilon = epsilon

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        if not self.training:
            return super().forward(scores, bias)
        logits, picks = scores.logits.detach(), []
        taken = torch.zeros_like(logits, dtype=torch.bool)
        for _ in range(self.top_k):
            drawn = (logits - torch.empty_like(logits).exponential_().log()).nan_to_num()
            picks.append(torch.where(_contenders(logits, taken, self.epsilon), drawn, -torch.inf).argmax(1, True))
            taken = taken | (tally(picks[-1], logits.shape[1]) > 0)
        return torch.cat(picks, 1)


class ContenderWeights(nn.Module):
    """c·q, with the gradient of q alone. In training, c is ⅓ three times in four if the pick is not the best."""

    def __init__(self, epsilon: float) -> None:
        super().__init__()
        self.epsilon = epsilon

    def forward(self, scores: Scores, chosen: Tensor, served: Tensor) -> Tensor:
        logits, weights = scores.logits, []
        taken = torch.zeros_like(logits, dtype=torch.bool)
        for ids in chosen.split(1, dim=1):
            picked = tally(ids, logits.shape[1]) > 0
            # A replayed pick need not be a contender, and must still get a weight and a gradient.
            shut = ~(picked | _contenders(logits.detach(), taken, self.epsilon))
            shares = logits.masked_fill(shut, torch.finfo(logits.dtype).min).softmax(1)
            weight = pick(shares, ids)
            if self.training:
                cut = (weight < shares.amax(1, keepdim=True)) & (torch.rand_like(weight) < 0.75)
                weight = weight - weight.detach() * cut * (2 / 3)
            weights.append(weight)
            taken = taken | picked
        return torch.cat(weights, 1)
