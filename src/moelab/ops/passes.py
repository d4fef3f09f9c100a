"""The experts' forward and backward passes, written once for every back end and format.

Forward is: plan, product with w1 and activation, product with w2, combine. Either weight may be missing, and then
that half is left out: without w2 the result is the sorted rows, and without w1 the input is.

Between the passes only the inputs, the pre-activation and the `Extras` are kept, and no wide product is repeated. An
operator returns no `Extras`, so under a compiler the backward pass makes them again.

With a `precision`, every product's factors are quantised as they come, and the pre-activation is kept in FP8.

An adapter never meets its weight. A narrow product takes the rows down to its rank, and the weight's own product takes
those along as a few more terms of its sums.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple, Never

import torch
from torch import Tensor

from moelab.kernels.activations import IDENTITY, Activation
from moelab.kernels.interface import Kernels, Product
from moelab.kernels.schemes import TRAINING, TRAINING_TOKENS, count_blocks
from moelab.kernels.weight import Reuse, Rows, Weight
from moelab.ops.backends import resolve_backend
from moelab.ops.ids import checked_ids
from moelab.ops.operands import aligned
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
    precision: str | None = None

    def product(self, weight: Weight, activation: Activation = IDENTITY) -> Product:
        product = Product.of(weight, self.dtype, self.num_rows, activation)
        return product._replace(scheme=TRAINING) if self.precision else product

    def factor(self, product: Product, rows: Rows, *, tokens: bool = False) -> Rows:
        """`rows` in the format that `product` takes, unless the kernel that made them has seen to that."""
        if product.scheme is None or product.scheme.packed or rows.scales is not None:
            return rows
        scheme = TRAINING_TOKENS if tokens and self.precision else product.scheme
        return choose(self.backend, product).quantize_rows(rows.values, scheme, self.eps)

    def weight(self, product: Product, weight: Weight, witness: Tensor, backward: bool = False) -> Weight:
        """The same for a weight, which only FP8 training quantises as it goes."""
        if not self.precision:
            return weight
        reuse = Reuse(witness, backward) if self.precision == "fp8_reuse" else None
        return choose(self.backend, product).quantize_weight(weight, reuse)

    def low(self, rows: Rows, weight: Weight, plan: Plan, *, gather: bool = False) -> Tensor | None:
        """`rows` times the first factor of the adapter of `weight`, if it has one."""
        if weight.adapter is None:
            return None
        narrow = Weight(weight.adapter.a)
        return choose(self.backend, self.product(narrow)).matmul(rows, narrow, plan, gather=gather)[0].values


class Extras(NamedTuple):
    """What spares the backward pass some work: the plan, and the tokens' products with the first factor on w1."""

    plan: Plan | None = None
    low: Tensor | None = None


def forward(
    call: Call, x: Rows, w1: Weight | None, w2: Weight | None, experts: Tensor, weights: Tensor, keep: bool
) -> tuple[Tensor, Rows | None, Extras]:
    """The output; with `keep`, the pre-activation's rows; and those of the extras that were made."""
    first: Any = w1 or w2
    last = w2 or first
    up, down = call.product(first, call.activation), call.product(last)
    if call.num_rows == 0:
        resolve_backend(call.backend, up.device, call.dtype)
        checked_ids("expert ids", experts, up.shape[0])
        y = x.values.new_zeros(experts.shape[0] if w2 else 0, down.shape[1], dtype=call.dtype)
        return y, unwritten_pre(y, 0, up.shape[1], call.precision) if keep else None, Extras()
    if first.scales is not None and (keep or last.adapter):
        up = up._replace(exact=True)
    x = call.factor(up, given := Rows(aligned(x.values), x.scales), tokens=True)
    whole = w1 and w2 and not (keep or up.rank or down.rank) and call.num_rows == experts.numel()
    if whole and (decode := choose_decode(call.backend, up, down, experts.shape[0])):
        return decode(x, w1, w2, experts, weights, lambda rows: call.factor(down, Rows(rows))), None, Extras()

    kernels, pre = choose(call.backend, up), None
    plan = kernels.make_plan(experts, up.shape[0], call.num_rows)
    extras = Extras(plan, w1 and call.low(given, w1, plan, gather=True))
    if w1:
        given, pre = kernels.matmul(x, call.weight(up, w1, weights), plan, gather=True, keep=keep, low=extras.low)
        if not w2:
            return _zero_spare(given.values, plan), None, extras
        x, pre = call.factor(down, given), pre and call.factor(down, pre) if call.precision else pre
    kernels, low = choose(call.backend, down), call.low(given, last, plan)
    del given
    x, _ = kernels.matmul(x, call.weight(down, last, weights), plan, low=low)
    return kernels.combine(x.values, weights, plan), pre, extras


def unwritten_pre(like: Tensor, num_rows: int, width: int, precision: str | None) -> Rows:
    if not precision:
        return Rows(like.new_empty(num_rows, width))
    scales = like.new_empty(num_rows, count_blocks(width), dtype=torch.float32)
    return Rows(like.new_empty(num_rows, width, dtype=TRAINING.dtype), scales)


