"""The whole forward pass without a plan, where reading the weights takes all the time."""

from torch import Tensor

from moelab.kernels.activations import Activation
from moelab.kernels.cuda import tiles
from moelab.kernels.cuda.operands import is_dense, suit_product, suit_rows
from moelab.kernels.extension import hopper
from moelab.kernels.schemes import Scales, Scheme
from moelab.kernels.triton import quantize_rows


def decode(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    b1: Tensor | None,
    b2: Tensor | None,
    activation: Activation,
    scales: Scales | None = None,
    w2_scales: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor | None:
    method = tiles.decoding_method(experts.shape[0], experts.shape[1], w1.shape[0])
    if method is None or w2.shape[1] % 8 or activation.function not in hopper.FUNCTIONS:
        return None
    if scales is None:
        suit = suit_rows(x, w1, w2, b1, b2)
    else:
        suit = b1 is None and b2 is None and is_dense(w1) and is_dense(w2) and suit_product(x, w1, scales)
    if not suit:
        return None
    if method == "by route" and scales is None:
        return hopper.decode(x, w1, w2, experts, weights, b1, b2, activation.function, activation.gated)
    row_scales, w1_scales = scales[:2] if scales else (None, None)
    hidden, rows = hopper.stream(x, w1, b1, experts, row_scales, w1_scales, activation.function, activation.gated, True)
    if scales:
        hidden, row_scales = quantize_rows(hidden, Scheme(w2.dtype, blocked=False), eps)
    outputs, _ = hopper.stream(hidden, w2, b2, experts, row_scales, w2_scales, "identity", False, False)
    return hopper.sum_rows(outputs, weights, rows)
