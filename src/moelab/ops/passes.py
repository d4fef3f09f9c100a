"""The experts' forward and backward passes, written once for every back end and format.

Forward is: plan, product with w1 and activation, product with w2, combine. Either weight may be missing, and then
that half is left out: without w2 the result is the sorted rows, and without w1 the input is.

Between the passes only the inputs and the pre-activation are kept. The backward pass sorts the routes again, which
costs microseconds, and repeats no matrix product.
"""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple, Never

import torch
from torch import Tensor

from moelab.kernels.activations import IDENTITY, Activation
from moelab.kernels.interface import Kernels, Product
from moelab.kernels.weight import Rows, Weight
from moelab.ops.backends import resolve_backend
from moelab.ops.ids import checked_ids
from moelab.ops.select import choose, choose_decode
from moelab.routing import Plan


class Call(NamedTuple):
    """What a pass needs besides tensors. `dtype` is that of its results, and `eps` that of `quantize_rows`."""

    activation: Activation
    backend: str
    num_rows: int
    dtype: torch.dtype
    eps: float = 0.0

    def kernels(self, weight: Weight, activation: Activation = IDENTITY) -> Kernels[Any, Never]:
        return choose(self.backend, Product.of(weight, self.dtype, self.num_rows, activation))

    def factor(self, product: Product, rows: Tensor) -> Rows:
        """`rows` in the format that `product` takes."""
        if product.scheme is None:
            return Rows(rows)
        return choose(self.backend, product).quantize_rows(rows, product.scheme, self.eps)


def forward(
    call: Call, x: Rows, w1: Weight | None, w2: Weight | None, experts: Tensor, weights: Tensor, keep: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, with `keep`, the pre-activation's rows."""
    first: Any = w1 or w2
    last = w2 or first
    up = Product.of(first, call.dtype, call.num_rows, call.activation)
    down = Product.of(last, call.dtype, call.num_rows)
    if call.num_rows == 0:
        resolve_backend(call.backend, up.device, call.dtype)
        checked_ids("expert ids", experts, up.shape[0])
        y = x.values.new_zeros(experts.shape[0] if w2 else 0, down.shape[1], dtype=call.dtype)
        return y, y.new_empty(0, up.shape[1]) if keep else None
    x = call.factor(up, _aligned(x.values)) if x.scales is None else Rows(_aligned(x.values), x.scales)
    whole = w1 and w2 and not keep and call.num_rows == experts.numel()
    if whole and (decode := choose_decode(call.backend, up, down, experts.shape[0])):
        return decode(x, w1, w2, experts, weights, partial(call.factor, down)), None

    kernels, pre = choose(call.backend, up), None
    plan = kernels.make_plan(experts, up.shape[0], call.num_rows)
    if w1:
        rows, pre = kernels.matmul(x, w1, plan, gather=True, keep=keep)
        del x
        if not w2:
            return _zero_spare(rows, plan), None
        x = call.factor(down, rows)
        del rows
    kernels = choose(call.backend, down)
    rows, _ = kernels.matmul(x, last, plan)
    del x
    return kernels.combine(rows, weights, plan), pre


def backward(call: Call, dy: Tensor, saved: dict[str, Any], wanted: Collection[str]) -> dict[str, Tensor]:
    """The `wanted` gradients, by the names of `fused_moe`'s arguments. The others' kernels do not run.

    `saved` has those arguments and "pre", which is taken out, so that it is freed before any weight gradient is made.
    """
    x, w1, w2, b1, b2, weights = (saved[name] for name in ("x", "w1", "w2", "b1", "b2", "weights"))
    x, dy, last = _aligned(x), _aligned(dy), w1 if w2 is None else w2
    kernels = call.kernels(Weight(last.mT), call.activation)
    plan = kernels.make_plan(saved["experts"], last.shape[0], call.num_rows)
    grads, d_pre = {}, dy

    if w2 is not None and {*wanted} != {"b2"}:
        d_pre, grads["weights"], weighted = kernels.activation_grad(
            dy, w2, x if w1 is None else _aligned(saved.pop("pre")), weights, plan, keep="w2" in wanted
        )
        if weighted is not None:
            grads["w2"] = kernels.weight_grad(dy, weighted, plan, gather_left=True)
        del weighted

    if w1 is None:
        if "x" in wanted:
            grads["x"] = _zero_spare(d_pre, plan)
    else:
        kernels = call.kernels(back := Weight(w1.mT))
        if "x" in wanted:
            grads["x"] = kernels.combine(kernels.matmul(Rows(d_pre), back, plan)[0], None, plan)
        if "w1" in wanted:
            grads["w1"] = kernels.weight_grad(d_pre, x, plan, gather_left=False)

    # A bias is a weight whose input is always 1, so the same kernels serve.
    if "b1" in wanted:
        ones = x.new_ones(x.shape[0], 1)
        grads["b1"] = call.kernels(Weight(b1[:, None])).weight_grad(d_pre, ones, plan, gather_left=False)[..., 0]
    if b2 is not None:
        kernels = call.kernels(back := Weight(b2[:, None]))
        if "b2" in wanted:
            scales = weights.view(-1, 1).index_select(0, plan.routes).to(dy.dtype)
            grads["b2"] = kernels.weight_grad(dy, scales, plan, gather_left=True)[..., 0]
        if "weights" in wanted:
            dots = kernels.matmul(Rows(dy), back, plan, gather=True)[0][:, 0]
            grads["weights"] += torch.where(plan.rows >= 0, dots[plan.rows], 0)
    return grads


def _aligned(rows: Tensor) -> Tensor:
    """A copy costs less than slower kernels would, and keeps the rows' address out of the choice."""
    return rows if rows.data_ptr() % 16 == 0 else rows.clone()


def _zero_spare(rows: Tensor, plan: Plan) -> Tensor:
    """No kernel writes the rows of empty slots, and a NaN there would reach the gradient of an activation's weights."""
    return rows.masked_fill_((torch.arange(rows.shape[0], device=rows.device) >= plan.offsets[-1])[:, None], 0)
