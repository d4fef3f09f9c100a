"""The router's product in fp32, without an fp32 copy of 16-bit tokens.

The product of two 16-bit numbers is exact in fp32, and tensor cores can sum such products in fp32. An fp32 operand
joins in as a sum of bfloat16 terms, laid side by side so that one matrix product serves. float16 lacks the range for
such terms, so its mixed products are plain fp32 ones.
"""

from collections.abc import Iterator
from functools import cache, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.ops.backends import running_on
from moelab.ops.plain import is_plain, is_transformed, is_watched, refuse_forward_mode, wants_grad

_MANY_TOKENS = 1024  # for fewer, splitting an fp32 weight takes longer than an fp32 product
_LONGEST_SUM = 4096  # tensor cores truncate as they add, and over more tokens an fp32 gradient would show it


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x·weightᵀ + bias for `x` [T, D] and `weight` [E, D]: fp32 [T, E], or float64 if `x` is."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    bias = None if bias is None else bias.to(dtype)
    if x.dtype == dtype or not _operator_serves(x, weight):
        return F.linear(x.to(dtype), weight.to(dtype), bias)
    weight = weight if weight.dtype == x.dtype else weight.float()
    call: Any = (_Direct.apply if wants_grad(x, weight) else _logits) if is_plain(x, weight) else _forward
    return call(x, weight) if bias is None else call(x, weight) + bias


def _operator_serves(*tensors: Tensor) -> bool:
    """torch.func, forward-mode derivatives and tensor subclasses have no rules for it."""
    return not is_transformed() and all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)


@cache
def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


def _sums_in_fp32(x: Tensor) -> bool:
    """Whether `_wide_product` can take tokens `x`."""
    narrow_sums = x.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation
    return x.shape[0] > 0 and _has_tensor_cores(x.device) and not narrow_sums


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    return (torch.mm if left.dim() == 2 else torch.bmm)(left, right, out_dtype=torch.float32)


def _rounded_once(left: Tensor, right: Tensor) -> Tensor:
    """The product in bfloat16. At other sizes than multiples of 8, cuBLAS may round it in two parts."""
    if right.shape[0] % 8 or right.shape[1] % 8:
        return _wide_product(left, right).to(torch.bfloat16)
    return left @ right


def _split(values: Tensor, count: int, dim: int) -> Tensor:
    """fp32 `values` as a sum of `count` bfloat16 terms, joined along `dim`. Two keep 16 bits, and three all 24."""
    shape = list(values.shape)
    shape[dim] *= count
    joined = values.new_empty(shape, dtype=torch.bfloat16)
    *leading, before_last, last = joined.chunk(count, dim)
    for term in leading:
        values = values - term.copy_(values)
    torch.sub(values, before_last.copy_(values), out=last)
    return joined


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    refuse_forward_mode()
    with running_on(x.device):
        if _sums_in_fp32(x) and weight.dtype == x.dtype:
            return _wide_product(x, weight.T)
        if _sums_in_fp32(x) and x.dtype == torch.bfloat16 and x.shape[0] >= _MANY_TOKENS:
            return _wide_product(x, _split(weight, 3, dim=0).T).unflatten(1, (3, -1)).sum(1)
        return F.linear(x.float(), weight.float())


def _grads_in_fp32(d_logits: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> list[Tensor]:
    grads = [(d_logits @ weight.float()).to(x.dtype)] if for_x else []
    return [*grads, (d_logits.T @ x.float()).to(weight.dtype)] if for_weight else grads


def _short_sums(left: Tensor, right: Tensor) -> Iterator[Tensor]:
    """The parts of leftᵀ·right: a batch with one for each `_LONGEST_SUM` rows, and that of the last rows."""
    whole = len(left) // _LONGEST_SUM * _LONGEST_SUM
    if whole:
        first, second = (rows[:whole].unflatten(0, (-1, _LONGEST_SUM)) for rows in (left, right))
        yield _wide_product(first.mT, second)
    if whole < len(left):
        yield _wide_product(left[whole:].T, right[whole:])


def _grads_by_terms(d_logits: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> list[Tensor]:
    """For bfloat16 tokens. A bfloat16 gradient is rounded from 16 good bits, and an fp32 one has all 24."""
    num_experts, narrow, grads = weight.shape[0], weight.dtype == torch.bfloat16, []
    terms = _split(d_logits, 2 if narrow else 3, dim=1)
    if for_x and narrow:
        grads.append(_rounded_once(terms, torch.cat([weight, weight])))
    elif for_x:
        (high, low, _), (w_high, w_low) = terms.chunk(3, 1), _split(weight, 2, dim=0).chunk(2)
        grads.append(_rounded_once(torch.cat([high, low, high], 1), torch.cat([w_high, w_high, w_low])))
    if for_weight and narrow:
        grads.append(torch.add(*_wide_product(terms.T, x).split(num_experts), out=weight.new_empty(weight.shape)))
    elif for_weight:
        sums = (piece.view(-1, *weight.shape).sum(0) for piece in _short_sums(terms, x))
        grads.append(reduce(torch.add, sums).to(weight.dtype))
    return grads


def _grads(d_logits: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> list[Tensor]:
    compute = _grads_by_terms if x.dtype == torch.bfloat16 and _sums_in_fp32(x) else _grads_in_fp32
    with running_on(x.device):
        return compute(d_logits, x, weight, for_x, for_weight)


_forward = torch.library.custom_op("moelab::project", _logits, mutates_args=())
# An operator, since a compiler would skip the roundings that make the terms.
_backward = torch.library.custom_op("moelab::project_backward", _grads, mutates_args=())


@_forward.register_fake
def _(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)


@_backward.register_fake
def _(d_logits: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, need in ((x, for_x), (weight, for_weight)) if need]


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, d_logits: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd and vmap can see through plain torch, so it serves second derivatives and batches of gradients.
    tensors = d_logits, *ctx.saved_tensors
    compute: Any = _grads_in_fp32 if is_watched(d_logits) else _grads if is_plain(*tensors) else _backward
    grads = iter(compute(*tensors, *ctx.needs_input_grad))
    return tuple(next(grads) if need else None for need in ctx.needs_input_grad)


_forward.register_autograd(_differentiate, setup_context=_save)


class _Direct(torch.autograd.Function):
    """The operator without torch's dispatcher."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _logits(x, weight)

    backward = staticmethod(_differentiate)
