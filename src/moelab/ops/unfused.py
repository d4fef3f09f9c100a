"""The two halves of `fused_moe` apart, for experts that do something of their own between them.

Between the halves the T·K routes are rows in the order of `Plan`. Each pass sorts the routes again, as those of
`fused_moe` do, so the order needs no carrying.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_tensor
from moelab.ops import twins
from moelab.ops.backends import check_backend, load_kernels, running_on
from moelab.ops.operands import check_kinds, in_one_dtype
from moelab.ops.plain import is_plain, is_transformed, is_watched, register_autograd, wants_grad


def unfused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    activation: Callable[[Tensor], Tensor],
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
    backend: str = "auto",
) -> Tensor:
    """`fused_moe` with `w1` [E, N, D] and any `activation` from rows [R, N] to [R, I] that treats each row alone.

    `finish` maps the experts' outputs [R, O] and their ids [R] to what is weighted and summed. For an empty slot, both
    functions get a row of zeros, `finish` with id 0, and what they make of it is dropped.
    """
    check_backend(backend)
    _check(x, w1, w2, experts, weights, b1, b2)
    x, w1, w2, b1, b2 = in_one_dtype(x, w1, w2, b1, b2)
    experts, weights = experts.contiguous(), weights.to(torch.promote_types(x.dtype, torch.float32)).contiguous()
    hidden = activation(_to_rows(x.contiguous(), w1, b1, experts, backend=backend))
    if hidden.shape != (shape := (experts.numel(), w2.shape[2])):
        raise ValueError(f"the activation must give [R, I] = {list(shape)}, got {list(hidden.shape)}")
    hidden = hidden.to(x.dtype).contiguous()
    if finish is None:
        return _to_tokens(hidden, w2, b2, weights, experts, backend=backend)

    # As tokens of their own, the routes sort into the same rows.
    ids, filled = experts.view(-1, 1), experts >= 0
    outputs = _to_tokens(hidden, w2, b2, torch.ones_like(weights).view(-1, 1), ids, backend=backend)
    outputs = finish(outputs, torch.where(filled, experts, 0).flatten()).unflatten(0, experts.shape)
    terms = torch.where(filled[..., None], outputs, 0) * torch.where(filled, weights, 0)[..., None]
    return terms.sum(1).to(x.dtype)


def _check(
    x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor, b1: Tensor | None, b2: Tensor | None
) -> None:
    named = {"x": x, "w1": w1, "w2": w2, "experts": experts, "weights": weights, "b1": b1, "b2": b2}
    given = {name: tensor for name, tensor in named.items() if tensor is not None}
    for name, tensor in given.items():
        check_tensor(name, tensor)
    check_kinds(given)
    if not (
        (x.dim(), w1.dim(), w2.dim(), experts.dim()) == (2, 3, 3, 2)
        and min(*w1.shape, *w2.shape) > 0
        and (w1.shape[0], w1.shape[2], experts.shape[0]) == (w2.shape[0], x.shape[1], x.shape[0])
        and weights.shape == experts.shape
        and all(bias is None or bias.shape == weight.shape[:2] for weight, bias in ((w1, b1), (w2, b2)))
    ):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in given.items())
        raise ValueError(
            "expected x [T, D], w1 [E, N, D], w2 [E, O, I], experts and weights [T, K], b1 [E, N] and b2 [E, O], "
            f"got {shapes}"
        )


def _zero_spare(rows: Tensor, offsets: Tensor) -> Tensor:
    """No kernel writes the rows of empty slots, and a NaN there would reach the gradient of an activation's weights."""
    return rows.masked_fill_((torch.arange(rows.shape[0], device=rows.device) >= offsets[-1])[:, None], 0)


def _up(x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, backend: str) -> Tensor:
    """Tokens [T, D] to rows [R, N]."""
    kernels = load_kernels(backend, x.device, x.dtype)
    if experts.numel() == 0:
        return x.new_zeros(0, weight.shape[1])
    with running_on(x.device):
        plan = kernels.make_plan(experts, weight.shape[0], experts.numel())
        return _zero_spare(kernels.matmul(x, weight, bias, plan, gather=True), plan.offsets)


