"""csrc/gemm: the experts' kernels for Hopper, in the form of their twins in `reference.gemm`.

`torch.compile` sees only the operator of `moelab.ops` around them, so they need no fakes.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from moelab.kernels.activations import IDENTITY, Activation
from moelab.kernels.cuda import tiles
from moelab.kernels.cuda.routing import Operator
from moelab.kernels.cuda.tiles import Schedule, Tile
from moelab.kernels.interface import BlockedPlan, Product
from moelab.kernels.weight import Rows, Weight

_LIBRARY = torch.library.Library("moelab", "FRAGMENT")
_ACTIVATION = "str function, int layout, float alpha, float limit, float shift"
_SCHEDULE = "int cluster, Tensor? counters"


def _define(schema: str) -> Operator:
    return getattr(torch.ops.moelab, _LIBRARY.define(schema)).default


_matmul = _define(
    "matmul(Tensor source, Tensor weight, Tensor? bias, Tensor? tokens, Tensor offsets, Tensor? row_scales, "
    f"Tensor? weight_scales, {_ACTIVATION}, bool keep, bool narrow, {_SCHEDULE}) -> (Tensor, Tensor)"
)
_activation_grad = _define(
    "activation_grad(Tensor dy, Tensor weight, Tensor pre, Tensor weights, Tensor routes, Tensor tokens, "
    f"Tensor offsets, {_ACTIVATION}, bool keep, {_SCHEDULE}) -> (Tensor, Tensor, Tensor)"
)
_weight_grad = _define(
    f"weight_grad(Tensor left, Tensor right, Tensor tokens, Tensor offsets, bool gather_left, {_SCHEDULE}) -> Tensor"
)
_combine = _define("combine(Tensor source, Tensor? weights, Tensor rows) -> Tensor")
_decode = _define(
    "decode(Tensor x, Tensor w1, Tensor w2, Tensor experts, Tensor weights, Tensor? b1, Tensor? b2, "
    f"{_ACTIVATION}) -> Tensor"
)
_stream = _define(
    "stream(Tensor source, Tensor weight, Tensor? bias, Tensor experts, Tensor? row_scales, Tensor? weight_scales, "
    f"{_ACTIVATION}, bool first) -> (Tensor, Tensor)"
)


@cache
def _described(activation: Activation) -> tuple[str, int, float, float, float]:
    """For `Activation` in activations.cuh."""
    layout = activation.gated + activation.interleaved
    return activation.function, layout, activation.alpha, activation.limit, activation.shift


def _scheduled(schedule: Schedule, plan: BlockedPlan) -> tuple[int, Tensor | None]:
    return schedule.cluster, plan.counters if schedule.ticketed else None


def matmul(
    product: Product,
    source: Rows,
    weight: Weight,
    plan: BlockedPlan,
    *,
    gather: bool = False,
    keep: bool = False,
    tile: Tile,
) -> tuple[Tensor, Tensor | None]:
    rows, tokens = source.values, plan.tokens if gather else None
    if gather and tile.copies_tokens:
        rows, tokens = rows.index_select(0, plan.tokens), None
    factors = rows, weight.values, weight.bias, tokens, plan.offsets, source.scales, weight.scales
    out, pre = _matmul(*factors, *_described(product.activation), keep, tile.narrow, *_scheduled(tile.schedule, plan))
    return out, pre if keep else None


def combine(source: Tensor, weights: Tensor | None, plan: BlockedPlan) -> Tensor:
    return _combine(source, weights, plan.rows)


def activation_grad(
    product: Product, dy: Tensor, w2: Tensor, pre: Tensor, weights: Tensor, plan: BlockedPlan, *, keep: bool, tile: Tile
) -> tuple[Tensor, Tensor, Tensor | None]:
    operands = dy, w2.mT, pre, weights, plan.routes, plan.tokens, plan.offsets, *_described(product.activation)
    d_pre, dots, weighted = _activation_grad(*operands, keep, *_scheduled(tile.schedule, plan))
    return d_pre, dots.sum(1).view(weights.shape), weighted if keep else None


def weight_grad(left: Tensor, right: Tensor, plan: BlockedPlan, *, gather_left: bool) -> Tensor:
    flat = _weight_grad(left, right, plan.tokens, plan.offsets, gather_left, *_scheduled(tiles.WEIGHT_GRAD, plan))
    return flat.view(-1, left.shape[1], right.shape[1])


def decode(
    up: Product, x: Rows, w1: Weight, w2: Weight, experts: Tensor, weights: Tensor, to_rows: Callable[[Tensor], Rows]
) -> Tensor:
    """In 16 bits, by a matrix-vector product for each route."""
    return _decode(x.values, w1.values, w2.values, experts, weights, w1.bias, w2.bias, *_described(up.activation))


def stream(
    up: Product, x: Rows, w1: Weight, w2: Weight, experts: Tensor, weights: Tensor, to_rows: Callable[[Tensor], Rows]
) -> Tensor:
    """`decode` with one reading of each expert's weights, and with rows in the routes' order."""
    hidden, rows = _stream(x.values, w1.values, w1.bias, experts, x.scales, w1.scales, *_described(up.activation), True)
    hidden, scales = to_rows(hidden)
    outputs, _ = _stream(hidden, w2.values, w2.bias, experts, scales, w2.scales, *_described(IDENTITY), False)
    return _combine(outputs, weights, rows)
