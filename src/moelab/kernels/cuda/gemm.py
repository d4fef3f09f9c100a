"""csrc/gemm: the experts' kernels for Hopper, in the form of their twins in `reference.gemm`.

`torch.compile` sees only the operator of `moelab.ops` around them, so they need no fakes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moelab.kernels.cuda import tiles
from moelab.kernels.cuda.routing import Operator
from moelab.kernels.cuda.tiles import Tile
from moelab.kernels.interface import Product
from moelab.kernels.weight import Rows, Weight
from moelab.routing import Plan

_LIBRARY = torch.library.Library("moelab", "FRAGMENT")
_ACTIVATION = "str function, bool gated"
_SCHEDULE = "int cluster, bool ticketed"
FUNCTIONS = ("identity", "silu", "gelu", "relu", "relu2")  # those of activations.cuh


def _define(schema: str) -> Operator:
    return getattr(torch.ops.moelab, _LIBRARY.define(schema)).default


_matmul = _define(
    "matmul(Tensor source, Tensor weight, Tensor? tokens, Tensor offsets, Tensor? row_scales, "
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


def matmul(
    product: Product, source: Rows, weight: Weight, plan: Plan, *, gather: bool = False, keep: bool = False, tile: Tile
) -> tuple[Tensor, Tensor | None]:
    rows, tokens, activation = source.values, plan.tokens if gather else None, product.activation
    if gather and tile.copies_tokens:
        rows, tokens = rows.index_select(0, plan.tokens), None
    factors = rows, weight.values, tokens, plan.offsets, source.scales, weight.scales
    out, pre = _matmul(*factors, activation.function, activation.gated, keep, tile.narrow, *tile.schedule)
    return out, pre if keep else None


def combine(source: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
    return _combine(source, weights, plan.rows)


def activation_grad(
    product: Product, dy: Tensor, w2: Tensor, pre: Tensor, weights: Tensor, plan: Plan, *, keep: bool, tile: Tile
) -> tuple[Tensor, Tensor, Tensor | None]:
    operands, activation = (dy, w2.mT, pre, weights, plan.routes, plan.tokens, plan.offsets), product.activation
    d_pre, dots, weighted = _activation_grad(*operands, activation.function, activation.gated, keep, *tile.schedule)
    return d_pre, dots.sum(1).view(weights.shape), weighted if keep else None


def weight_grad(left: Tensor, right: Tensor, plan: Plan, *, gather_left: bool) -> Tensor:
    flat = _weight_grad(left, right, plan.tokens, plan.offsets, gather_left, *tiles.WEIGHT_GRAD)
    return flat.unflatten(0, (-1, left.shape[1]))


def decode(
    up: Product, x: Rows, w1: Weight, w2: Weight, experts: Tensor, weights: Tensor, to_rows: Callable[[Tensor], Rows]
) -> Tensor:
    """In 16 bits, by a matrix-vector product for each route."""
    function, gated = up.activation.function, up.activation.gated
    return _decode(x.values, w1.values, w2.values, experts, weights, w1.bias, w2.bias, function, gated)


def stream(
    up: Product, x: Rows, w1: Weight, w2: Weight, experts: Tensor, weights: Tensor, to_rows: Callable[[Tensor], Rows]
) -> Tensor:
    """`decode` with one reading of each expert's weights, and with rows in the routes' order."""
    function, gated = up.activation.function, up.activation.gated
    hidden, rows = _stream(x.values, w1.values, w1.bias, experts, x.scales, w1.scales, function, gated, True)
    hidden, scales = to_rows(hidden)
    outputs, _ = _stream(hidden, w2.values, w2.bias, experts, scales, w2.scales, "identity", False, False)
    return _combine(outputs, weights, rows)
