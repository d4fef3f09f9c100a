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


def _gathered(x: Tensor, plan: BlockedPlan, width: int, num_experts: int) -> tuple[Tensor, Tensor | None]:
    """`x` and the token of each row; or, where each is used `width` times and that pays, a sorted copy and None."""
    if width >= tiles.COPIED_WIDTH and plan.tokens.shape[0] >= tiles.COPIED_LOAD * num_experts:
        return x.index_select(0, plan.tokens), None
    return x, plan.tokens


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
    tokens = plan.tokens if gather else None
    if gather and not scales:
        source, tokens = _gathered(source, plan, weight.shape[1], weight.shape[0])
    factors = source, weight, tokens, plan.offsets, *(scales[:2] if scales else (None, None))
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
    if b1 is not None or not suit_product(x, w1, scales, activation.parts):
        return triton.up_project(x, w1, b1, plan, activation, keep=keep, scales=scales)
    hidden, pre = _row_matmul(x, w1, plan, True, scales, activation, keep)
    return hidden, pre if keep else None


def activation_grad(
    dy: Tensor, w2: Tensor, pre: Tensor, weights: Tensor, plan: BlockedPlan, activation: Activation, *, keep: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    if w2.stride(2) != 1 or not suit_product(dy, w2.mT) or not suit_rows(pre):
        return triton.activation_grad(dy, w2, pre, weights, plan, activation, keep=keep)
    schedule = tiles.choose(pre.shape[0], w2.shape[0]).schedule
    dy, tokens = _gathered(dy, plan, w2.shape[2], w2.shape[0])
    operands = dy, w2.mT, pre, weights, plan.routes, tokens, plan.offsets
    d_pre, dots, weighted = hopper.activation_grad(*operands, activation.function, activation.gated, keep, *schedule)
    return d_pre, dots.sum(1).view(weights.shape), weighted if keep else None


def weight_grad(left: Tensor, right: Tensor, plan: BlockedPlan, *, gather_left: bool) -> Tensor:
    if not suit_rows(left, right):
        return triton.weight_grad(left, right, plan, gather_left=gather_left)
    if gather_left:
        left, tokens = _gathered(left, plan, right.shape[1], len(plan.offsets) - 1)
    else:
        right, tokens = _gathered(right, plan, left.shape[1], len(plan.offsets) - 1)
    flat = hopper.weight_grad(left, right, tokens, plan.offsets, gather_left, *tiles.WEIGHT_GRAD)
    return flat.unflatten(0, (-1, left.shape[1]))


def decode(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: Activation,
) -> Tensor | None:
    """The whole output for a few tokens. None if they are too many, or the operands do not suit."""
    tokens, slots = experts.shape
    if tiles.KNOBS:
        rows, places = hopper.stream(x, w1, w2, experts, b1, b2, activation.function, activation.gated, tiles.KNOBS)
        return hopper.sum_rows(rows, weights, places)
    if tokens > tiles.DECODED_TOKENS or slots > tiles.DECODED_SLOTS or w2.shape[1] % 2:
        return None
    if not suit_rows(x, w1, w2, b1, b2):
        return None
    return hopper.decode(x, w1, w2, experts, weights, b1, b2, activation.function, activation.gated)
