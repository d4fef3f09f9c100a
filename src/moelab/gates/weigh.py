"""Stage 4, weigh: from unbiased scores, and the ids before and after capacity, to weights [T, K]."""

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_number
from moelab.gates.ids import pick, tally
from moelab.gates.score import Scores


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
        if self.renormalize == "after" and scores.exponents is not None:
            # All of a rerouted token's probabilities may be too small to divide by.
            lowest = torch.finfo(scores.exponents.dtype).min
            return pick(scores.exponents, served).masked_fill(served < 0, lowest).softmax(1)
        weights = pick(scores.values, served)
        if not self.renormalize:
            return weights
        return weights / ((weights if summed is served else pick(scores.values, summed)).sum(1, keepdim=True) + 1e-20)

    def extra_repr(self) -> str:
        return f"renormalize={self.renormalize!r}, scale={self.scale}"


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
