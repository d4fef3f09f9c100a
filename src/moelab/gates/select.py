"""Stage 2, select: from scores and the selection-only bias [E] to ids [T, K], best first."""

import torch
from torch import Tensor, nn

from moelab.checks import check_count, check_number
from moelab.gates.factor import Factor
from moelab.gates.ids import best_of, standings
from moelab.gates.score import Scores
from moelab.ops.router import Selection, select

__all__ = ["ExpertChoice", "GroupLimitedTopK", "Positive", "TopK"]


class TopK(nn.Module):
    """The k experts with the largest score + bias, or with `by_logit` the largest logit + bias."""

    def __init__(self, top_k: int, *, by_logit: bool = False) -> None:
        super().__init__()
        check_count("top_k", top_k)
        self.top_k, self.by_logit = top_k, by_logit

    def selection(self, num_experts: int) -> Selection:
        if self.top_k > num_experts:
            raise ValueError(f"top_k={self.top_k} exceeds the {num_experts} experts")
        return Selection(self.top_k, by_logit=self.by_logit)

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        values = scores.logits if self.by_logit else scores.values
        return select(values, bias, self.selection(len(bias)), scores.backend)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}"


class GroupLimitedTopK(nn.Module):
    """Top-k within the best `top_groups` of `num_groups` contiguous groups of experts.

    A group's score is the sum of its `group_k` largest score + bias.
    """

    def __init__(self, num_experts: int, top_k: int, num_groups: int, top_groups: int, *, group_k: int = 1) -> None:
        super().__init__()
        check_count("top_k", top_k)
        check_count("group_k", group_k)
        check_count("num_groups", num_groups, maximum=num_experts)
        check_count("top_groups", top_groups, maximum=num_groups)
        size, rest = divmod(num_experts, num_groups)
        if rest:
            raise ValueError(f"num_groups={num_groups} does not divide num_experts={num_experts}")
        if top_k > top_groups * size:
            raise ValueError(f"top_k={top_k} exceeds the {top_groups * size} experts in top_groups={top_groups}")
        self.top_k, self.num_groups, self.top_groups, self.group_k = top_k, num_groups, top_groups, min(group_k, size)
        self.num_experts = num_experts

    def selection(self, num_experts: int) -> Selection:
        if num_experts != self.num_experts:
            raise ValueError(f"the groups were made for {self.num_experts} experts, but {num_experts} are scored")
        return Selection(self.top_k, self.num_groups, self.top_groups, self.group_k)

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        return select(scores.values, bias, self.selection(len(bias)), scores.backend)

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, num_groups={self.num_groups}, top_groups={self.top_groups}"


class ExpertChoice(nn.Module):
    """Each expert takes the ⌈factor·k·T/E⌉ tokens that score it highest (Zhou et al. 2022). The ids are [T, E]."""

    def __init__(self, top_k: int, factor: float = 1.0) -> None:
        super().__init__()
        check_count("top_k", top_k)
        check_number("capacity_factor", factor, positive=True)
        self.top_k, self.factor = top_k, Factor(factor)
        self.lacks = {"causality": "experts rank all the tokens of a call"}

    def expert_capacity(self, num_tokens: int, num_experts: int) -> int:
        return self.factor.ceil(self.top_k * num_tokens, num_experts)

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        limit = self.factor.ceil(self.top_k * scores.num_real, len(bias))
        return best_of(scores.values, standings(scores.real(scores.values.detach(), -torch.inf)) < limit)


class Positive(nn.Module):
    """Every expert whose score is above zero, or NaN. The ids are [T, E]."""

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        return best_of(scores.values, ~(scores.values <= 0))
