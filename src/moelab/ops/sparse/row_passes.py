"""Placing, gathering and scattering as torch operators. A gather and a scatter are each other's backward pass."""

from typing import Any

import torch
from torch import Tensor

from moelab.ops.backends import running_on
from moelab.ops.ids import checked_ids
from moelab.ops.operands import check_routes, contiguous
from moelab.ops.select import choose_plan, choose_twin


@torch.library.custom_op("moelab::sort_routes", mutates_args=())
def sort_routes(experts: Tensor, num_experts: int, num_routes: int, backend: str) -> tuple[Tensor, Tensor]:
    """The first `num_routes` routes in order of expert, and where each expert's end."""
    make_plan = choose_plan(backend, experts.device, num_experts, num_routes)
    check_routes(experts)
    if num_routes == 0:
        checked_ids("expert ids", experts, num_experts)
        return experts.new_empty(0, dtype=torch.int32), experts.new_zeros(num_experts, dtype=torch.int32)
    with running_on(experts.device):
        plan = make_plan(experts.contiguous(), num_experts, num_routes)
    return plan.routes, plan.offsets[1:].clone()


@sort_routes.register_fake
def _(experts: Tensor, num_experts: int, num_routes: int, backend: str) -> tuple[Tensor, Tensor]:
    return experts.new_empty(num_routes, dtype=torch.int32), experts.new_empty(num_experts, dtype=torch.int32)


@torch.library.custom_op("moelab::place_routes", mutates_args=())
def place(
    order: Tensor, ends: Tensor, room_ends: Tensor, num_rows: int, num_routes: int, backend: str
) -> tuple[Tensor, Tensor]:
    kernel = choose_twin("sparse", "place", backend, order, torch.float32)
    if min(len(order), num_rows, num_routes) == 0:
        return order.new_full((num_rows,), -1), order.new_full((num_routes,), -1)
    with running_on(order.device):
        return kernel(order.contiguous(), ends.contiguous(), room_ends.contiguous(), num_rows, num_routes)


@place.register_fake
def _(
    order: Tensor, ends: Tensor, room_ends: Tensor, num_rows: int, num_routes: int, backend: str
) -> tuple[Tensor, Tensor]:
    return order.new_empty(num_rows), order.new_empty(num_routes)


@torch.library.custom_op("moelab::gather", mutates_args=())
def gather(x: Tensor, weights: Tensor | None, routes: Tensor, rows: Tensor, backend: str) -> Tensor:
    kernel = choose_twin("sparse", "gather", backend, x)
    if min(x.numel(), routes.numel(), rows.numel()) == 0:
        return x.new_zeros(len(routes), x.shape[1])
    with running_on(x.device):
        return kernel(x.contiguous(), contiguous(weights), routes, rows.shape[1])


@gather.register_fake
def _(x: Tensor, weights: Tensor | None, routes: Tensor, rows: Tensor, backend: str) -> Tensor:
    return x.new_empty(routes.shape[0], x.shape[1])


@torch.library.custom_op("moelab::scatter", mutates_args=())
def scatter(source: Tensor, weights: Tensor | None, routes: Tensor, rows: Tensor, backend: str) -> Tensor:
    kernel = choose_twin("sparse", "scatter", backend, source)
    if min(source.numel(), rows.numel()) == 0:
        return source.new_zeros(len(rows), source.shape[1])
    with running_on(source.device):
        return kernel(source.contiguous(), contiguous(weights), rows)


@scatter.register_fake
def _(source: Tensor, weights: Tensor | None, routes: Tensor, rows: Tensor, backend: str) -> Tensor:
    return source.new_empty(rows.shape[0], source.shape[1])


@torch.library.custom_op("moelab::route_dots", mutates_args=())
def route_dots(x: Tensor, source: Tensor, rows: Tensor, backend: str) -> Tensor:
    if min(source.numel(), rows.numel()) == 0:
        return _unwritten_dots(x, source, rows, backend).zero_()
    with running_on(x.device):
        return choose_twin("sparse", "route_dots", backend, x)(x.contiguous(), source.contiguous(), rows)


@route_dots.register_fake
def _unwritten_dots(x: Tensor, source: Tensor, rows: Tensor, backend: str) -> Tensor:
    return x.new_empty(rows.shape, dtype=torch.promote_types(x.dtype, torch.float32))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    moved, weights, routes, rows, ctx.backend = inputs
    ctx.save_for_backward(moved if weights is not None and weights.requires_grad else None, weights, routes, rows)


def _differentiate_gather(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, routes, rows = ctx.saved_tensors
    d_x = scatter(grad, weights, routes, rows, ctx.backend) if ctx.needs_input_grad[0] else None
    return d_x, None if x is None else route_dots(x, grad, rows, ctx.backend), None, None, None


def _differentiate_scatter(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    source, weights, routes, rows = ctx.saved_tensors
    d_source = gather(grad, weights, routes, rows, ctx.backend) if ctx.needs_input_grad[0] else None
    return d_source, None if source is None else route_dots(grad, source, rows, ctx.backend), None, None, None


gather.register_autograd(_differentiate_gather, setup_context=_save)
scatter.register_autograd(_differentiate_scatter, setup_context=_save)
