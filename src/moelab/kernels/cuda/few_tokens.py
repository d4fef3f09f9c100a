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
) -> Tensor | None:
    """The output of `fused_moe`. None if the tokens are too many, or the operands do not suit."""
    method = tiles.decoding_method(experts.shape[0], experts.shape[1], w1.shape[0])
    if method is None or w2.shape[1] % 8 or not suit_rows(x, w1, w2, b1, b2):
        return None
    if method == "by route":
        return hopper.decode(x, w1, w2, experts, weights, b1, b2, activation.function, activation.gated)
    hidden, rows = hopper.stream(x, w1, b1, experts, None, None, activation.function, activation.gated, True)
    outputs, _ = hopper.stream(hidden, w2, b2, experts, None, None, "identity", False, False)
    return hopper.sum_rows(outputs, weights, rows)


def decode_8bit(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    scales: Scales,
    w2_scales: Tensor,
    activation: Activation,
    eps: float,
) -> Tensor | None:
    """The same for 8-bit tokens and weights, without biases. `scales` are those of the first product."""
    if tiles.decoding_method(experts.shape[0], experts.shape[1], w1.shape[0]) is None:
        return None
    if w2.shape[1] % 8 or not (is_dense(w1) and is_dense(w2) and suit_product(x, w1, scales)):
        return None
    hidden, rows = hopper.stream(x, w1, None, experts, *scales[:2], activation.function, activation.gated, True)
    hidden, hidden_scales = quantize_rows(hidden, Scheme(w2.dtype, blocked=False), eps)
    outputs, _ = hopper.stream(hidden, w2, None, experts, hidden_scales, w2_scales, "identity", False, False)
    return hopper.sum_rows(outputs, weights, rows)
