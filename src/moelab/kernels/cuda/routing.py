"""csrc/routing: each operator's schema, its twin for the CPU, and its fake for `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moelab.kernels.interface import BlockedPlan, block_height
from moelab.kernels.reference import assignment, balancing, indices, plan, router
from moelab.routing import Topology

_LIBRARY = torch.library.Library("moelab", "FRAGMENT")
_SIX = "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
_SELECTION = "int top_k, int num_groups, int top_groups, int group_k, bool by_logit"
_WEIGHING = "str score, bool renormalize, float scale"
_ROUTE = f"Tensor logits, Tensor? bias, Tensor? mask, {_SELECTION}, {_WEIGHING}"
Operator = Callable[..., Any]


def too_many(num_experts: int) -> str | None:
    """The limit of the plan, the router, pruning and BASE; and of SWIPE's ranks."""
    return "it takes at most 1024 experts" if num_experts > 1024 else None


def _operator(twin: Operator, schema: str) -> Callable[[Operator], Operator]:
    """Turn a fake into the operator that has its name."""

    def define(fake: Operator) -> Operator:
        name = _LIBRARY.define(fake.__name__ + schema, tags=[torch.Tag.pt2_compliant_tag])
        _LIBRARY.impl(name, twin, "CPU")
        torch.library.register_fake(f"moelab::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.moelab, name).default

    return define


def _ints(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.int32)


@_operator(indices.histogram, "(Tensor ids, SymInt num_bins) -> Tensor")
def histogram(ids: Tensor, num_bins: int) -> Tensor:
    return _ints(ids, ids.shape[0], num_bins)


@_operator(indices.scan, "(Tensor counts, bool exclusive) -> Tensor")
def scan(counts: Tensor, exclusive: bool) -> Tensor:
    return counts.new_empty(counts.shape)


@_operator(indices.sort, "(Tensor keys, int bits) -> (Tensor, Tensor)")
def sort(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    return keys.new_empty(keys.shape), _ints(keys, *keys.shape)


@_operator(indices.replicate, "(Tensor values, Tensor ends, SymInt width) -> Tensor")
def replicate(values: Tensor, ends: Tensor, width: int) -> Tensor:
    return values.new_empty(values.shape[0], width)


@_operator(indices.sum_bins, "(Tensor values, Tensor ends) -> Tensor")
def sum_bins(values: Tensor, ends: Tensor) -> Tensor:
    return values.new_empty(values.shape[0], ends.shape[0])


@_operator(indices.topology, f"(Tensor ends, int block, SymInt height, SymInt width) -> {_SIX}")
def topology(ends: Tensor, block: int, height: int, width: int) -> tuple[Tensor, ...]:
    return tuple(Topology.empty(ends, height, width))


@_operator(plan.blocked_plan, f"(Tensor experts, SymInt num_experts, SymInt num_rows, int height) -> {_SIX}")
def blocked_plan(experts: Tensor, num_experts: int, num_rows: int, height: int) -> tuple[Tensor, ...]:
    bound = min(num_rows, num_rows // height + num_experts)
    shapes = (num_rows,), (num_rows,), experts.shape, (num_experts + 1,), (bound, 3), (3,)
    return tuple(_ints(experts, *shape) for shape in shapes)


def make_plan(experts: Tensor, num_experts: int, num_rows: int) -> BlockedPlan:
    return BlockedPlan(*blocked_plan(experts, num_experts, num_rows, block_height(num_rows, num_experts)))


@_operator(router.route, f"({_ROUTE}) -> (Tensor, Tensor)")
def route(logits: Tensor, bias: Tensor | None, mask: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, Tensor]:
    return logits.new_empty(logits.shape[0], top_k, dtype=torch.int64), logits.new_empty(logits.shape[0], top_k)


@_operator(router.gate, f"({_ROUTE}, str counted, SymInt sequences) -> {_SIX}")
def gate(logits: Tensor, bias: Tensor | None, mask: Tensor | None, top_k: int, *rest: Any) -> tuple[Tensor, ...]:
    (num_tokens, num_experts), new = logits.shape, logits.new_empty
    routes = new(num_tokens, top_k, dtype=torch.int64), new(num_tokens, top_k), new(num_experts, dtype=torch.int64)
    return *routes, new(()), new(()), new(num_tokens * top_k + rest[-1] * num_experts + 2)


@_operator(
    router.gate_grad,
    "(Tensor? d_weights, Tensor? d_balance, Tensor? d_z, Tensor logits, Tensor notes, "
    f"int top_k, {_WEIGHING}, SymInt sequences) -> Tensor",
)
def gate_grad(
    d_weights: Tensor | None, d_balance: Tensor | None, d_z: Tensor | None, logits: Tensor, *rest: Any
) -> Tensor:
    return logits.new_empty(logits.shape)


@_operator(balancing.prune, "(Tensor ids, Tensor limits, Tensor? order) -> Tensor")
def prune(ids: Tensor, limits: Tensor, order: Tensor | None) -> Tensor:
    return ids.new_empty(ids.shape)


@_operator(
    balancing.swipe,
    "(Tensor ids, Tensor room, Tensor lower, Tensor total, int experts_each, int local_expert) -> (Tensor, Tensor)",
)
def swipe(ids: Tensor, room: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return ids.new_empty(ids.shape), room.new_empty(room.shape)


@_operator(assignment.prices, "(Tensor gains, Tensor shares, int rounds) -> Tensor")
def prices(gains: Tensor, shares: Tensor, rounds: int) -> Tensor:
    return gains.new_empty(gains.shape[0])


@_operator(assignment.auction, "(Tensor gains, Tensor real, Tensor limit, int rounds) -> Tensor")
def auction(gains: Tensor, real: Tensor, limit: Tensor, rounds: int) -> Tensor:
    return _ints(gains, gains.shape[0])
