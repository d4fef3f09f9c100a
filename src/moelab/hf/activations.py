"""Which of transformers' activations the kernels have."""

from typing import Any

import torch.nn.functional as F
from torch import nn
from transformers import activations

from moelab.kernels.activations import ACTIVATIONS

# By exact class, since a subclass may compute anything.
_FUNCTIONS = {
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
}
_NAMES = {(activation.function, activation.gated): name for name, activation in ACTIVATIONS.items()}


def activation_name(function: Any, *, gated: bool) -> str | None:
    """moelab's name for `function`, or if `gated` for function(gate)·up. None if it has none."""
    if type(function) is nn.GELU:
        return _NAMES["gelu" if function.approximate == "none" else "gelu_tanh", gated]
    return _NAMES.get(("silu" if function is F.silu else _FUNCTIONS.get(type(function), ""), gated))
