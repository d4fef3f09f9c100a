"""The shortcut that a back end may offer for a few tokens."""

from typing import Any

from torch import Tensor


def decode(*operands: Any) -> Tensor | None:
    """The output of `fused_moe` without a plan; or None, and the caller takes the usual kernels, which are its twin.

    The operands are x, w1, w2, experts, weights, b1, b2 and the activation. In 8 bits, the first product's `Scales`,
    w2's scales and `eps` follow.
    """
    return None
