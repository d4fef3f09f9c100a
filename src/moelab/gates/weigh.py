"""Stage 4, weigh: from unbiased scores, and the ids before and after capacity, to weights [T, K]."""

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_number
from moelab.gates.ids import pick, tally
from moelab.gates.score import Scores

__all__ = ["EqualWeights", "ScoreWeights"]


class ScoreWeights(nn.Module):
    """`scale` times the expert's score, divided if `renormalize` says so by the sum of the token's scores.

    With True or "before" the sum is over the chosen routes, so a dropped route's weight is lost. With
    "after" it is over the served ones, which gain it.
    """

    def __init__(self, *, renormalize: bool | str = False, scale: float = 1.0) -> None:
        super().__init__()
        check_choice("renormalize", renormalize, (False, True, "before", "after"))
        check_number("scale", scale, positive=True)
        self.renormalize, self.scale = renormalize, scale

    def forward(self, scores: Scores, chosen: Tensor, served: Tensor) -> Tensor:
        weights = self.unscaled(scores, served if self.renormalize == "after" else chosen, served)
        return weights if self.scale == 1 else weights * self.scale

    def unscaled(self, scores: Scores, summed: Tensor, served: Tensor) -> Tensor:
        if not self.renormalize:
            return pick(scores.values, served)
        if scores.exponents is not None:
            return _softmax_over(scores.exponents, summed, served)
        weights = pick(scores.values, served)
        return weights / ((weights if summed is served else pick(scores.values, summed)).sum(1, keepdim=True) + 1e-20)

    def extra_repr(self) -> str:
        return f"renormalize={self.renormalize!r}, scale={self.scale}"


def _softmax_over(exponents: Tensor, summed: Tensor, served: Tensor) -> Tensor:
    """exp at `served` over its sum at `summed`. A hashed or rerouted token's probabilities may all have underflowed."""

    def at(ids: Tensor) -> tuple[Tensor, Tensor]:
        picked = pick(exponents, ids)
        shut = (ids < 0) | (picked == -torch.inf)
        return picked.masked_fill(shut, torch.finfo(picked.dtype).min), shut

    own, shut = at(served)
    if summed is served:
        return own.softmax(1).masked_fill(shut, 0)
    others, _ = at(summed)
    top = others.detach().amax(1, keepdim=True)
    return ((own - top).clamp(max=80).exp() / (others - top).exp().sum(1, keepdim=True)).masked_fill(shut, 0)


class RawIfAdded(ScoreWeights):
    """As `ScoreWeights`, but a route that the token did not choose keeps its plain score."""

    def unscaled(self, scores: Scores, summed: Tensor, served: Tensor) -> Tensor:
        added = pick(tally(summed, scores.values.shape[1]), served) == 0
        return torch.where(added, pick(scores.values, served), super().unscaled(scores, summed, served))


class EqualWeights(ScoreWeights):
    """`scale`/K for every route, whatever the scores."""

    def __init__(self, *, renormalize: bool | str = True, scale: float = 1.0) -> None:
        super().__init__(renormalize=renormalize, scale=scale)
        self.lacks = {"gradient": "the weights are constants"}

    def unscaled(self, scores: Scores, summed: Tensor, served: Tensor) -> Tensor:
        ones = torch.ones_like(served, dtype=scores.values.dtype)
        return ones / (summed >= 0).sum(1, keepdim=True).clamp(min=1) if self.renormalize else ones
