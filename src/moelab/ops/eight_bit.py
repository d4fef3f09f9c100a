"""`fused_moe` with 8-bit weights and activations, for inference."""

from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_choice, check_number, check_tensor
from moelab.kernels.activations import ACTIVATIONS
from moelab.kernels.schemes import LARGEST, Scales, Scheme, count_blocks, weight_scale_shape
from moelab.ops.backends import check_backend, load_kernels, resolve_backend, running_on
from moelab.ops.ids import checked_ids
from moelab.ops.operands import (
    FLOATS,
    check_kinds,
    check_routes,
    check_shapes,
    count_rows,
    follow_autocast,
    with_weighed_inputs,
)
from moelab.ops.plain import is_plain, refuse_transforms, wants_grad

DEEPEST = 2**17 - 1  # int8 products that int32 can sum


def fused_moe_8bit(
    x: Tensor,
    w1: Tensor,
    w1_scales: Tensor,
    w2: Tensor,
    w2_scales: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    blocked: bool = False,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    backend: str = "auto",
    max_routes: int | None = None,
    weigh_inputs: bool = False,
    x_scales: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    eps: float = 0.0,
) -> Tensor:
    """`fused_moe` on the results of `quantize_weight`. Tokens and hidden rows are quantised as they come.

    With `x_scales`, `x` is already 8-bit and the result is of `out_dtype`. `eps` is that of `quantize_rows`.
    A backward pass through the result raises.
    """
    check_backend(backend)
    given = check_shapes(x, w1, w2, experts, weights, b1, b2, activation)
    scales = {"w1_scales": w1_scales, "w2_scales": w2_scales} | ({} if x_scales is None else {"x_scales": x_scales})
    _check_scales(given | scales, blocked, ACTIVATIONS[activation].parts)
    refuse_transforms("8-bit experts", x, weights)
    if x_scales is None:
        x = follow_autocast(x)
    elif weigh_inputs:
        raise ValueError("weigh_inputs needs tokens that are not yet quantised")
    dtype = x.dtype if out_dtype is None else out_dtype
    check_choice("out_dtype", dtype, FLOATS)
    num_rows = count_rows(experts, max_routes)
    fixed = [None if tensor is None else tensor.contiguous() for tensor in (x_scales, w1_scales, w2_scales, b1, b2)]

    def run(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        tensors = x.contiguous(), weights.contiguous(), experts.contiguous(), w1, w2, *fixed
        plain = is_plain(x, weights, experts, w1, w2, *fixed) and not wants_grad(x, weights)
        call: Any = _forward if plain else _operator
        return call(*tensors, blocked, activation, backend, num_rows, dtype, eps)

    weights = weights.float()
    return with_weighed_inputs(run, x, experts, weights) if weigh_inputs else run(x, experts, weights)


def quantize_rows(x: Tensor, scheme: Scheme, eps: float = 0.0, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """The kernel of that name, on `x` [..., M]."""
    check_rows(x, scheme.dtype)
    check_number("eps", eps)
    rows = x.detach().reshape(-1, x.shape[-1]).contiguous()
    call: Any = _quantize if is_plain(rows) else _quantize_operator
    values, scales = call(rows, *scheme, float(eps), backend)
    return values.view(x.shape), scales.view(*x.shape[:-1], scales.shape[1])


def check_rows(x: Tensor, dtype: torch.dtype) -> None:
    """Whether the rows of `x` can be quantised to `dtype`."""
    check_tensor("x", x)
    check_kinds({"x": x})
    check_choice("the 8-bit dtype", dtype, LARGEST)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have rows of at least one value, got shape {list(x.shape)}")


def _check_scales(given: dict[str, Tensor], blocked: bool, parts: int) -> None:
    x, w1, w2 = given["x"], given["w1"], given["w2"]
    shapes = {
        "w1_scales": weight_scale_shape(w1.shape, blocked, parts),
        "w2_scales": weight_scale_shape(w2.shape, blocked, 1),
    }
    kinds = {"w1": tuple(LARGEST), "w2": (w1.dtype,)}
    if "x_scales" in given:
        shapes["x_scales"], kinds["x"] = [x.shape[0], count_blocks(x.shape[1]) if blocked else 1], (w1.dtype,)
    for name, shape in shapes.items():
        check_tensor(name, given[name])
        if list(given[name].shape) != shape:
            raise ValueError(f"{name} must be {shape}, got {list(given[name].shape)}")
        kinds[name] = (torch.float32,)
    check_kinds(given, kinds)
    if w1.dtype == torch.int8 and blocked:
        raise ValueError("block scales need FP8 weights, got torch.int8")
    if w1.dtype == torch.int8 and (depth := max(w1.shape[2], w2.shape[2])) > DEEPEST:
        raise ValueError(f"int8 rows of over {DEEPEST} values could overflow their sum, got {depth}")


@cache
def fp8_obstacle(device: torch.device) -> str | None:
    """Why the GPU kernels cannot multiply FP8 there, or None if they can."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        return f"FP8 needs sm_89 or newer, and {device} is sm_{capability[0]}{capability[1]}"
    return None


def _kernels(backend: str, device: torch.device, dtype: torch.dtype, eight_bit: torch.dtype) -> ModuleType:
    obstacle = eight_bit.is_floating_point and fp8_obstacle(device)
    if obstacle and resolve_backend(backend, device, dtype) != "reference":
        raise RuntimeError(f"{obstacle}; use int8, or backend='reference' to emulate FP8")
    return load_kernels(backend, device, dtype)


def _quantize(x: Tensor, dtype: torch.dtype, blocked: bool, eps: float, backend: str) -> tuple[Tensor, Tensor]:
    kernels = _kernels(backend, x.device, x.dtype, dtype)
    if x.shape[0] == 0:
        return _unwritten_rows(x, dtype, blocked)
    with running_on(x.device):
        return kernels.quantize_rows(x, Scheme(dtype, blocked), eps)


def _forward(
    x: Tensor,
    weights: Tensor,
    experts: Tensor,
    w1: Tensor,
    w2: Tensor,
    x_scales: Tensor | None,
    w1_scales: Tensor,
    w2_scales: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    blocked: bool,
    activation: str,
    backend: str,
    num_rows: int,
    dtype: torch.dtype,
    eps: float,
) -> Tensor:
    kernels, scheme = _kernels(backend, x.device, dtype, w1.dtype), Scheme(w1.dtype, blocked)
    check_routes(experts)
    if num_rows == 0:
        checked_ids("expert ids", experts, w1.shape[0])
        return x.new_zeros(x.shape[0], w2.shape[1], dtype=dtype)
    with running_on(x.device), torch.no_grad():
        if x_scales is None:
            x, x_scales = kernels.quantize_rows(x, scheme, eps)
        scales, function = Scales(x_scales, w1_scales, blocked, dtype), ACTIVATIONS[activation]
        if num_rows == experts.numel():
            y = kernels.decode(x, w1, w2, experts, weights, b1, b2, function, scales, w2_scales, eps)
            if y is not None:
                return y
        plan = kernels.make_plan(experts, w1.shape[0], num_rows)
        x = kernels.up_project(x, w1, b1, plan, function, keep=False, scales=scales)[0]
        x, x_scales = kernels.quantize_rows(x, scheme, eps)
        x = kernels.matmul(x, w2, b2, plan, scales=Scales(x_scales, w2_scales, blocked, dtype))
        return kernels.combine(x, weights, plan)


_quantize_operator = torch.library.custom_op("moelab::quantize_rows", _quantize, mutates_args=())
_operator = torch.library.custom_op("moelab::fused_moe_8bit", _forward, mutates_args=())


@_quantize_operator.register_fake
def _unwritten_rows(x: Tensor, dtype: torch.dtype, blocked: bool, *rest: Any) -> tuple[Tensor, Tensor]:
    scales = x.new_empty(x.shape[0], count_blocks(x.shape[1]) if blocked else 1, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scales


@_operator.register_fake
def _(x: Tensor, weights: Tensor, experts: Tensor, w1: Tensor, w2: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape[0], w2.shape[1], dtype=rest[-2])


@torch.library.custom_op("moelab::refuse_training", mutates_args=())
def _refuse(dy: Tensor, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """An operator, so that `torch.compile` can trace a backward pass that inference never runs."""
    raise RuntimeError("8-bit experts are for inference and have no gradient; train the model before moelab.quantize")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return *_refuse(dy, *ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 2)


_refuse.register_fake(lambda dy, x, weights: (torch.empty_like(x), torch.empty_like(weights)))
_operator.register_autograd(_differentiate, setup_context=_save)
