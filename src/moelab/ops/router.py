"""The gates' kernels: the extension's where it has one, and else their torch twins. The gates check the arguments."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.kernels.cuda import routing
from moelab.kernels.reference import assignment, balancing, indices, router
from moelab.ops.plain import is_watched
from moelab.ops.select import choose_routing, takes_extension


class Selection(NamedTuple):
    """Which experts a token takes. `reference.router` explains the fields of this and of `Weighing`."""

    top_k: int
    num_groups: int = 1
    top_groups: int = 1
    group_k: int = 1
    by_logit: bool = False


class Weighing(NamedTuple):
    score: str = "identity"
    renormalize: bool = False
    scale: float = 1.0


def _obstacle(values: Tensor, num_experts: int) -> str | None:
    return routing.too_many(num_experts) or (None if values.dtype == torch.float32 else "it takes only float32 scores")


def fuses(logits: Tensor, bias: Tensor | None, selection: Selection, backend: str, step: str = "route") -> bool:
    """Whether `route` is one launch."""
    obstacle = _obstacle(logits, logits.shape[1])
    if selection.group_k > 2:
        obstacle = "it ranks a group by its best one or two"
    # A stage of the user's may pass a bias of its own, which torch would broadcast, promote or refuse.
    if bias is not None and not (
        bias.dtype == logits.dtype and bias.device == logits.device and bias.shape == logits.shape[1:]
    ):
        obstacle = "the bias must be float32 [E], on the device of the scores"
    return takes_extension(step, backend, logits.device, obstacle)


def route(
    logits: Tensor, bias: Tensor | None, mask: Tensor | None, selection: Selection, weighing: Weighing, backend: str
) -> tuple[Tensor, Tensor]:
    """Ids and weights [T, K] for `logits` [T, E], differentiable in the logits."""
    if not fuses(logits, bias, selection, backend):
        return router.route(logits, bias, mask, *selection, *weighing)
    if torch.is_grad_enabled() and logits.requires_grad:
        experts, weights = _Route.apply(logits, bias, mask, selection, weighing)
        return experts.clone(), weights.clone()  # the caller may edit them, and the backward pass reads them
    return routing.route(logits, bias, mask, *selection, *weighing)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, mask: Tensor | None, selection: Selection, weighing: Weighing
    ) -> tuple[Tensor, Tensor]:
        experts, weights = routing.route(logits, bias, mask, *selection, *weighing)
        ctx.save_for_backward(logits, experts, weights)
        ctx.mark_non_differentiable(experts)
        ctx.weighing = weighing
        return experts, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor, d_weights: Tensor) -> tuple[Tensor | None, ...]:
        kernels = router if is_watched(d_weights) else routing  # autograd can see through the twin
        return kernels.route_grad(d_weights, *ctx.saved_tensors, *ctx.weighing), None, None, None, None


def select(values: Tensor, bias: Tensor | None, selection: Selection, backend: str) -> Tensor:
    """The ids [T, K] of `route`, for `values` [T, E] that are scores already."""
    values = values.detach()
    if fuses(values, bias, selection, backend, "select"):
        return routing.route(values, None if bias is None else bias.detach(), None, *selection, *Weighing())[0]
    return router.select(values if bias is None else values + bias, *selection[:4])


def count(ids: Tensor, num_experts: int, backend: str) -> Tensor:
    """How many of `ids` [N], or of each row of `ids` [B, N], name each expert: int64 [E] or [B, E]."""
    histogram = choose_routing(indices.histogram, backend, ids.device)
    counts = histogram(ids[None] if ids.dim() == 1 else ids, num_experts).long()
    return counts[0] if ids.dim() == 1 else counts


def prune(ids: Tensor, limits: Tensor, order: Tensor | None, backend: str) -> Tensor:
    return choose_routing(balancing.prune, backend, ids.device, routing.too_many(limits.shape[0]))(ids, limits, order)


def swipe(
    ids: Tensor, room: Tensor, lower: Tensor, total: Tensor, experts_each: int, local_expert: int, backend: str
) -> tuple[Tensor, Tensor]:
    kernel = choose_routing(balancing.swipe, backend, ids.device, routing.too_many(len(room)))
    return kernel(ids, room, lower, total, experts_each, local_expert)


def prices(gains: Tensor, shares: Tensor, rounds: int, backend: str) -> Tensor:
    kernel = choose_routing(assignment.prices, backend, gains.device, _obstacle(gains, gains.shape[0]))
    return kernel(gains, shares, rounds)


def auction(gains: Tensor, real: Tensor, limit: Tensor, rounds: int, backend: str) -> Tensor:
    kernel = choose_routing(assignment.auction, backend, gains.device, _obstacle(gains, gains.shape[1]))
    return kernel(gains, real, limit, rounds)
