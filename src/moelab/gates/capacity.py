"""Stage 3, capacity: from ids to the ids that are served. A gate with no such stage is dropless."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_count, check_number
from moelab.gates.factor import Count, Factor
from moelab.gates.ids import best, best_of, pick, places, standings, tally
from moelab.gates.ranks import Ranks
from moelab.gates.score import Scores
from moelab.gates.weigh import ScoreWeights
from moelab.ops.router import prune

__all__ = ["DropOverflow", "KeepFirst", "RandomRouting"]

DROP_ORDERS = ("position", "batch_priority", "probability", "random")


class DropOverflow(nn.Module):
    """Each expert serves ⌈factor·k·T/E⌉ routes, where T counts real tokens.

    Args:
        factor: the capacity factor.
        order: who is served first.
            "position": first choices in token order, then second choices, and so on.
            "batch_priority": the same, with tokens by falling top probability (Riquelme et al. 2021).
            "probability": the routes with the largest weights.
            "random": any routes in training; by position in eval.
        top_k: k, the mean number of routes per token.
        weigh: the gate's weigh stage, for the order "probability". By default the weights are the scores.
    """

    def __init__(
        self,
        factor: float,
        order: str = "position",
        *,
        top_k: int,
        weigh: Callable[[Scores, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        check_number("capacity_factor", factor, positive=True)
        check_choice("drop_order", order, DROP_ORDERS)
        check_count("top_k", top_k)
        self.factor, self.order, self.top_k, self._factor = factor, order, top_k, Factor(factor)
        self.weigh = (weigh or ScoreWeights()) if order == "probability" else None
        in_turn = order == "position" and top_k == 1
        self.lacks = {} if in_turn else {"causality": "a later token can take an earlier one's place"}

    def limit(self, num_routes: Count, num_experts: int) -> Count:
        return self._factor.ceil(num_routes, num_experts)

    def expert_capacity(self, num_tokens: int, num_experts: int) -> int | None:
        return self.limit(self.top_k * num_tokens, num_experts)

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        num_experts = scores.values.shape[1]
        limit = self.limit(self.top_k * (ids.shape[0] if scores.mask is None else scores.num_real), num_experts)
        limits = limit.long() if isinstance(limit, Tensor) else ids.new_full((), limit, dtype=torch.int64)
        return prune(ids.long(), limits.expand(num_experts), self._arrival(scores, ids), scores.backend)

    def _arrival(self, scores: Scores, ids: Tensor) -> Tensor | None:
        """The routes [T·K] in the order in which they are served; None for that of position."""
        if self.weigh is not None:
            return best(self.weigh(scores, ids, ids).detach().flatten())
        if self.order == "random" and self.training:
            return best(torch.rand(ids.numel(), device=ids.device))
        if self.order == "batch_priority":
            tokens = best(scores.probabilities.detach().amax(1))
            return (tokens * ids.shape[1] + torch.arange(ids.shape[1], device=ids.device)[:, None]).flatten()
        return None

    def extra_repr(self) -> str:
        return f"factor={self.factor}, order={self.order!r}"


class DropSharedOverflow(DropOverflow):
    """`DropOverflow` by position, over the tokens of all `ranks` as if they were one batch. It is a collective."""

    def __init__(self, factor: float, ranks: Ranks, *, top_k: int) -> None:
        super().__init__(factor, top_k=top_k)
        self.ranks = ranks

    def expert_capacity(self, num_tokens: int, num_experts: int) -> None:
        return None  # it depends on the other ranks' tokens

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        num_experts = scores.values.shape[1]
        own = tally(ids.T, num_experts)
        lower, total = self.ranks.scan(torch.cat([own, scores.num_real.expand(1, num_experts)]))
        others = total[:-1] - own
        ahead = (others.cumsum(0) - others + lower[:-1]).gather(1, ids.T.clamp(min=0)).T
        limit = self.limit(self.top_k * total[-1, 0], num_experts)
        return torch.where(places(ids.T.flatten()).view(ids.T.shape).T + ahead < limit, ids, -1)


class RandomRouting(nn.Module):
    """In training, a choice after the first survives with probability min(1, K·its share of the chosen scores).

    For K = 2 that is GShard's rule (Lepikhin et al. 2020, algorithm 1).
    """

    drops = True

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        if not self.training:
            return ids
        values = pick(scores.values.detach(), ids)
        later = values[:, 1:]
        skipped = torch.rand_like(later) * values.sum(1, keepdim=True) >= ids.shape[1] * later
        return torch.cat([ids[:, :1], ids[:, 1:].masked_fill(skipped, -1)], dim=1)


class KeepFirst(nn.Module):
    """A token keeps its first `max_k` routes, which bounds a gate that has no bound of its own."""

    drops = True

    def __init__(self, max_k: int) -> None:
        super().__init__()
        check_count("max_k", max_k)
        self.max_k = max_k

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        return ids[:, : self.max_k]


class RoundToTiles(nn.Module):
    """In training, round each expert's count to a multiple of `tile` (Guo et al. 2025, SonicMoE). The ids are [T, E].

    An expert ranks its own tokens by score and then the others, and keeps that many. Nothing is rounded
    if the real tokens are too few for the average expert to keep any.
    """

    causal_in_eval = True

    def __init__(self, tile: int = 128, rounding: str = "nearest", *, top_k: int) -> None:
        super().__init__()
        check_count("tile", tile)
        offsets = {"nearest": tile // 2, "up": tile - 1, "down": 0}
        check_choice("rounding", rounding, offsets)
        self.tile, self.offset, self.top_k = tile, offsets[rounding], top_k
        self.lacks = {"causality": "training rounds the counts of all the tokens of a call"}

    def max_routes(self, num_tokens: int, num_experts: int) -> int:
        return self.top_k * num_tokens + num_experts * self.offset

    def forward(self, scores: Scores, ids: Tensor) -> Tensor:
        if not self.training:
            return ids
        values, num_real = scores.values.detach(), scores.num_real
        if not torch.compiler.is_compiling() and len(values) and self._starved(*values.shape):
            warnings.warn(
                f"{len(values)} tokens over {values.shape[1]} experts cannot fill tiles of {self.tile}, "
                "so token rounding is plain top-k; use a smaller tile or a larger batch",
                stacklevel=1,
            )
        own = tally(ids, values.shape[1]) > 0
        counts = own.sum(0)
        rounded = torch.minimum(counts + self.offset, num_real) // self.tile * self.tile
        rounded = torch.where(self._starved(num_real, len(counts)), counts, rounded)
        # Scores are in [0, 1], and in float64 adding 2 merges none that differ by over 5e-16.
        preference = scores.real(values.double().nan_to_num(1) + 2 * own, -torch.inf)
        return best_of(values, standings(preference) < rounded)

    def _starved(self, num_tokens: int | Tensor, num_experts: int) -> Any:
        return (num_tokens < self.tile) | (self.top_k * num_tokens < num_experts * (self.tile - self.offset))

    def extra_repr(self) -> str:
        return f"tile={self.tile}"
