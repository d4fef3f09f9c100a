"""The experts' matrix products, one expert at a time."""

from itertools import pairwise

import torch
from torch import Tensor

from moelab.kernels.interface import Product
from moelab.kernels.schemes import spread, spread_weight
from moelab.kernels.weight import Rows, Weight
from moelab.routing import Plan


def _spans(plan: Plan) -> dict[int, slice]:
    """The rows of each expert that has any."""
    return {expert: slice(*ends) for expert, ends in enumerate(pairwise(plan.offsets.tolist())) if ends[0] < ends[1]}


def _multiply(source: Rows, weight: Weight, plan: Plan, gather: bool, parts: int = 1) -> Tensor:
    """8-bit factors are multiplied as the float32 numbers that they stand for."""
    rows = source.values
    if source.scales is not None:
        rows = rows.float() * spread(source.scales, rows.shape[1])
    if gather:
        rows = rows.index_select(0, plan.tokens)
    out = rows.new_empty(len(rows), weight.values.shape[1])
    for expert, span in _spans(plan).items():
        matrix = weight.values[expert]
        if weight.scales is not None:
            matrix = matrix.float() * spread_weight(weight.scales[expert], matrix.shape, weight.blocked, parts)
        if weight.bias is None:
            torch.mm(rows[span], matrix.T, out=out[span])
        else:
            torch.addmm(weight.bias[expert].to(rows.dtype), rows[span], matrix.T, out=out[span])
    return out


def matmul(
    product: Product, source: Rows, weight: Weight, plan: Plan, *, gather: bool = False, keep: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The activation of each row times its expert's transposed weight, plus its bias; with `keep`, its argument too.

    `source` holds rows [R, M], or with `gather` tokens [T, M]. It has scales if the weight has.
    """
    pre = _multiply(source, weight, plan, gather, product.activation.parts)
    return product.activation(pre).to(product.dtype), pre.to(product.dtype) if keep else None


def combine(source: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
    """Sum each token's rows of `source` [R, N], times `weights` [T, K], slot by slot in fp32: [T, N]."""
    total = source.new_zeros(len(plan.rows), source.shape[1], dtype=torch.promote_types(source.dtype, torch.float32))
    for slot, rows in enumerate(plan.rows.unbind(1)):
        term = source.index_select(0, rows.clamp(min=0)).to(total.dtype)
        if weights is not None:
            term *= weights[:, slot, None]
        total += term.index_fill_(0, (rows < 0).nonzero()[:, 0], 0)
    return total.to(source.dtype)


def activation_grad(
    product: Product, dy: Tensor, w2: Tensor, pre: Tensor, weights: Tensor, plan: Plan, *, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Take the output gradient `dy` [T, O] back through `w2` [E, O, I] and the activation. `product` is w2ᵀ's.

    With G = dy·w2 and A = activation(pre) in each row, returns the gradient of `pre`, the gradient
    ⟨G, A⟩ of `weights` [T, K] and, with `keep`, the rows weight·A that w2's gradient needs.
    """
    grad = _multiply(Rows(dy), Weight(w2.mT), plan, gather=True)
    scale = weights.flatten().index_select(0, plan.routes)[:, None]
    hidden, d_pre = product.activation.backward(pre, (grad * scale).to(pre.dtype))
    dots = torch.linalg.vecdot(grad.to(weights.dtype), hidden.to(weights.dtype))
    d_weights = torch.where(plan.rows >= 0, dots[plan.rows], 0)
    return d_pre, d_weights, (hidden * scale).to(pre.dtype) if keep else None


def weight_grad(left: Tensor, right: Tensor, plan: Plan, *, gather_left: bool) -> Tensor:
    """Each expert's leftᵀ·right over its rows, exactly zero for an idle one: [E, M, N].

    One side holds tokens, [T, M] on the left or [T, N] on the right; the other holds rows.
    """
    if gather_left:
        left = left.index_select(0, plan.tokens)
    else:
        right = right.index_select(0, plan.tokens)
    out = left.new_zeros(len(plan.offsets) - 1, left.shape[1], right.shape[1])
    for expert, span in _spans(plan).items():
        torch.mm(left[span].T, right[span], out=out[expert])
    return out
