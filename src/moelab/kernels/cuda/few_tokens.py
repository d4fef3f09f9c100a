"""The whole forward pass without a plan, where reading the weights takes all the time."""

from torch import Tensor

from moelab.kernels.activations import Activation
from moelab.kernels.cuda import tiles
from moelab.kernels.cuda.operands import suit_rows
from moelab.kernels.extension import hopper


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
    outputs, rows = hopper.stream(x, w1, w2, experts, b1, b2, activation.function, activation.gated)
    return hopper.sum_rows(outputs, weights, rows)
