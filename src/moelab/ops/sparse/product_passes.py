"""The block-sparse products as torch operators. Each one's gradients are two of the others.

An operator cannot take a named tuple, so `indices` holds a `Topology`'s fields.
"""

from typing import Any

import torch
from torch import Tensor

from moelab.kernels.reference import indices as twins
from moelab.ops.backends import running_on
from moelab.ops.select import choose_routing, choose_twin
from moelab.routing import Topology


@torch.library.custom_op("moelab::block_topology", mutates_args=())
def topology(ends: Tensor, block: int, height: int, span: int, backend: str) -> list[Tensor]:
    with running_on(ends.device):
        return list(choose_routing(twins.topology, backend, ends.device)(ends, block, height, span))


@topology.register_fake
def _(ends: Tensor, block: int, height: int, span: int, backend: str) -> list[Tensor]:
    return list(Topology.empty(ends, height, span))


def _run(product: str, backend: str, first: Tensor, *rest: Any) -> Tensor:
    with running_on(first.device):
        return choose_twin("sparse", product, backend, first)(first, *rest)


@torch.library.custom_op("moelab::sdd", mutates_args=())
def sdd(left: Tensor, right: Tensor, bias: Tensor | None, indices: list[Tensor], block: int, backend: str) -> Tensor:
    return _run("sdd", backend, left, right, bias, Topology(*indices), block)


@sdd.register_fake
def _(left: Tensor, right: Tensor, bias: Tensor | None, indices: list[Tensor], block: int, backend: str) -> Tensor:
    return left.new_empty(indices[0].shape[0], block, block)


@torch.library.custom_op("moelab::dsd", mutates_args=())
def dsd(data: Tensor, right: Tensor, bias: Tensor | None, indices: list[Tensor], backend: str) -> Tensor:
    return _run("dsd", backend, data.contiguous(), right, bias, Topology(*indices))


@dsd.register_fake
def _(data: Tensor, right: Tensor, bias: Tensor | None, indices: list[Tensor], backend: str) -> Tensor:
    return data.new_empty(Topology(*indices).sizes()[0] * data.shape[1], right.shape[2])


@torch.library.custom_op("moelab::dsd_transposed", mutates_args=())
def dsd_transposed(data: Tensor, right: Tensor, indices: list[Tensor], width: int, backend: str) -> Tensor:
    return _run("dsd_transposed", backend, data.contiguous(), right, Topology(*indices), width)


@dsd_transposed.register_fake
def _(data: Tensor, right: Tensor, indices: list[Tensor], width: int, backend: str) -> Tensor:
    return data.new_empty(Topology(*indices).sizes()[2], width, right.shape[1])


@torch.library.custom_op("moelab::dds", mutates_args=())
def dds(left: Tensor, data: Tensor, indices: list[Tensor], width: int, backend: str) -> Tensor:
    return _run("dds", backend, left, data.contiguous(), Topology(*indices), width)


@dds.register_fake
def _(left: Tensor, data: Tensor, indices: list[Tensor], width: int, backend: str) -> Tensor:
    return data.new_empty(Topology(*indices).sizes()[2], left.shape[0], width)


@torch.library.custom_op("moelab::sum_block_rows", mutates_args=())
def _sum_block_rows(sums: Tensor, indices: list[Tensor], backend: str) -> Tensor:
    """`sums` [block rows, N] added up for each expert: [E, N]."""
    span = Topology(*indices).sizes()[1]
    ends = Topology(*indices).column_offsets[span::span] // span
    with running_on(sums.device):
        return choose_routing(twins.sum_bins, backend, sums.device)(sums.T.contiguous(), ends).T.contiguous()


@_sum_block_rows.register_fake
def _(sums: Tensor, indices: list[Tensor], backend: str) -> Tensor:
    return sums.new_empty(Topology(*indices).sizes()[2], sums.shape[1])


def _bias_grad(blocks: Tensor, width: int, indices: list[Tensor], backend: str) -> Tensor:
    """Each expert's column sums of `blocks` [block rows · any, block, columns]."""
    sums = blocks.sum(1, dtype=torch.promote_types(blocks.dtype, torch.float32))
    return _sum_block_rows(sums.reshape(Topology(*indices).sizes()[0], -1)[:, :width], indices, backend).to(
        blocks.dtype
    )


def _stack_grad(data: Tensor, rows: Tensor, like: Tensor, indices: list[Tensor], backend: str) -> Tensor:
    """Sᵀ times `rows`, laid out as `like` [E, N, M] is, so that autograd need not copy it."""
    if like.stride(2) == 1:
        return dsd_transposed(data, rows, indices, like.shape[1], backend)
    return dds(rows.T, data, indices, like.shape[1], backend).mT


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], *next(given for given in inputs if isinstance(given, list)))
    ctx.backend = inputs[-1]


def _differentiate_sdd(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (left, right, *indices), needed = ctx.saved_tensors, ctx.needs_input_grad
    d_left = dsd(grad, right.mT, None, indices, ctx.backend) if needed[0] else None
    d_right = _stack_grad(grad, left, right.mT, indices, ctx.backend).mT if needed[1] else None
    d_bias = _bias_grad(grad, right.shape[2], indices, ctx.backend) if needed[2] else None
    return d_left, d_right, d_bias, [None] * len(indices), None, None


def _differentiate_dsd(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (data, right, *indices), needed = ctx.saved_tensors, ctx.needs_input_grad
    block = data.shape[1]
    d_data = sdd(grad, right.mT, None, indices, block, ctx.backend) if needed[0] else None
    d_right = _stack_grad(data, grad, right, indices, ctx.backend) if needed[1] else None
    d_bias = _bias_grad(grad.unflatten(0, (-1, block)), right.shape[2], indices, ctx.backend) if needed[2] else None
    return d_data, d_right, d_bias, [None] * len(indices), None


def _transposed_grads(
    data: Tensor, rows: Tensor, grad: Tensor, needed: tuple[bool, bool], indices: list[Tensor], backend: str
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of S and `rows` [R, M], given `grad` [E, N, M] of Sᵀ times `rows`."""
    d_data = sdd(rows, grad.mT, None, indices, data.shape[1], backend) if needed[0] else None
    return d_data, dsd(data, grad, None, indices, backend) if needed[1] else None


def _differentiate_dsd_transposed(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    data, right, *indices = ctx.saved_tensors
    grads = _transposed_grads(data, right, grad, ctx.needs_input_grad[:2], indices, ctx.backend)
    return *grads, [None] * len(indices), None, None


def _differentiate_dds(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    left, data, *indices = ctx.saved_tensors
    d_data, d_rows = _transposed_grads(data, left.T, grad.mT, ctx.needs_input_grad[1::-1], indices, ctx.backend)
    return None if d_rows is None else d_rows.T, d_data, [None] * len(indices), None, None


sdd.register_autograd(_differentiate_sdd, setup_context=_save)
dsd.register_autograd(_differentiate_dsd, setup_context=_save)
dsd_transposed.register_autograd(_differentiate_dsd_transposed, setup_context=_save)
dds.register_autograd(_differentiate_dds, setup_context=_save)
