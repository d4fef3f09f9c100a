"""Select stages that balance a training batch as a transport problem. In eval they are plain top-k."""

import torch
from torch import Tensor

from moelab.checks import check_count
from moelab.gates.ids import best, pick, places, tally
from moelab.gates.score import Scores
from moelab.gates.select import TopK

_REACH = 1e4  # stands in for an infinite logit
_OFFERS = 4  # rounds in which tokens ask for their best expert that has room


class _Transport(TopK):
    """A fixed number of `rounds`, since a test for convergence would wait for the device."""

    def __init__(self, top_k: int, rounds: int) -> None:
        super().__init__(top_k, by_logit=True)
        check_count("rounds", rounds)
        self.rounds = rounds
        self.lacks = {"causality": "training balances all the tokens of a call"}

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        if not self.training or len(scores.logits) == 0:
            return super().forward(scores, bias)
        return self.balance(scores.logits.detach().nan_to_num(0, _REACH, -_REACH), scores)

    def balance(self, logits: Tensor, scores: Scores) -> Tensor:
        raise NotImplementedError


class Sinkhorn(_Transport):
    """Top-k of exp(z), scaled in turn to even sums over each token and each expert (Clark et al. 2022)."""

    def balance(self, logits: Tensor, scores: Scores) -> Tensor:
        plan = logits.T.contiguous()  # [E, T], in log space: the long sum runs along memory
        for _ in range(self.rounds):
            plan = scores.real(plan.log_softmax(0).T, -1e30).T.log_softmax(1)
        return best(plan.T, self.top_k)


class BalancedAssignment(_Transport):
    """Maximise Σz with at most ⌈T/E⌉ tokens an expert (Lewis et al. 2021, BASE).

    The limit is exact and the maximum approximate. Each further slot is an assignment of its own,
    which avoids a token's earlier experts.
    """

    def __init__(self, top_k: int, rounds: int) -> None:
        super().__init__(top_k, rounds)
        if top_k > 1:
            self.lacks["distinct"] = "a token that finds room nowhere else repeats an expert"

    def expert_capacity(self, num_tokens: int, num_experts: int) -> int | None:
        return self.top_k * -(-num_tokens // num_experts) if self.training else None

    def balance(self, logits: Tensor, scores: Scores) -> Tensor:
        num_experts = logits.shape[1]
        limit = (scores.num_real + num_experts - 1) // num_experts
        real = scores.real(torch.ones_like(logits[:, :1]))[:, 0]
        # A constant for each token or each expert changes no balanced assignment, and would blur the scale.
        gains = logits - logits.mean(1, keepdim=True)
        scale = scores.mean((gains - scores.mean(gains)).abs()).mean().clamp(min=1e-6)
        gains, columns = gains / scale, []
        for _ in range(self.top_k):
            columns.append(_assign(gains - _prices(gains, real, limit, self.rounds), real > 0, limit))
            gains = gains - _REACH * tally(columns[-1][:, None], num_experts)
        ids = torch.stack(columns, 1)
        return ids.gather(1, best(pick(logits, ids)))


def _prices(gains: Tensor, real: Tensor, limit: Tensor, rounds: int) -> Tensor:
    """Prices [E] at which about `limit` tokens at most prefer each expert: Sinkhorn's rounds, ever colder."""
    gains, share = gains.T.contiguous(), real / limit.clamp(min=1)
    prices = (gains.clamp(min=-_REACH / 2) * real).sum(1, keepdim=True) * 0
    for step in range(rounds):
        temperature = 2 * 0.005 ** (step / rounds)
        load = (((gains - prices) / temperature).softmax(0) * share).sum(1, keepdim=True)
        prices = prices.add(load.clamp(min=1e-9).log(), alpha=temperature).clamp(min=0)
    return prices[:, 0]


def _assign(gains: Tensor, waiting: Tensor, limit: Tensor) -> Tensor:
    """An expert [T] for each `waiting` token. A full expert turns away those that lose least by going elsewhere."""
    num_experts = gains.shape[1]
    ids, room = torch.full_like(waiting, -1, dtype=torch.int64), limit.expand(num_experts)
    for _ in range(_OFFERS):
        offers = gains.masked_fill(room == 0, -torch.inf)
        top = offers.topk(min(2, num_experts)).values
        asked = torch.where(waiting, offers.argmax(1), -1)
        taken = waiting & (places(asked, best(top[:, 0] - top[:, -1])) < room[asked])
        ids, waiting = torch.where(taken, asked, ids), waiting & ~taken
        room = limit - tally(ids, num_experts)
    return torch.where(waiting, torch.searchsorted(room.cumsum(0), waiting.cumsum(0)), ids)
