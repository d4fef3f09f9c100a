"""Capacity stages that send a route elsewhere instead of dropping it, to spare a rank or a link."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_count, check_number
from moelab.gates.factor import Factor
from moelab.gates.ids import best, best_of, pick, places, tally
from moelab.gates.ranks import Ranks
from moelab.gates.score import Scores
from moelab.ops.router import swipe


class Swipe(nn.Module):
    """In training, give every rank as many routes and drop none (Ma et al. 2022, BaGuaLu, as FastMoE has it).

    It balances ranks, not experts. Over a process group it is a collective.
    """

    causal_in_eval = True

    def __init__(self, num_experts: int, ranks: Ranks) -> None:
        super().__init__()
        self.ranks, self.experts_each = ranks, ranks.experts_each(num_experts)
        self.lacks = {
            "distinct": "a displaced route may land on an expert that its token already has",
            "causality": "training shares out the room among all the tokens",
        }

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        if not self.training:
            return ids
        size, each, columns = self.ranks.size, self.experts_each, []
        lower, total = self.ranks.scan(tally(ids.T // each, size))
        room = ((total.sum() + size - 1) // size).expand(size)
        for slot, column in enumerate(ids.unbind(1)):
            column, room = swipe(column, room, lower[slot], total[slot], each, slot % each, scores.backend)
            columns.append(column)
        return torch.stack(columns, 1)

    def extra_repr(self) -> str:
        return f"ranks={self.ranks.size}"


def limit_remote(ids: Tensor, values: Tensor, local: Tensor, source: Tensor, budget: Tensor) -> Tensor:
    """`ids` [T, K] with at most `budget` [W] routes from each source to experts that are not `local` [T, E].

    First choices are granted first, and within a slot the largest `values` [T, E]. A refused route takes
    its token's best free local expert, or is dropped if there is none. `source` [T] is each token's rank.
    """
    (num_tokens, top_k), filled = ids.shape, ids >= 0
    remote = filled & ~local.gather(1, ids.clamp(min=0))
    order = best(pick(values, ids).T) * top_k + torch.arange(top_k, device=ids.device)[:, None]
    place = places(torch.where(remote, source[:, None], -1).flatten(), order.flatten()).view(num_tokens, top_k)
    refused = remote & (place >= budget[source, None])
    spare = best_of(values, local & (tally(ids, local.shape[1]) == 0), top_k)
    spare = torch.where(torch.arange(top_k, device=ids.device) < refused.sum(1, keepdim=True), spare, -1)
    both = torch.cat([ids.masked_fill(refused, -1), spare], 1)
    return both.gather(1, best((both >= 0).int(), top_k))


class NodeBudget(nn.Module):
    """Of a rank's routes, at most ⌊fraction·T⌋ leave its node (He et al. 2022, FasterMoE, §4.3).

    It communicates nothing. `rank_by` is "probability" or "logit".

    Attributes:
        shadowed: bool [E], the experts that every node has a copy of. They count as local.
    """

    shadowed: Tensor

    def __init__(
        self,
        num_experts: int,
        ranks: Ranks,
        ranks_per_node: int,
        fraction: float,
        *,
        rank_by: str = "probability",
        shadowed: Iterable[int] = (),
    ) -> None:
        super().__init__()
        check_count("ranks_per_node", ranks_per_node)
        check_number("outgoing_fraction", fraction)
        check_choice("rank_by", rank_by, ("probability", "logit"))
        shadowed = shadowed.tolist() if isinstance(shadowed, Tensor) else list(shadowed)
        for expert in shadowed:
            check_count("a shadowed expert", expert, minimum=0, maximum=num_experts - 1)
        self.ranks, self.ranks_per_node, self.experts_each = ranks, ranks_per_node, ranks.experts_each(num_experts)
        self.fraction, self.rank_by, self._given = Factor(fraction), rank_by, set(shadowed)
        self.lacks = {"causality": "the tokens of a rank compete for its budget"}
        self.register_buffer("shadowed", torch.empty(num_experts, dtype=torch.bool))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.shadowed.zero_()[sorted(self._given)] = True

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        source = self.ranks.of_tokens(scores)
        owner = torch.arange(len(self.shadowed), device=ids.device) // self.experts_each
        local = self.shadowed | (owner // self.ranks_per_node == source[:, None] // self.ranks_per_node)
        budget = self.fraction.floor(tally(scores.real(source[:, None], -1)[:, 0], self.ranks.size))
        values = scores.logits if self.rank_by == "logit" else scores.probabilities
        return limit_remote(ids, values.detach(), local, source, budget)

    def extra_repr(self) -> str:
        return f"ranks={self.ranks.size}, ranks_per_node={self.ranks_per_node}"
