"""The forward and backward passes of `fused_moe`, registered as torch operators.

Between the two only the inputs and the pre-activation are kept. The backward pass sorts the routes
again, which costs microseconds, and repeats no matrix product. Plain calls go round the operators:
forward to save the host's time, and backward to free the pre-activation, which as an operator's
argument would live until the operator returns.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from moelab.kernels.activations import ACTIVATIONS
from moelab.ops import twins
from moelab.ops.backends import load_kernels, running_on
from moelab.ops.ids import checked_ids
from moelab.ops.operands import check_routes
from moelab.ops.plain import is_plain, is_watched, register_autograd

_INPUTS = ("x", "w1", "w2", "experts", "weights", "b1", "b2")


def compute_output(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: str,
    backend: str,
    num_rows: int,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output [T, O] and, with `keep`, the pre-activation's `num_rows` rows."""
    device = x.device
    kernels = load_kernels(backend, device, x.dtype)
    if num_rows == 0:
        checked_ids("expert ids", experts, w1.shape[0])
        return x.new_zeros(x.shape[0], w2.shape[1]), x.new_empty(0, w1.shape[1]) if keep else None
    decodes = not keep and num_rows == experts.numel()
    if decodes and (y := kernels.decode(x, w1, w2, experts, weights, b1, b2, ACTIVATIONS[activation])) is not None:
        return y, None
    with running_on(device):
        plan = kernels.make_plan(experts, w1.shape[0], num_rows)
        hidden, pre = kernels.up_project(x, w1, b1, plan, ACTIVATIONS[activation], keep=keep)
        rows = kernels.matmul(hidden, w2, b2, plan)
        del hidden
        return kernels.combine(rows, weights, plan), pre


def twin(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: str,
    num_rows: int,
) -> Tensor:
    hidden = ACTIVATIONS[activation](twins.to_rows(x, w1, b1, experts, num_rows))
    return twins.to_tokens(hidden, w2, b2, weights, experts, num_rows)


@torch.library.custom_op("moelab::fused_moe", mutates_args=())
def forward(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: str,
    backend: str,
    num_rows: int,
    keep: bool,
) -> tuple[Tensor, Tensor]:
    """`compute_output`, with a pre-activation of no rows in place of None."""
    check_routes(experts)
    y, pre = compute_output(x, w1, w2, experts, weights, b1, b2, activation, backend, num_rows, keep)
    return y, x.new_empty(0, w1.shape[1]) if pre is None else pre


@forward.register_fake
def _(x: Tensor, w1: Tensor, w2: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    num_rows, keep = rest[-2:]
    return x.new_empty(x.shape[0], w2.shape[1]), x.new_empty(num_rows if keep else 0, w1.shape[1])


def _compute_grads(dy: Tensor, saved: list[Any], activation: str, backend: str, needed: list[bool]) -> list[Tensor]:
    """The gradients of the inputs marked in `needed`, in order. The others' kernels do not run.

    `saved` is the pre-activation and the inputs. It is emptied, so that the caller does not keep the former alive.
    """
    pre, x, w1, w2, experts, weights, b1, b2 = saved
    saved.clear()
    if pre.shape[0] == 0:
        return [like.zero_() for like in _unwritten(dy, pre, x, w1, w2, experts, weights, b1, b2, needed)]
    kernels = load_kernels(backend, x.device, x.dtype)
    wanted = [name for name, need in zip(_INPUTS, needed, strict=True) if need]
    grads = {}
    with running_on(x.device):
        plan = kernels.make_plan(experts, w1.shape[0], pre.shape[0])
        if wanted != ["b2"]:
            d_pre, grads["weights"], weighted = kernels.activation_grad(
                dy, w2, pre, weights, plan, ACTIVATIONS[activation], keep="w2" in wanted
            )
            del pre
            if "w2" in wanted:
                grads["w2"] = kernels.weight_grad(dy, weighted, plan, gather_left=True)
            del weighted
        if "x" in wanted:
            grads["x"] = kernels.combine(kernels.matmul(d_pre, w1.mT, None, plan), None, plan)
        if "w1" in wanted:
            grads["w1"] = kernels.weight_grad(d_pre, x, plan, gather_left=False)
        # A bias is a weight whose input is always 1, so the same kernels serve.
        if "b1" in wanted:
            grads["b1"] = kernels.weight_grad(d_pre, x.new_ones(x.shape[0], 1), plan, gather_left=False)[..., 0]
        if "b2" in wanted:
            scales = weights.view(-1, 1).index_select(0, plan.routes).to(dy.dtype)
            grads["b2"] = kernels.weight_grad(dy, scales, plan, gather_left=True)[..., 0]
        if "weights" in wanted and b2 is not None:
            dots = kernels.matmul(dy, b2[:, None], None, plan, gather=True)[:, 0]
            grads["weights"] += torch.where(plan.rows >= 0, dots[plan.rows], 0)
    return [grads[name] for name in wanted]


@torch.library.custom_op("moelab::fused_moe_backward", mutates_args=())
def backward(
    dy: Tensor,
    pre: Tensor,
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: str,
    backend: str,
    needed: list[bool],
) -> list[Tensor]:
    return _compute_grads(dy, [pre, x, w1, w2, experts, weights, b1, b2], activation, backend, needed)


@backward.register_fake
def _unwritten(dy: Tensor, pre: Tensor, *rest: Any) -> list[Tensor]:
    inputs, needed = rest[: len(_INPUTS)], rest[-1]
    return [tensor.new_empty(tensor.shape) for tensor, need in zip(inputs, needed, strict=True) if need]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.activation, ctx.backend, _, _ = inputs
    ctx.save_for_backward(output[1], *tensors)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would fill a whole pre-activation with zeros


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    needed = list(ctx.needs_input_grad[: len(_INPUTS)])
    dy, saved = dy.contiguous(), list(ctx.saved_tensors)
    if is_watched(dy):
        visible = partial(twin, activation=ctx.activation, num_rows=saved[0].shape[0])
        grads = iter(twins.grads(visible, saved[1:], needed, dy))
    elif is_plain(dy, *saved):
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained
        grads = iter(_compute_grads(dy, saved, ctx.activation, ctx.backend, needed))
    else:
        grads = iter(backward(dy, *saved, ctx.activation, ctx.backend, needed))
    return tuple(next(grads) if need else None for need in ctx.needs_input_grad)


plain_forward = register_autograd(forward, compute_output, _save, _differentiate)