def backward(
    call: Call, dy: Tensor, saved: dict[str, Any], extras: Extras, wanted: Collection[str]
) -> dict[str, Tensor]:
    """The `wanted` gradients, by the names of `fused_moe`'s arguments, and as "w1_a" and so on of the adapters.

    The others' kernels do not run. `saved` has "x", "experts", "weights", the two `Weight`s and "pre", which is taken
    out, so that it is freed before any weight gradient is made.
    """
    w1, w2, weights = saved["w1"], saved["w2"], saved["weights"]
    x, d_out, grads = Rows(aligned(saved["x"])), Rows(aligned(dy)), {}
    back = (w2 or w1).transpose(call.dtype)
    product = call.product(back, call.activation)
    kernels, d_pre = choose(call.backend, product), d_out
    plan = extras.plan or kernels.make_plan(saved["experts"], product.shape[0], call.num_rows)
    if "w2_a" in wanted or "w1_b" in wanted:  # neither side holds tokens, so the thin one is gathered in its own order
        as_sorted = replace(plan, tokens=torch.arange(call.num_rows, dtype=plan.tokens.dtype, device=dy.device))

    if w2 and {*wanted} != {"b2"}:
        pre = x if w1 is None else Rows(aligned(saved["pre"].values), saved.pop("pre").scales)
        factors = call.factor(product, d_out, tokens=True), call.weight(product, back, weights, True)
        keep, low = any(name.startswith("w2") for name in wanted), call.low(d_out, back, plan, gather=True)
        d_pre, grads["weights"], weighted = kernels.activation_grad(*factors, pre, weights, plan, keep=keep, low=low)
        del pre, factors, back
        if weighted and "w2" in wanted:
            grads["w2"] = _weight_grad(kernels, w2.values, d_out, weighted, plan, gather_left=True)
        if weighted and "w2_a" in wanted:
            grads["w2_a"] = _thin_grad(call, low, weighted.values, as_sorted, True)
        if weighted and "w2_b" in wanted:
            grads["w2_b"] = _thin_grad(call, d_out.values, call.low(weighted, w2, plan), plan, True)
        del weighted
    # A bias is a weight whose input is always 1, so the same kernel serves, though not in FP8.
    if "b2" in wanted:
        scales = weights.view(-1, 1).index_select(0, plan.routes).to(dy.dtype).repeat(1, _BIAS_COLUMNS)
        grads["b2"] = _thin_grad(call, d_out.values, scales, plan, True)[..., 0].contiguous()
    if w2 and w2.bias is not None and "weights" in wanted:  # one dense product with all costs less than gathering
        by_expert = dy @ w2.bias.T.to(dy.dtype)
        grads["weights"] += by_expert.gather(1, saved["experts"].long().clamp(min=0)).masked_fill_(plan.rows < 0, 0)

    if w1 is None:
        return grads | {"x": _zero_spare(d_pre.values, plan)} if "x" in wanted else grads
    product = call.product(back := w1.transpose(call.dtype, call.activation.parts) if w2 else back)
    kernels, d_pre = choose(call.backend, product), call.factor(product, d_pre)
    low = call.low(d_pre, back, plan) if "x" in wanted or "w1_a" in wanted else None
    if "x" in wanted:
        rows, _ = kernels.matmul(d_pre, call.weight(product, back, weights, True), plan, low=low)
        grads["x"] = kernels.combine(rows.values, None, plan)
        del rows
    if "w1" in wanted:
        grads["w1"] = _weight_grad(kernels, w1.values, d_pre, x, plan, gather_left=False)
    if "w1_a" in wanted:
        grads["w1_a"] = _thin_grad(call, low, x.values, plan, False)
    if "w1_b" in wanted:
        low = call.low(x, w1, plan, gather=True) if extras.low is None else extras.low
        grads["w1_b"] = _thin_grad(call, d_pre.values, low, as_sorted, False)
    if "b1" in wanted:
        ones = Rows(x.values.new_ones(x.values.shape[0], _BIAS_COLUMNS))
        grads["b1"] = kernels.weight_grad(d_pre, ones, plan, gather_left=False)[..., 0].contiguous()
    return grads


def _thin_grad(call: Call, left: Any, right: Any, plan: Plan, gather_left: bool) -> Tensor:
    """`weight_grad` for an adapter or a bias, on the kernel for its own shape."""
    shape = len(plan.offsets) - 1, left.shape[1], right.shape[1]
    kernels = choose(call.backend, Product(left.device, call.dtype, call.num_rows, shape))
    return kernels.weight_grad(Rows(left), Rows(right), plan, gather_left=gather_left)


def is_transposed(weight: Tensor) -> bool:
    """Such a weight gets a transposed gradient, which autograd would otherwise copy into its layout."""
    return weight.dim() == 3 and weight.stride(1) == 1 and weight.stride(2) != 1


def _weight_grad(
    kernels: Kernels[Any, Never], weight: Tensor, left: Rows, right: Rows, plan: Plan, *, gather_left: bool
) -> Tensor:
    if is_transposed(weight):
        return kernels.weight_grad(right, left, plan, gather_left=not gather_left).mT
    return kernels.weight_grad(left, right, plan, gather_left=gather_left)


def _zero_spare(rows: Tensor, plan: Plan) -> Tensor:
    """No kernel writes the rows of empty slots, and a NaN there would reach the gradient of an activation's weights."""
    return rows.masked_fill_((torch.arange(rows.shape[0], device=rows.device) >= plan.offsets[-1])[:, None], 0)
