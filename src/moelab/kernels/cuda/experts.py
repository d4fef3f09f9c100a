"""The experts' matrix products. Hopper's round a sum before they finish it, so a bias is left to Triton's."""

from torch import Tensor

from moelab.kernels import triton
from moelab.kernels.activations import Activation
from moelab.kernels.cuda import tiles
from moelab.kernels.cuda.operands import suit_product, suit_rows
from moelab.kernels.extension import hopper
from moelab.kernels.schemes import Scales
from moelab.kernels.triton.plan import BlockedPlan

_IDENTITY = Activation("identity", gated=False)


def _row_matmul(
    source: Tensor,
    weight: Tensor,
    plan: BlockedPlan,
    gather: bool,
    scales: Scales | None,
    activation: Activation = _IDENTITY,
    keep: bool = False,
) -> tuple[Tensor, Tensor]:
    narrow, schedule = tiles.choose(plan.routes.shape[0], weight.shape[0])
    factors = source, weight, plan.tokens if gather else None, plan.offsets, *(scales[:2] if scales else (None, None))
    return hopper.row_matmul(*factors, activation.function, activation.gated, keep, narrow, *schedule)


def matmul(
    source: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    plan: BlockedPlan,
    *,
    gather: bool = False,
    scales: Scales | None = None,
) -> Tensor:
    if bias is not None or not suit_product(source, weight, scales):
        return triton.matmul(source, weight, bias, plan, gather=gather, scales=scales)
    return _row_matmul(source, weight, plan, gather, scales)[0]


def up_project(
    x: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    plan: BlockedPlan,
    activation: Activation,
    *,
    keep: bool,
    scales: Scales | None = None,
) -> tuple[Tensor, Tensor | None]:
    if (
        b1 is not None
        or activation.function not in hopper.FUNCTIONS
        or not suit_product(x, w1, scales, activation.parts)
    ):
        return triton.up_project(x, w1, b1, plan, activation, keep=keep, scales=scales)
    copied = scales is None and tiles.copies_tokens(plan.tokens.shape[0], *w1.shape[:2])
    source = x.index_select(0, plan.tokens) if copied else x
    hidden, pre = _row_matmul(source, w1, plan, not copied, scales, activation, keep)
    return hidden, pre if keep else None


def activation_grad(
    dy: Tensor, w2: Tensor, pre: Tensor, weights: Tensor, plan: BlockedPlan, activation: Activation, *, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    known = activation.function in hopper.FUNCTIONS
    if not (known and w2.stride(2) == 1 and suit_product(dy, w2.mT) and suit_rows(pre)):
        return triton.activation_grad(dy, w2, pre, weights, plan, activation, keep=keep)
    schedule = tiles.choose(pre.shape[0], w2.shape[0]).schedule
    operands = dy, w2.mT, pre, weights, plan.routes, plan.tokens, plan.offsets
    d_pre, dots, weighted = hopper.activation_grad(*operands, activation.function, activation.gated, keep, *schedule)
    return d_pre, dots.sum(1).view(weights.shape), weighted if keep else None


def weight_grad(left: Tensor, right: Tensor, plan: BlockedPlan, *, gather_left: bool) -> Tensor:
    if not suit_rows(left, right):
        return triton.weight_grad(left, right, plan, gather_left=gather_left)
    flat = hopper.weight_grad(left, right, plan.tokens, plan.offsets, gather_left, *tiles.WEIGHT_GRAD)
    return flat.unflatten(0, (-1, left.shape[1]))
