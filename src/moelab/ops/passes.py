"""The experts' forward and backward passes, written once for every back end and format.

Forward is: plan, product with w1 and activation, product with w2, combine. Either weight may be missing, and then
that half is left out: without w2 the result is the sorted rows, and without w1 the input is.

Between the passes only the inputs, the pre-activation and the plan are kept, and no matrix product is repeated. An
operator returns no plan, so under a compiler the backward pass sorts the routes again.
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

_BIAS_COLUMNS = 16  # the fewest that every fast kernel takes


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
) -> tuple[Tensor, Tensor | None, Plan | None]:
    """The output; with `keep`, the pre-activation's rows; and the plan, if one was made."""
    first: Any = w1 or w2
    last = w2 or first
    up = Product.of(first, call.dtype, call.num_rows, call.activation)
    down = Product.of(last, call.dtype, call.num_rows)
    if call.num_rows == 0:
        resolve_backend(call.backend, up.device, call.dtype)
        checked_ids("expert ids", experts, up.shape[0])
        y = x.values.new_zeros(experts.shape[0] if w2 else 0, down.shape[1], dtype=call.dtype)
        return y, y.new_empty(0, up.shape[1]) if keep else None, None
    x = call.factor(up, _aligned(x.values)) if x.scales is None else Rows(_aligned(x.values), x.scales)
    whole = w1 and w2 and not keep and call.num_rows == experts.numel()
    if whole and (decode := choose_decode(call.backend, up, down, experts.shape[0])):
        return decode(x, w1, w2, experts, weights, partial(call.factor, down)), None, None

    kernels, pre = choose(call.backend, up), None
    plan = kernels.make_plan(experts, up.shape[0], call.num_rows)
    if w1:
        rows, pre = kernels.matmul(x, w1, plan, gather=True, keep=keep)
        del x
        if not w2:
            return _zero_spare(rows, plan), None, plan
        x = call.factor(down, rows)
        del rows
    kernels = choose(call.backend, down)
    rows, _ = kernels.matmul(x, last, plan)
    del x
    return kernels.combine(rows, weights, plan), pre, plan


def backward(
    call: Call, dy: Tensor, saved: dict[str, Any], plan: Plan | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """The `wanted` gradients, by the names of `fused_moe`'s arguments. The others' kernels do not run.

    `saved` has those arguments and "pre", which is taken out, so that it is freed before any weight gradient is made.
    """
    x, w1, w2, b2, weights = saved["x"], saved["w1"], saved["w2"], saved["b2"], saved["weights"]
    x, dy, last = _aligned(x), _aligned(dy), w1 if w2 is None else w2
    kernels = call.kernels(Weight(last.mT), call.activation)
    plan = plan or kernels.make_plan(saved["experts"], last.shape[0], call.num_rows)
    grads, d_pre = {}, dy

    if w2 is not None and {*wanted} != {"b2"}:
        d_pre, grads["weights"], weighted = kernels.activation_grad(
            dy, w2, x if w1 is None else _aligned(saved.pop("pre")), weights, plan, keep="w2" in wanted
        )
        if weighted is not None:
            grads["w2"] = _weight_grad(kernels, w2, dy, weighted, plan, gather_left=True)
        del weighted
    # A bias is a weight whose input is always 1, so the same kernel serves.
    if "b2" in wanted:
        scales = weights.view(-1, 1).index_select(0, plan.routes).to(dy.dtype).repeat(1, _BIAS_COLUMNS)
        grads["b2"] = kernels.weight_grad(dy, scales, plan, gather_left=True)[..., 0].contiguous()
    if b2 is not None and "weights" in wanted:  # one dense product with all the biases costs less than gathering
        grads["weights"] += (dy @ b2.T).gather(1, saved["experts"].long().clamp(min=0)).masked_fill_(plan.rows < 0, 0)

    if w1 is None:
        return grads | {"x": _zero_spare(d_pre, plan)} if "x" in wanted else grads
    kernels = call.kernels(back := Weight(w1.mT))
    if "x" in wanted:
        grads["x"] = kernels.combine(kernels.matmul(Rows(d_pre), back, plan)[0], None, plan)
    if "w1" in wanted:
        grads["w1"] = _weight_grad(kernels, w1, d_pre, x, plan, gather_left=False)
    if "b1" in wanted:
        ones = x.new_ones(x.shape[0], _BIAS_COLUMNS)
        grads["b1"] = kernels.weight_grad(d_pre, ones, plan, gather_left=False)[..., 0].contiguous()
    return grads


def is_transposed(weight: Tensor) -> bool:
    """Such a weight gets a transposed gradient, which autograd would otherwise copy into its layout."""
    return weight.dim() == 3 and weight.stride(1) == 1 and weight.stride(2) != 1


def _weight_grad(
    kernels: Kernels[Any, Never], weight: Tensor, left: Tensor, right: Tensor, plan: Plan, *, gather_left: bool
) -> Tensor:
    if is_transposed(weight):
        return kernels.weight_grad(right, left, plan, gather_left=not gather_left).mT
    return kernels.weight_grad(left, right, plan, gather_left=gather_left)


def _aligned(rows: Tensor) -> Tensor:
    """A copy costs less than slower kernels would, and keeps the rows' address out of the choice."""
    return rows if rows.data_ptr() % 16 == 0 else rows.clone()


def _zero_spare(rows: Tensor, plan: Plan) -> Tensor:
    """No kernel writes the rows of empty slots, and a NaN there would reach the gradient of an activation's weights."""
    return rows.masked_fill_((torch.arange(rows.shape[0], device=rows.device) >= plan.offsets[-1])[:, None], 0)
