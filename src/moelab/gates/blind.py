"""Select stages that ignore the scores."""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from moelab.checks import check_count
from moelab.gates.ids import best
from moelab.gates.score import Scores
from moelab.gates.select import TopK
from moelab.ops.ids import checked_ids


class FirstExpert(TopK):
    """Expert 0 in every slot: the worst load there is."""

    def __init__(self, top_k: int) -> None:
        super().__init__(top_k)
        self.lacks = {"distinct": "every slot goes to expert 0"} if top_k > 1 else {}

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        return bias.new_zeros(scores.values.shape[0], self.top_k, dtype=torch.int64)


class Random(TopK):
    """k experts drawn evenly. In eval, where nothing is drawn, the real tokens take the experts in turn."""

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        if self.training:
            return best(torch.rand_like(scores.values), self.top_k)
        slots = scores.real(bias.new_ones(scores.values.shape[0], self.top_k, dtype=torch.int64))
        return (slots.flatten().cumsum(0).view_as(slots) - 1) % len(bias)


class Hash(TopK):
    """The k experts for which a fixed hash of (token id, expert) is largest. It needs no vocabulary."""

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        keys = _token_ids(scores, 2**63 - 1)[:, None] * len(bias) + torch.arange(len(bias), device=bias.device)
        for _ in range(3):
            keys = (keys ^ (keys >> 16)) % 2**32 * 73244475 % 2**32
        return best(keys, self.top_k)


class Lookup(nn.Module):
    """The row of `table` [vocabulary, K] for each token id. An id outside the table is an error."""

    table: Tensor

    def __init__(self, table: Tensor | Sequence[Sequence[int]], num_experts: int, top_k: int) -> None:
        super().__init__()
        table = torch.as_tensor(table, device="cpu")
        if table.dim() != 2 or len(table) == 0 or table.shape[1] != top_k or table.is_floating_point():
            raise ValueError(
                f"table must be integers [vocabulary, top_k={top_k}], got {table.dtype} {list(table.shape)}"
            )
        for extreme in (table.min(), table.max()):
            check_count("an expert in the table", int(extreme), minimum=0, maximum=num_experts - 1)
        repeats = (table.sort().values.diff() == 0).any()
        self.lacks = {"distinct": "a row of its table repeats an expert"} if repeats else {}
        self._given = table.clone()
        self.register_buffer("table", torch.empty(table.shape, dtype=torch.int64))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.table.copy_(self._given)

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        return self.table[_token_ids(scores, len(self.table))]


def balanced_table(token_counts: Tensor | Sequence[float], num_experts: int, top_k: int) -> list[list[int]]:
    """From the most frequent token down, give each the k lightest experts (Roller et al. 2021)."""
    given = torch.as_tensor(token_counts, device="cpu", dtype=torch.float64)
    if given.dim() != 1 or len(given) == 0 or not (given.isfinite() & (given >= 0)).all():
        raise ValueError(f"token_counts must hold a count of at least 0 for each token id, got {given}")
    counts, table = given.tolist(), {}
    loads = [(0.0, 0, expert) for expert in range(num_experts)]  # the number of ids spreads those never seen
    for token in best(given).tolist():
        lightest = [heapq.heappop(loads) for _ in range(top_k)]
        table[token] = [expert for *_, expert in lightest]
        for load, ids, expert in lightest:
            heapq.heappush(loads, (load + counts[token], ids + 1, expert))
    return [table[token] for token in range(len(counts))]


def _token_ids(scores: Scores, count: int) -> Tensor:
    if scores.token_ids is None:
        raise ValueError("this gate routes by token id: call it, or its layer, with token_ids=")
    return checked_ids("token_ids", scores.token_ids, count, lowest=0)
