"""Select stages that balance a training batch as a transport problem. In eval they are plain top-k."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.checks import check_count
from moelab.gates.ids import best, pick, places, tally
from moelab.gates.score import Scores
from moelab.gates.select import TopK

_REACH = 1e4  # a logit this large counts as infinite, such as one that bans an expert
_BIDS = 8  # rounds of the auction that settles what the prices leave open


class _Transport(TopK):
    """A fixed number of `rounds`, since a test for convergence would wait for the device."""

    causal_in_eval = True

    def __init__(self, top_k: int, rounds: int) -> None:
        super().__init__(top_k, by_logit=True)
        check_count("rounds", rounds)
        self.rounds = rounds
        self.lacks = {"causality": "training balances all the tokens of a call"}

    def forward(self, scores: Scores, bias: Tensor) -> Tensor:
        if not self.training or scores.logits.shape[0] == 0:
            return super().forward(scores, bias)
        return self.balance(scores.logits.detach().nan_to_num().clamp(-_REACH, _REACH), scores)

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
        num_experts, columns, scores = logits.shape[1], [], replace(scores, pool=None)  # each rank assigns its own
        limit = ((scores.num_real + num_experts - 1) // num_experts).clamp(min=1)
        real = scores.real(torch.ones_like(logits[:, :1]))[:, 0]
        # One more row, indifferent between experts, stands for the places that stay empty. With all
        # places filled, a constant for each row or each expert changes nothing, and can be taken out.
        shares = torch.cat([real, (num_experts * limit - scores.num_real)[None]]) / limit
        finite = logits.abs() < _REACH
        gains = logits - (logits * finite).sum(1, keepdim=True) / finite.sum(1, keepdim=True).clamp(min=1)
        gains = F.pad(gains, (0, 0, 0, 1)) - scores.mean(gains * finite)
        gains = gains / scores.mean(gains[:-1].abs() * finite).mean().clamp(min=1e-6)
        for _ in range(self.top_k):
            columns.append(_auction(gains[:-1] - _prices(gains, shares, self.rounds), real > 0, limit))
            gains = gains - _REACH * F.pad(tally(columns[-1][:, None], num_experts), (0, 0, 0, 1))
        ids = torch.stack(columns, 1)
        return ids.gather(1, best(pick(logits, ids)))


def _prices(gains: Tensor, shares: Tensor, rounds: int) -> Tensor:
    """Prices [E] at which the rows that prefer an expert have `shares` of about 1 together.

    These are Sinkhorn's rounds at a falling temperature, with momentum.
    """
    gains = gains.T.contiguous()
    prices = velocity = gains.new_zeros(len(gains))
    for step in range(rounds):
        temperature = 2 * 0.001 ** (step / rounds)
        load = ((gains - prices[:, None]) / temperature).softmax(0) @ shares
        velocity = torch.add(0.8 * velocity, load.clamp(min=0.01).log(), alpha=2 * temperature)
        prices = prices + velocity
    return prices


def _auction(gains: Tensor, real: Tensor, limit: Tensor) -> Tensor:
    """An expert [T] for each `real` token: each expert keeps its `limit` highest bids (Bertsekas 1988)."""
    num_experts = gains.shape[1]
    ids, waiting = torch.full_like(real, -1, dtype=torch.int64), real
    bids, prices = torch.zeros_like(gains[:, 0]), torch.zeros_like(gains[0])
    for _ in range(_BIDS):
        offers = gains - prices
        first, favourite = offers.max(1)
        second = offers.scatter(1, favourite[:, None], -torch.inf).amax(1)
        ids = torch.where(waiting, favourite, ids)
        bids = torch.where(waiting, prices[ids] + first - second + 0.01, bids)
        place = places(ids, best(bids))
        lowest_kept = (ids[:, None] == torch.arange(num_experts, device=ids.device)) & (place == limit - 1)[:, None]
        prices = torch.where(lowest_kept, bids[:, None], prices).amax(0)
        waiting = real & (place >= limit)
        ids = ids.masked_fill(waiting, -1)
    # The few still outbid fill the places that are left.
    return torch.where(waiting, torch.searchsorted((limit - tally(ids, num_experts)).cumsum(0), waiting.cumsum(0)), ids)
