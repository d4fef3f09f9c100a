"""The activations of `moelab.kernels.activations`, for use in epilogues."""

from functools import cache
from typing import Any

import triton
import triton.language as tl

from moelab.kernels.activations import Activation


@cache
def constant(activation: Activation) -> tuple[tl.constexpr, ...]:
    """The `ACTIVATION` of `activate` and `shifted`."""
    return tuple(map(tl.constexpr, (activation.function, activation.alpha, activation.limit, activation.shift)))


@triton.jit
def shifted(up: tl.tensor, ACTIVATION: "Any") -> "Any":
    """The factor that the up values give, and its derivative."""
    slope = tl.full(up.shape, 1.0, tl.float32)
    if ACTIVATION[0] == "clamped_silu":
        LIMIT: tl.constexpr = ACTIVATION[2]
        slope = tl.where(tl.abs(up) > LIMIT, 0.0, slope)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + ACTIVATION[3]
    return up, slope


@triton.jit
def activate(z: tl.tensor, ACTIVATION: "Any") -> "Any":
    """f(z) and f'(z). A NaN stays a NaN."""
    FUNCTION: tl.constexpr = ACTIVATION[0]
    if FUNCTION == "identity":
        value = z
        slope = tl.full(z.shape, 1.0, tl.float32)
    elif FUNCTION == "silu":
        sigmoid = tl.sigmoid(z)
        value = z * sigmoid
        slope = sigmoid + value * (1 - sigmoid)
    elif FUNCTION == "clamped_silu":
        cut = tl.where(z > ACTIVATION[2], ACTIVATION[2], z)
        sigmoid = tl.sigmoid(cut * ACTIVATION[1])
        value = cut * sigmoid
        slope = tl.where(z > ACTIVATION[2], 0.0, sigmoid + value * ACTIVATION[1] * (1 - sigmoid))
    elif FUNCTION == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)
        value = z * cdf
        slope = cdf + z * 0.3989422804014327 * tl.exp(-0.5 * z * z)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), with u = √(2/π)·(z + 0.044715·z³).
        cdf = tl.sigmoid(z * (1.5957691216057308 + 0.07135481627260025 * z * z))
        value = z * cdf
        slope = cdf + value * (1 - cdf) * (1.5957691216057308 + 0.21406444881780073 * z * z)
    elif FUNCTION == "relu":
        value = tl.where(z <= 0, 0.0, z)
        slope = tl.where(z <= 0, 0.0, 1.0)
    else:
        tl.static_assert(FUNCTION == "relu2")
        positive = tl.where(z <= 0, 0.0, z)
        value = positive * positive
        slope = 2 * positive
    return value, slope
