"""`Gate` runs the five stages and owns what they share: checks, precision, padding and state."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from moelab.checks import check_batch, check_count, check_ids
from moelab.gates.balance import Loss
from moelab.gates.counting import Counter, counting
from moelab.gates.fusion import route_fused, takes_any_float
from moelab.gates.ids import tally
from moelab.gates.properties import drops, unwrapped
from moelab.gates.ranks import Ranks
from moelab.gates.score import Score, Scores
from moelab.gates.state import follow_optimizers
from moelab.ops.backends import check_backend
from moelab.ops.ids import checked_ids
from moelab.ops.router import count
from moelab.routing import Routing, counts_in_aux_loss, unpadded


class _Choice(NamedTuple):
    """Fields of `Routing`, where `served` is `experts`."""

    chosen: Tensor
    served: Tensor
    max_routes: int | None = None
    skipped: Tensor | None = None


class Gate(nn.Module):
    """Routes tokens in fp32: score, select, capacity, weigh, balance.

    Args:
        score: tokens → `Scores`.
        select: (scores, bias) → ids.
        capacity: (scores, ids) → ids, applied in order. With none the gate is dropless.
        weigh: (scores, ids before capacity, ids after) → weights.
        losses: (scores, routing) → scalar.
        update: (bias, the step's demand) → bias, applied after each optimiser step.
        weigh_inputs: whether the weights multiply the experts' inputs instead of their outputs.
        identity_experts: how many of the last scored experts return the token unchanged. The stages
            see them as experts; `num_experts` and the routing leave them out.
        lacks: properties for `moelab.check_gate` to report and not to fail: names, or a reason for each.
        backend: as the layer's. With the CUDA extension, built-in stages run its kernels; otherwise all is torch.

    Attributes:
        balance_bias: fp32 [E], added to the scores for selection only.
        pool: the ranks whose batches are one to the losses in training. `parallel.shard_experts` sets it.
        adapted: whether PEFT has wrapped the model. The state then moves only while the gate's parameters train.
    """

    balance_bias: Tensor
    adapted = False

    def __init__(
        self,
        *,
        score: Score,
        select: Callable[[Scores, Tensor], Tensor],
        capacity: Sequence[nn.Module] = (),
        weigh: Callable[[Scores, Tensor, Tensor], Tensor],
        losses: Sequence[Loss] = (),
        update: Callable[[Tensor, Tensor], Tensor] | None = None,
        weigh_inputs: bool = False,
        identity_experts: int = 0,
        lacks: Collection[str] = (),
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_count("identity_experts", identity_experts, minimum=0, maximum=score.num_experts - 1)
        self.dim, self.num_experts = score.dim, score.num_experts - identity_experts
        self.weigh_inputs, self.identity_experts, self.lacks = weigh_inputs, identity_experts, lacks
        check_backend(backend)
        self.backend, self.pool = backend, Ranks(1)
        self.score, self.select = score, select
        self.capacity = nn.ModuleList(capacity)
        self.weigh = weigh
        self.losses = nn.ModuleDict({loss.name: loss for loss in losses})
        self.update = update
        if len(self.losses) < len(losses):
            raise ValueError(f"each loss needs a name of its own, got {[loss.name for loss in losses]}")
        self.register_buffer("balance_bias", torch.zeros(score.num_experts, dtype=torch.float32))
        self.counter = Counter(score.num_experts)
        self._anchor = torch.empty(0, device="cpu", requires_grad=True)
        follow_optimizers(self, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        follow_optimizers(self, self)

    @property
    def pending_demand(self) -> Tensor:
        """int64 [E], the demand counted since the last update, if the gate has one."""
        return self.counter.total

    @property
    def _scored(self) -> int:
        return self.num_experts + self.identity_experts

    def reset_parameters(self) -> None:
        self.balance_bias.zero_()
        self.counter.reset_parameters()

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        token_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        replay: Routing | Tensor | None = None,
    ) -> Routing:
        """Route `x` [..., D], whose last leading dimension is the sequence.

        `mask` [...] is True for real tokens, and `token_ids` [...] are for gates that hash them.
        Where `position_ids` [...] fall back, a new document begins, which is a sequence of its own to the losses.
        `replay`, an earlier routing or ids [T, K], stands in for the select and capacity stages.
        """
        with _full_precision(x):
            tokens = self._flatten("x", x, self.dim, mask)
            scores = self.score(tokens if takes_any_float(self.score) else _widened(tokens))
            return self._decide(_of_batch(scores, x, mask, token_ids, position_ids, self.backend), replay)

    def route(
        self,
        logits: Tensor,
        mask: Tensor | None = None,
        *,
        token_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        replay: Routing | Tensor | None = None,
    ) -> Routing:
        """As `forward`, from given `logits` [..., E]."""
        with _full_precision(logits):
            rows = self._flatten("logits", logits, self._scored, mask)
            scores = unwrapped(self.score).from_logits(_widened(rows))
            return self._decide(_of_batch(scores, logits, mask, token_ids, position_ids, self.backend), replay)

    def expert_capacity(self, num_tokens: int) -> int | None:
        """The most routes that an expert serves of `num_tokens` real tokens in this mode; None if there is no limit."""
        return self._bound("expert_capacity", num_tokens)

    def _bound(self, name: str, num_tokens: int) -> int | None:
        """What the last stage declares. An earlier one's bound would not do: a stage may move routes, or add some."""
        stage = self.capacity[-1] if len(self.capacity) else self.select
        return getattr(stage, name)(num_tokens, self._scored) if hasattr(stage, name) else None

    def _flatten(self, name: str, batch: Tensor, width: int, mask: Tensor | None) -> Tensor:
        """Checked rows [T, width]."""
        check_batch(name, batch, width, mask, self.balance_bias.device)
        return unpadded(batch, mask).reshape(-1, width)

    def _decide(self, scores: Scores, replay: Routing | Tensor | None) -> Routing:
        if self.training and self.pool.size > 1:
            scores = replace(scores, pool=self.pool.group)
        (chosen, served, max_routes, skipped), weights = self._routes(scores, replay)
        demand = count(chosen.flatten(), self._scored, self.backend)
        routing = Routing(
            served,
            weights,
            scores.logits,
            demand,
            {},
            chosen=chosen,
            max_routes=max_routes,
            weigh_inputs=self.weigh_inputs,
            skipped=skipped,
        )
        losses: dict[str, Any] = dict(self.losses.items())
        routing = replace(
            routing,
            losses={name: loss(scores, routing) for name, loss in losses.items()},
            coefficients={name: _frozen(loss.weight) for name, loss in losses.items()},
        )
        if self.update is not None:
            scores.count(self.counter, demand)
        if scores.counted and self.training and torch.is_grad_enabled():
            routing = self._counted(routing, scores.counted)
        return self._identity_apart(routing) if self.identity_experts else routing

    def _routes(self, scores: Scores, replay: Routing | Tensor | None) -> tuple[_Choice, Tensor]:
        """The choice, and its weights."""
        if fused := route_fused(self, scores, replays=replay is not None):
            return _Choice(fused[0], fused[0]), fused[1]
        chosen, served, bound, skipped = self._choose(scores) if replay is None else _replayed(scores, replay)
        if self.identity_experts:  # they cost nothing, so no capacity drops them
            served = torch.where(chosen >= self.num_experts, chosen, served)
        return _Choice(chosen, served, bound, skipped), torch.where(served >= 0, self.weigh(scores, chosen, served), 0)

    def _choose(self, scores: Scores) -> _Choice:
        chosen = served = _checked("the select stage's ids", self.select(scores, self.balance_bias), scores)
        (num_tokens, num_experts), skipped = scores.values.shape, None
        for stage in self.capacity:
            offered, served = served, _checked("a capacity stage's ids", stage(scores, served), scores)
            if not drops(stage):
                left_out = (tally(offered, num_experts) - tally(served, num_experts)).clamp(min=0)
                skipped = left_out if skipped is None else skipped + left_out
        each = self.expert_capacity(num_tokens)
        bound = self._bound("max_routes", num_tokens) if each is None else each * self.num_experts
        return _Choice(chosen, served, bound, skipped)

    def _counted(self, routing: Routing, counted: list[tuple[Counter, Tensor]]) -> Routing:
        """`routing`, such that a backward pass through its weights or its `aux_loss` adds to the counters."""
        used = [name for name, factor in routing.coefficients.items() if counts_in_aux_loss(factor)]
        values = (routing.weights, *(routing.losses[name] for name in used))
        for counter, amount in counted:
            values = counting(self._anchor, counter.on(amount.device), amount, values)
        return replace(
            routing, weights=values[0], losses={**routing.losses, **dict(zip(used, values[1:], strict=True))}
        )

    def _identity_apart(self, routing: Routing) -> Routing:
        is_identity = routing.experts >= self.num_experts
        return replace(
            routing,
            experts=routing.experts.masked_fill(is_identity, -1),
            weights=routing.weights.masked_fill(is_identity, 0),
            demand=routing.demand[: self.num_experts],
            identity_weight=routing.weights.masked_fill(~is_identity, 0).sum(1),
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Let the state follow a move but not a cast: in bf16, a bias of 0.5 no longer feels 0.001."""
        before = [(module, *named) for module in self.modules() for named in module.named_buffers(recurse=False)]
        super()._apply(fn, recurse)
        for module, name, buffer in before:
            if (after := getattr(module, name)).dtype != buffer.dtype:
                setattr(module, name, buffer.to(after.device))
        return self


def _full_precision(tensor: Tensor) -> AbstractContextManager[Any]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _frozen(weight: float | Tensor) -> float | Tensor:
    return weight.clone() if isinstance(weight, Tensor) else weight  # an update changes a tensor in place


def _of_batch(
    scores: Scores, batch: Tensor, mask: Tensor | None, token_ids: Tensor | None, positions: Tensor | None, backend: str
) -> Scores:
    def by_token(name: str, ids: Tensor | None) -> Tensor | None:
        if ids is None:
            return None
        check_ids(name, ids)
        if ids.shape != batch.shape[:-1] or ids.device != batch.device:
            wanted, given = f"{list(batch.shape[:-1])} on {batch.device}", f"{list(ids.shape)} on {ids.device}"
            raise ValueError(f"{name} must be {wanted}, got {given}")
        return unpadded(ids[..., None].long(), mask).flatten()

    *outer, length = batch.shape[:-1] or (1,)
    return replace(
        scores,
        mask=None if mask is None else mask.flatten(),
        sequences=(math.prod(outer), length),
        token_ids=by_token("token_ids", token_ids),
        position_ids=by_token("position_ids", positions),
        backend=backend,
    )


def _replayed(scores: Scores, replay: Routing | Tensor) -> _Choice:
    if not isinstance(replay, Routing):
        ids = _checked("replay", replay, scores)
        return _Choice(ids, ids)
    served = _checked("replay.experts", replay.experts, scores)
    chosen = served if replay.chosen is None else _checked("replay.chosen", replay.chosen, scores)
    return _Choice(chosen, served, replay.max_routes, replay.skipped)


def _checked(name: str, ids: Tensor, scores: Scores) -> Tensor:
    """Contiguous int64 `ids` [T, K], with -1 for a masked token. An id outside [-1, E) is an error."""
    (num_tokens, num_experts), device = scores.values.shape, scores.values.device
    check_ids(name, ids)
    if ids.dim() != 2 or ids.shape[0] != num_tokens or ids.shape[1] < 1 or ids.device != device:
        raise ValueError(f"{name} must be [{num_tokens}, K] on {device}, got {list(ids.shape)} on {ids.device}")
    return checked_ids(name, scores.real(ids.long(), fill=-1), num_experts)
