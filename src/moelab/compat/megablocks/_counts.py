"""MegaBlocks' operations on counts and ids."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from moelab.checks import check_count
from moelab.compat.megablocks._arguments import INTEGERS, as_ends, check_kind, narrowed
from moelab.kernels.reference import indices
from moelab.ops.backends import running_on
from moelab.ops.operands import FLOATS
from moelab.ops.plain import refuse_transforms
from moelab.ops.select import choose_routing
from moelab.routing import Topology

_INT16_VALUES = 2**15  # from 0 on
_INT32_MAX = 2**31 - 1


def _run(twin: Callable[..., Any], first: Tensor, *rest: Any) -> Any:
    with running_on(first.device):
        return choose_routing(twin, "auto", first.device)(first.contiguous(), *rest)


def histogram(x: Tensor, max_val: int) -> Tensor:
    """The int32 counts of 0 to `max_val` - 1 in `x` [N], or in each row of `x` [B, N]."""
    check_kind("x", x, INTEGERS, (1, 2))
    check_count("max_val", max_val, maximum=_INT32_MAX)
    check_count("the length of x", x.shape[-1], 0, _INT32_MAX)
    if x.numel() == 0:
        return x.new_zeros(*x.shape[:-1], max_val, dtype=torch.int32)
    return _run(indices.histogram, torch.atleast_2d(x), max_val).view(*x.shape[:-1], max_val)


def round_up(x: Tensor, value: int) -> Tensor:
    """Each of int32 `x` raised to the next multiple of `value`."""
    check_kind("x", x, (torch.int32,), None)
    check_count("value", value, maximum=_INT32_MAX)
    return narrowed("the rounded value", (x.long() + (value - 1)) // value * value, x.dtype)


def _cumsum(x: Tensor, dim: int, exclusive: bool) -> Tensor:
    check_kind("x", x, INTEGERS, (1, 2))
    if x.dim() == 2 and dim != 1:
        raise ValueError(f"dim must be 1 for a matrix, got {dim!r}")
    if x.numel() == 0:
        return torch.empty_like(x)
    sums = narrowed("the running sum", _run(indices.scan, torch.atleast_2d(x).long(), exclusive), x.dtype)
    return sums.squeeze() if x.dim() == 1 else sums


def inclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """The running sums of `x` [N] or of each row of `x` [B, N], in its dtype. One value gives a 0-D tensor."""
    return _cumsum(x, dim, exclusive=False)


def exclusive_cumsum(x: Tensor, dim: int) -> Tensor:
    """As `inclusive_cumsum`, with each sum stopping before its own value."""
    return _cumsum(x, dim, exclusive=True)


def sort(x: Tensor, end_bit: int | None = None) -> tuple[Tensor, Tensor]:
    """`x` [N] in stable order of its low `end_bit` bits, and the permutation, both in the dtype of `x`."""
    check_kind("x", x, INTEGERS, (1,))
    bits = 8 * x.itemsize if end_bit is None else end_bit
    check_count("end_bit", bits, 0, 8 * x.itemsize)
    if len(x) > (limit := _INT16_VALUES if x.dtype == torch.int16 else _INT32_MAX):
        raise OverflowError(f"sort takes at most {limit} values of {x.dtype}, or the permutation wraps; got {len(x)}")
    if len(x) == 0 or bits == 0:
        return x.clone(), torch.arange(len(x), device=x.device).to(x.dtype)
    values, order = _run(indices.sort, x, bits)
    return values, order.to(x.dtype)


def topology(padded_bins: Tensor, block_size: int, output_block_rows: int, output_block_columns: int) -> Tensor:
    """The int16 block column of each block, row by row. Block rows past the last expert's hold -1."""
    ends = as_ends("padded_bins", padded_bins)
    check_count("block_size", block_size, maximum=_INT32_MAX)
    check_count("output_block_columns", output_block_columns)
    check_count("output_block_rows", output_block_rows, 0, _INT32_MAX // output_block_columns)
    if len(ends) * output_block_columns > _INT16_VALUES:
        raise OverflowError(
            f"{len(ends)} experts of {output_block_columns} block columns have more than the {_INT16_VALUES} columns "
            "that int16 can number; moelab.ops.sparse.Layout numbers them in int32"
        )
    if output_block_rows == 0:
        return ends.new_empty(0, dtype=torch.int16)
    return Topology(*_run(indices.topology, ends, block_size, output_block_rows, output_block_columns)).columns.short()


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, width: int) -> Tensor:
        ctx.save_for_backward(ends)
        return _run(indices.replicate, x, ends, width) if len(x) and width else x.new_empty(len(x), width)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (ends,) = ctx.saved_tensors
        return _run(indices.sum_bins, grad, ends) if grad.numel() else grad.new_zeros(len(grad), len(ends)), None, None


def replicate(x: Tensor, bins: Tensor, num_outputs: int) -> Tensor:
    """[B, `num_outputs`], with column e of `x` [B, E] repeated across its bin, and zeros after the last."""
    check_kind("x", x, FLOATS + INTEGERS, (2,))
    ends = as_ends("bins", bins, x.device)
    check_count("num_outputs", num_outputs, 0, _INT32_MAX)
    if x.shape[1] != len(ends):
        raise ValueError(f"x must have a column for each of the {len(ends)} bins, got shape {list(x.shape)}")
    refuse_transforms("replicate", x)
    return _Replicate.apply(x, ends.cummax(0).values, num_outputs)  # a bin that ends before it starts is empty
