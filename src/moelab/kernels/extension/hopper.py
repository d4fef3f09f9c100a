"""The schemas of the experts' kernels for Hopper. `moelab.kernels.cuda` wraps them in the form of their twins.

`torch.compile` sees only the operators of `moelab.ops` around them, so they need no fakes.
"""

import torch

from moelab.kernels.extension.operators import Operator

_LIBRARY = torch.library.Library("moelab", "FRAGMENT")
_ACTIVATION = "str function, bool gated"
_SCHEDULE = "int cluster, bool ticketed"
FUNCTIONS = ("identity", "silu", "gelu", "relu", "relu2")  # those of activations.cuh


def _define(schema: str) -> Operator:
    return getattr(torch.ops.moelab, _LIBRARY.define(schema)).default


row_matmul = _define(
    "row_matmul(Tensor source, Tensor weight, Tensor? tokens, Tensor offsets, Tensor? row_scales, "
    f"Tensor? weight_scales, {_ACTIVATION}, bool keep, bool narrow, {_SCHEDULE}) -> (Tensor, Tensor)"
)
activation_grad = _define(
    "activation_grad(Tensor dy, Tensor weight, Tensor pre, Tensor weights, Tensor routes, Tensor tokens, "
    f"Tensor offsets, {_ACTIVATION}, bool keep, {_SCHEDULE}) -> (Tensor, Tensor, Tensor)"
)
weight_grad = _define(
    f"weight_grad(Tensor left, Tensor right, Tensor tokens, Tensor offsets, bool gather_left, {_SCHEDULE}) -> Tensor"
)
sum_rows = _define("sum_rows(Tensor source, Tensor? weights, Tensor rows) -> Tensor")
decode = _define(
    "decode(Tensor x, Tensor w1, Tensor w2, Tensor experts, Tensor weights, Tensor? b1, Tensor? b2, "
    f"{_ACTIVATION}) -> Tensor"
)
stream = _define(
    "stream(Tensor source, Tensor weight, Tensor? bias, Tensor experts, Tensor? row_scales, Tensor? weight_scales, "
    f"{_ACTIVATION}, bool first) -> (Tensor, Tensor)"
)