def _up_grads(
    d_rows: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, backend: str, needed: list[bool]
) -> list[Tensor]:
    kernels, (for_x, for_weight, for_bias), grads = load_kernels(backend, x.device, x.dtype), needed, []
    with running_on(x.device):
        plan = kernels.make_plan(experts, weight.shape[0], experts.numel())
        if for_x:
            grads.append(kernels.combine(kernels.matmul(d_rows, weight.mT, None, plan), None, plan))
        if for_weight:
            grads.append(kernels.weight_grad(d_rows, x, plan, gather_left=False))
        if for_bias:
            grads.append(kernels.weight_grad(d_rows, x.new_ones(x.shape[0], 1), plan, gather_left=False)[..., 0])
    return grads


def _down(rows: Tensor, weight: Tensor, bias: Tensor | None, weights: Tensor, experts: Tensor, backend: str) -> Tensor:
    """Rows [R, I] to the tokens' weighted sums [T, O]."""
    kernels = load_kernels(backend, rows.device, rows.dtype)
    if experts.numel() == 0:
        return rows.new_zeros(experts.shape[0], weight.shape[1])
    with running_on(rows.device):
        plan = kernels.make_plan(experts, weight.shape[0], experts.numel())
        return kernels.combine(kernels.matmul(rows, weight, bias, plan), weights, plan)


def _down_grads(
    dy: Tensor,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weights: Tensor,
    experts: Tensor,
    backend: str,
    needed: list[bool],
) -> list[Tensor]:
    """With G = dy·weight in each row, a routing weight's gradient is ⟨G, row⟩, so the outputs [R, O] are not kept."""
    kernels, (for_rows, for_weight, for_bias, for_weights) = load_kernels(backend, dy.device, dy.dtype), needed
    grads = []
    with running_on(dy.device):
        plan = kernels.make_plan(experts, weight.shape[0], experts.numel())
        scales = weights.view(-1, 1).index_select(0, plan.routes)
        if for_rows or for_weights:
            back = kernels.matmul(dy, weight.mT, None, plan, gather=True)
        if for_rows:
            grads.append(_zero_spare(torch.mul(back, scales, out=torch.empty_like(back)), plan.offsets))
        if for_weight:
            weighted = torch.mul(rows, scales, out=torch.empty_like(rows))
            grads.append(kernels.weight_grad(dy, weighted, plan, gather_left=True))
            del weighted
        if for_bias:
            grads.append(kernels.weight_grad(dy, scales.to(dy.dtype), plan, gather_left=True)[..., 0])
        if for_weights:
            dots = back.to(weights.dtype).mul_(rows).sum(1)
            if bias is not None:
                dots += kernels.matmul(dy, bias[:, None], None, plan, gather=True)[:, 0]
            grads.append(torch.where(plan.rows >= 0, dots[plan.rows], 0))
    return grads


def _differentiable(
    twin: Callable[..., Tensor],
    compute: Callable[..., Tensor],
    compute_grads: Callable[..., list[Tensor]],
    height: Callable[..., int],
) -> Callable[..., Tensor]:
    """`compute(source, weight, ..., experts, backend)`, differentiable. It gives `height(experts)` rows."""
    name = twin.__name__
    forward = torch.library.custom_op(f"moelab::{name}", compute, mutates_args=())
    backward = torch.library.custom_op(f"moelab::{name}_backward", compute_grads, mutates_args=())
    forward.register_fake(lambda source, weight, *rest: source.new_empty(height(rest[-2]), weight.shape[1]))

    @backward.register_fake
    def unwritten(grad: Tensor, *rest: Any) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor, need in zip(rest, rest[-1], strict=False) if need]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        *tensors, ctx.backend = inputs
        ctx.save_for_backward(*tensors)

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needed = (grad.contiguous(), *ctx.saved_tensors), list(ctx.needs_input_grad[:-2])
        if is_watched(grad):
            grads = (found for found in twins.grads(twin, tensors[1:], [*needed, False], grad))
        elif tensors[-1].numel() == 0:
            grads = (like.zero_() for like in unwritten(*tensors, needed))
        else:
            call: Any = compute_grads if is_plain(*tensors) else backward
            grads = (found for found in call(*tensors, ctx.backend, needed))
        return tuple(next(grads) if need else None for need in ctx.needs_input_grad)

    plain_forward = register_autograd(forward, compute, save, differentiate)

    def product(*tensors: Any, backend: str) -> Tensor:
        if is_transformed():
            return twin(*tensors)
        call: Any = (plain_forward if wants_grad(*tensors) else compute) if is_plain(*tensors) else forward
        return call(*tensors, backend)

    return product


_to_rows = _differentiable(twins.to_rows, _up, _up_grads, lambda experts: experts.numel())
_to_tokens = _differentiable(twins.to_tokens, _down, _down_grads, lambda experts: experts.shape[0])
