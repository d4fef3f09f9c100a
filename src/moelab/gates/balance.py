"""Stage 5, balance: losses on a batch's routing."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_number
from moelab.gates.counting import Counter, times_snapshot
from moelab.gates.ids import best, tally
from moelab.gates.ranks import Ranks, all_ranks
from moelab.gates.score import Scores
from moelab.ops.router import Selection, count, select
from moelab.routing import Routing, reshaped

__all__ = [
    "BalanceLoss",
    "FirstChoiceBalanceLoss",
    "ImportanceLoss",
    "LoadLoss",
    "Loss",
    "ZLoss",
    "pooled_balance_loss",
]

SCOPES = ("micro_batch", "sequence", "global")


class Loss(nn.Module):
    """A scalar `forward(scores, routing)`, reported as `name` and added to `aux_loss` times `weight`."""

    name: str
    weight: float | Tensor

    def __init__(self, weight: float) -> None:
        super().__init__()
        check_number(f"{self.name}_weight", weight)
        self.weight = weight

    def extra_repr(self) -> str:
        return f"weight={self.weight}"


def _balance(counts: Tensor, probabilities: Tensor) -> Tensor:
    """E·Σₑ fₑ·Pₑ over the last dimension, where f is the share of `counts`."""
    counts = counts.to(probabilities.dtype)  # scaling these keeps two steps out of the backward pass
    return (counts / counts.mean(-1, keepdim=True).clamp(min=1e-20) * probabilities).sum(-1)


def _balance_by_sequence(scores: Scores, ids: Tensor, num_experts: int) -> Tensor:
    """The mean of `_balance` over the sequences that have real tokens."""
    counts = count(ids.unflatten(0, scores.sequences).flatten(1), num_experts, scores.backend)
    sums = scores.real(scores.probabilities).unflatten(0, scores.sequences).sum(1)
    if scores.mask is None and scores.pool is None:
        return _balance(counts, sums).sum() / max(ids.shape[0], 1)
    lengths = scores.real(torch.ones_like(ids[:, :1])).unflatten(0, scores.sequences).sum(1)
    losses = _balance(counts, sums / lengths.clamp(min=1))
    return scores.total(losses.sum()) / scores.total((lengths > 0).sum()).clamp(min=1)


def _balance_by_document(scores: Scores, ids: Tensor, num_experts: int) -> Tensor:
    """The same for packed documents. Each token adds its share, so only integers are summed atomically."""
    documents, counts = scores.documents, tally(ids, num_experts)
    real = scores.real(torch.ones_like(ids[:, :1]))
    counts, lengths = (torch.zeros_like(each).index_add(0, documents, each) for each in (counts, real))
    shares = _balance(counts[documents], scores.real(scores.probabilities) / lengths[documents].clamp(min=1))
    return scores.total(shares.sum()) / scores.total((lengths > 0).sum()).clamp(min=1)


def _chosen(routing: Routing) -> Tensor:
    return routing.experts if routing.chosen is None else routing.chosen


class BalanceLoss(Loss):
    """E·Σₑ fₑ·Pₑ: share of demand times mean probability; 1 at uniform load (Fedus et al. 2021, eq. 4).

    Args:
        weight: its factor in `aux_loss`.
        scope: the tokens that f counts.
            "micro_batch": those of this call, on all ranks of the gate's pool.
            "sequence": those of each sequence, or packed document; the loss is the mean over those with real tokens.
            "global": in training, those of the step so far on all ranks (Qiu et al. 2025, algorithm 1).
        num_experts: E, which the scope "global" needs for its counts.
        ranks: the ranks of that scope; by default the gate's pool, or else all.
    """

    name = "balance"

    def __init__(
        self, weight: float, scope: str = "micro_batch", *, num_experts: int | None = None, ranks: Ranks | None = None
    ) -> None:
        super().__init__(weight)
        check_choice("balance_scope", scope, SCOPES)
        self.scope, self.ranks = scope, ranks or Ranks(1)
        if scope == "global":
            if num_experts is None:
                raise ValueError('the scope "global" needs num_experts')
            self.counter = Counter(num_experts)

    def routes(self, scores: Scores, routing: Routing) -> Tensor:
        """The ids [T, K] that f counts."""
        return _chosen(routing)

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        ids, num_experts = self.routes(scores, routing), len(routing.demand)
        if self.scope == "sequence":
            packed = scores.position_ids is not None
            return (_balance_by_document if packed else _balance_by_sequence)(scores, ids, num_experts)
        counts = routing.demand if ids is routing.chosen else count(ids.flatten(), num_experts, scores.backend)
        if self.scope == "micro_batch" or not self.training:
            return _balance(scores.total(counts), scores.mean(scores.probabilities))
        scores = replace(scores, pool=self.ranks.group or scores.pool or all_ranks())
        scores.count(self.counter, counts)
        counts, means = scores.total(self.counter.on(counts.device) + counts), scores.mean(scores.probabilities)
        return times_snapshot(means, num_experts * counts.to(means.dtype) / counts.sum().clamp(min=1)).sum()

    def extra_repr(self) -> str:
        return f"weight={self.weight}, scope={self.scope!r}"


class FirstChoiceBalanceLoss(BalanceLoss):
    """The balance loss with f counting first choices only, as in GShard."""

    def routes(self, scores: Scores, routing: Routing) -> Tensor:
        return _chosen(routing)[:, :1]


class UnbiasedBalanceLoss(BalanceLoss):
    """The balance loss with f counting the top-k of the scores without bias or groups (DeepSeek-V3, eq. 17-20)."""

    def routes(self, scores: Scores, routing: Routing) -> Tensor:
        top_k = min(_chosen(routing).shape[1], scores.values.shape[1])
        return scores.real(select(scores.values, None, Selection(top_k), scores.backend), fill=-1)


class DeviceLoss(Loss):
    """The balance loss between `num_devices` contiguous groups of experts (DeepSeek-V2, eq. 26-28)."""

    name = "device"

    def __init__(self, weight: float, num_devices: int) -> None:
        super().__init__(weight)
        self.num_devices = num_devices

    def by_device(self, per_expert: Tensor) -> Tensor:
        return per_expert.unflatten(-1, (self.num_devices, -1)).sum(-1)

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        demand, means = scores.total(routing.demand), scores.mean(scores.probabilities)
        return _balance(self.by_device(demand), self.by_device(means))


class CommunicationLoss(DeviceLoss):
    """Σ over D devices of D/(M·T) × the tokens sent there × its probability (DeepSeek-V2, eq. 29-31).

    A token goes to at most M = `top_devices` devices.
    """

    name = "communication"

    def __init__(self, weight: float, num_devices: int, top_devices: int) -> None:
        super().__init__(weight, num_devices)
        self.top_devices = top_devices

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        devices = _chosen(routing) // (len(routing.demand) // self.num_devices)  # an empty slot stays -1
        sent = (tally(devices, self.num_devices) > 0).to(scores.values.dtype)
        probabilities = self.by_device(scores.mean(scores.probabilities))
        return (scores.mean(sent) * probabilities).sum() * (self.num_devices / self.top_devices)


class SparsityLoss(Loss):
    """E·Σₑ fₑ·Pₑ with P the mean score and f the count over k·T: a balanced L1 penalty (Wang et al. 2024, ReMoE).

    Give the gate `adapt` as its update. It multiplies the weight by `growth` if the model's layers
    together asked for more than k routes a token, and else divides it.
    """

    name = "sparsity"

    def __init__(self, weight: float, top_k: int, growth: float = 1.2) -> None:
        super().__init__(weight)
        check_number("sparsity_weight", weight, positive=True)
        check_number("sparsity_growth", growth, positive=True)
        if growth < 1:
            raise ValueError(f"sparsity_growth must be at least 1, got {growth}")
        self.start, self.top_k, self.growth = weight, top_k, growth
        del self.weight
        self.register_buffer("weight", torch.full((), weight, dtype=torch.float32))
        self.counter = Counter(2, pool=self.name)  # the routes asked for, and their target

    def reset_parameters(self) -> None:
        self.get_buffer("weight").fill_(self.start)

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        target = self.top_k * scores.num_real
        scores.count(self.counter, torch.stack([routing.demand.sum(), target]))
        demand, target = scores.total(routing.demand), scores.total(target)
        return len(demand) * (demand * scores.mean(scores.values)).sum() / target.clamp(min=1)

    def adapt(self, bias: Tensor, counts: Tensor) -> Tensor:
        (routes, target), weight = self.counter.total.unbind(), self.get_buffer("weight")
        moved = torch.where(routes > target, weight * self.growth, weight / self.growth)
        # From 0 or infinity no product would bring it back.
        weight.copy_(torch.where(target > 0, moved.clamp(1e-20, 1e20), weight))
        return bias

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, growth={self.growth}"


class ZLoss(Loss):
    """The mean of (log Σₑ exp zₑ)², which keeps logits small (Zoph et al. 2022)."""

    name = "z"

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        if torch.compiler.is_compiling():  # it fuses this, but not the scatters of the other way's backward pass
            return reshaped(scores.mean(scores.logits.logsumexp(-1, keepdim=True).square()), ())
        # log Σ exp z is any logit less its log-probability, and the largest cancels least. `logsumexp` is nine kernels.
        top, where = scores.logits.max(-1, keepdim=True)
        return reshaped(scores.mean((top - scores.logits.log_softmax(-1).gather(-1, where)).square()), ())


def cv_squared(totals: Tensor) -> Tensor:
    return totals.var(correction=min(1, len(totals) - 1)) / (totals.mean().square() + 1e-10)


class ImportanceLoss(Loss):
    """CV² of the experts' summed weights (Shazeer et al. 2017, §4)."""

    name = "importance"

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        # Token by token first: one scatter over the batch would add floats atomically.
        return cv_squared(scores.total(tally(routing.experts, len(routing.demand), routing.weights).sum(0)))


