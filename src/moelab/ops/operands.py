"""The operands that the fused, block-sparse and 8-bit experts all take: their checks and their preparation."""

from collections.abc import Callable

import torch
from torch import Tensor

from moelab.checks import check_choice, check_count, check_tensor, refuse_jit_trace
from moelab.kernels.activations import find_activation
from moelab.ops.fence import fenced

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PRECISIONS = (None, "fp8", "fp8_reuse")
MAX_ROWS = 2**30  # routes or rows of one call: the kernels number them in int32
_RANKS = {"x": 2, "w1": 3, "w2": 3, "experts": 2, "weights": 2, "b1": 2, "b2": 2}
_LETTERS = {"w1": "E, I, D", "b1": "E, I", "b2": "E, O", "experts": "T, K", "weights": "T, K"}
_KINDS: dict[str, tuple[torch.dtype, ...]] = {"experts": (torch.int32, torch.int64)}


def check_precision(precision: str | None) -> None:
    if precision is not None:
        check_choice("precision", precision, PRECISIONS)


def count_rows(experts: Tensor, max_routes: int | None) -> int:
    refuse_jit_trace()
    if max_routes is not None and not isinstance(max_routes, torch.SymInt):
        check_count("max_routes", max_routes, minimum=0)
    return experts.numel() if max_routes is None else min(max_routes, experts.numel())


def with_weighed_inputs(
    run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, experts: Tensor, weights: Tensor
) -> Tensor:
    """`run` with each route as a token of its own. An empty slot's token or weight may be NaN."""
    x, filled = fenced(x), (experts >= 0)[..., None]
    inputs = (torch.where(filled, x[:, None], 0) * torch.where(filled, weights[..., None], 0)).to(x.dtype)
    outputs = run(inputs.flatten(0, 1), experts.reshape(-1, 1), torch.ones_like(weights).view(-1, 1))
    return outputs.unflatten(0, experts.shape).sum(1, dtype=x.dtype)


def under_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def follow_autocast(tensor: Tensor) -> Tensor:
    if under_autocast(tensor) and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(tensor.device.type))
    return tensor


def contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def aligned(rows: Tensor) -> Tensor:
    """A copy costs less than slower kernels would, and keeps the rows' address out of the choice."""
    return rows if rows.data_ptr() % 16 == 0 else rows.clone()


def in_one_dtype(
    x: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None, b2: Tensor | None, precision: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The same after autocast, when all must have the dtype of `x`. The biases become contiguous.

    With a `precision`, float32 weights stay as they are, since they are rounded as they are quantised.
    """
    masters = False
    if under_autocast(x):
        x, masters = follow_autocast(x), bool(precision) and w1.dtype == w2.dtype == torch.float32
        w1, w2 = (w1, w2) if masters else (follow_autocast(w1), follow_autocast(w2))
        b1, b2 = (None if bias is None else follow_autocast(bias) for bias in (b1, b2))
    dtype = x.dtype
    for name, tensor in (("w1", w1), ("w2", w2), ("b1", b1), ("b2", b2))[2 * masters :]:
        if tensor is not None and tensor.dtype != dtype:
            raise TypeError(f"{name} is {tensor.dtype} but x is {x.dtype}; cast one of them or use autocast")
    return x, w1, w2, contiguous(b1), contiguous(b2)


def check_shapes(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: str,
) -> dict[str, Tensor]:
    """The shapes must be those of `fused_moe`. Returns the tensors by name."""
    given = {"x": x, "w1": w1, "w2": w2, "experts": experts, "weights": weights}
    if b1 is not None:
        given["b1"] = b1
    if b2 is not None:
        given["b2"] = b2
    for name, operand in given.items():
        if not isinstance(operand, Tensor) or operand.ndim != _RANKS[name]:
            check_tensor(name, operand)
            raise ValueError(f"{name} must have {_RANKS[name]} dimensions, got shape {list(operand.shape)}")

    (num_tokens, dim), (num_experts, out_dim, hidden_dim) = x.shape, w2.shape
    top_k, parts = experts.shape[1], find_activation(activation).parts
    if min(num_experts, dim, hidden_dim, out_dim) < 1:
        raise ValueError(f"w1 and w2 must not be empty, got {list(w1.shape)} and {list(w2.shape)}")
    pre, routes = parts * hidden_dim, (num_tokens, top_k)
    shapes = (num_experts, pre, dim), (num_experts, pre), (num_experts, out_dim), routes, routes
    for name, tensor, shape in zip(_LETTERS, (w1, b1, b2, experts, weights), shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(
                f"{name} must be [{_LETTERS[name].replace('I', '2I' if parts == 2 else 'I')}] = {list(shape)}, got "
                f"{list(tensor.shape)} (x is {list(x.shape)}, w2 is {list(w2.shape)}, activation is {activation!r})"
            )
    check_routes(experts)
    return given


def check_halves(
    x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor, b1: Tensor | None, b2: Tensor | None
) -> dict[str, Tensor]:
    """As `check_shapes`, for any activation."""
    named = {"x": x, "w1": w1, "w2": w2, "experts": experts, "weights": weights, "b1": b1, "b2": b2}
    given = {name: tensor for name, tensor in named.items() if tensor is not None}
    for name, tensor in given.items():
        check_tensor(name, tensor)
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
    return given


def check_routes(experts: Tensor) -> None:
    """An exported program takes any number of tokens, so there it is the operator that asks, on each call."""
    if not torch.compiler.is_exporting() and experts.numel() > MAX_ROWS:
        raise ValueError(f"one call takes at most {MAX_ROWS} routes, got {experts.shape[0]} × {experts.shape[1]}")


def check_kinds(given: dict[str, Tensor], special: dict[str, tuple[torch.dtype, ...]] | None = None) -> None:
    """All are on the device of `x`, and floating unless they are ids or `special` names their dtypes."""
    kinds, device = _KINDS | special if special else _KINDS, given["x"].device
    for name, tensor in given.items():
        dtypes = kinds.get(name, FLOATS)
        if tensor.dtype not in dtypes:
            raise TypeError(f"{name} must be one of {dtypes}, got {tensor.dtype}")
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but x is on {device}")
