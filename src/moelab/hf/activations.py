"""Which of transformers' activations the kernels have."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.symbolic_shapes import guard_scalar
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

# transformers' own `_apply_gate`s that clamp before a SiLU: the attributes with the limit and any alpha, and the rest.
_CLAMPED = {
    "DeepseekV4Experts": ("limit", None, ""),
    "Glm5NextTextExperts": ("swiglu_limit", None, ""),
    "HYV4Experts": ("swiglu_limit", None, ""),
    "HYV4VLExperts": ("swiglu_limit", None, ""),
    "GptOssExperts": ("limit", "alpha", ", shift=1, interleaved=1"),
    "MiniMaxM3VLExperts": ("swiglu_limit", "swiglu_alpha", ", shift=1"),
    "OpenAIPrivacyFilterExperts": ("limit", "alpha", ", shift=1"),
}


def clamped_name(module: Any) -> str | None:
    """moelab's name for the gating of experts that have an `_apply_gate` of their own. None if it has none."""
    kind = type(module)
    known = _CLAMPED.get(kind.__name__)
    if known is None or not kind._apply_gate.__module__.startswith("transformers.models."):
        return None
    limit, alpha = getattr(module, known[0]), getattr(module, known[1]) if known[1] else 1
    by_silu = known[1] or activation_name(getattr(module, "act_fn", F.silu), gated=True) == "swiglu"
    if not (
        by_silu and isinstance(limit, (int, float)) and isinstance(alpha, (int, float)) and limit > 0 and alpha > 0
    ):
        return None
    if torch.compiler.is_compiling():  # it may have made symbols of them
        limit, alpha = guard_scalar(limit), guard_scalar(alpha)
    return f"swiglu(limit={limit}, alpha={alpha}{known[2]})"


def activation_name(function: Any, *, gated: bool) -> str | None:
    """moelab's name for `function`, or if `gated` for function(gate)·up. None if it has none."""
    if type(function) is nn.GELU:
        return _NAMES["gelu" if function.approximate == "none" else "gelu_tanh", gated]
    return _NAMES.get(("silu" if function is F.silu else _FUNCTIONS.get(type(function), ""), gated))