class LoadLoss(Loss):
    """CV² of the experts' expected loads (Shazeer et al. 2017, appendix A).

    A token adds Φ((z − θ)/σ), the chance that fresh noise puts the expert in its top k; θ is the
    k-th largest noisy logit among the other experts. Without noise, or if k = E, loads are counts.
    """

    name = "load"

    def forward(self, scores: Scores, routing: Routing) -> Tensor:
        top_k = routing.experts.shape[1]
        if scores.noise is None or top_k >= len(routing.demand):
            return cv_squared(scores.total(routing.demand).to(scores.logits.dtype))
        noise, spread = scores.noise
        noisy = scores.logits + noise
        last_in, first_out = noisy.gather(1, best(noisy.detach(), top_k + 1)[:, -2:]).split(1, dim=1)
        threshold = torch.where(noisy > first_out, first_out, last_in)
        return cv_squared(scores.total(scores.real(torch.special.ndtr((scores.logits - threshold) / spread)).sum(0)))


def pooled_balance_loss(routings: Sequence[Routing]) -> Tensor:
    """transformers' Mixtral loss, for softmax top-k gates: K at uniform load.

    It pools the layers before multiplying, so layers that lean opposite ways hide each other.
    """
    if not routings:
        raise ValueError("pooled_balance_loss needs the routing of at least one layer")
    logits = torch.cat([routing.logits for routing in routings])
    scores = Scores(logits, logits.softmax(-1), mask=torch.cat([_chosen(routing)[:, 0] >= 0 for routing in routings]))
    demand = torch.stack([routing.demand for routing in routings]).sum(0)
    return len(demand) * (demand * scores.mean(scores.values)).sum() / scores.num_real.clamp(min=1)
