"""The experts implementation "moelab". Weights are fetched on every call, since PEFT substitutes computed ones."""

import inspect
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from moelab.hf.activations import activation_name, clamped_name
from moelab.ops import fused_moe
from moelab.ops.backends import check_backend
from moelab.ops.experts import unfused_moe
from moelab.ops.operands import FLOATS

NAME = "moelab"

# A later transformers may describe experts by options that are unknown here. Ignoring one would be wrong in silence.
_KNOWN = "experts_class", "experts_interface", "is_concatenated", "is_transposed", "has_bias", "has_gate"
_NEWER_OPTIONS = {
    name: option.default
    for name, option in inspect.signature(moe.use_experts_implementation).parameters.items()
    if name not in (*_KNOWN, "has_post_expert_norm")
}


def register(*, backend: str = "auto") -> None:
    """Let transformers models take `experts_implementation="moelab"`. `backend` is that of `fused_moe`."""
    check_backend(backend)
    moe.ExpertsInterface.register(NAME, partial(_forward, backend))


def _forward(backend: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """[T, D] for tokens [T, D]. Id E, which expert parallelism gives to another rank's slot, becomes an empty slot."""
    w1, w2, b1, b2 = _operands(module)
    x, ids = hidden_states, torch.where(top_k_index == w1.shape[0], -1, top_k_index)
    if x.dtype != w1.dtype and not torch.is_autocast_enabled(x.device.type):  # some models keep their norms in fp32
        x = x.to(w1.dtype)
    if activation := _fused_activation(module):
        y = fused_moe(x, w1, w2, ids, top_k_weights, b1=b1, b2=b2, activation=activation, backend=backend)
    else:
        between = module._apply_gate if module.has_gate else module.act_fn
        finish = partial(_norm, module) if _has_norm(module) else None
        y = unfused_moe(x, w1, w2, ids, top_k_weights, between, b1=b1, b2=b2, finish=finish, backend=backend)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _operands(module: Any) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Views of the weights and biases in the layout of `fused_moe`."""
    for option, default in _NEWER_OPTIONS.items():
        if (value := getattr(module, option, default)) != default:
            raise _refusal(module, f"it has {option}={value!r}, which is newer than this moelab")
    if not module.is_concatenated and module.has_gate and _has_default_gate(module):
        raise _refusal(module, "its gate and up rows alternate, but it has no _apply_gate to part them")
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = _tensor(module, first), _tensor(module, "down_proj")
    if module.is_transposed:
        w1, w2 = w1.mT, w2.mT
    if module.has_bias:
        return w1, w2, _tensor(module, f"{first}_bias"), _tensor(module, "down_proj_bias")
    return w1, w2, None, None


def _tensor(module: nn.Module, name: str) -> Tensor:
    tensor: Any = getattr(module, name, None)
    # Quantised and distributed tensors are subclasses that claim a floating dtype. So are a tracer's.
    if type(tensor) not in (nn.Parameter, Tensor) and not (
        isinstance(tensor, Tensor) and torch.compiler.is_compiling()
    ):
        raise _refusal(module, f"{name} must be a plain tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOATS:
        raise _refusal(module, f"{name} must be an unquantised floating-point tensor, got {tensor.dtype}")
    return tensor


def _refusal(module: nn.Module, reason: str) -> NotImplementedError:
    return NotImplementedError(
        f"moelab cannot compute {type(module).__name__}: {reason}. Choose another experts_implementation"
    )


def _has_norm(module: nn.Module) -> bool:
    return module.__dict__.get("has_post_expert_norm", False)  # absent in 5.17, and a failing getattr is slow


def _norm(module: Any, rows: Tensor, ids: Tensor) -> Tensor:
    if hasattr(module, "_apply_post_expert_norm"):
        return module._apply_post_expert_norm(rows, ids)
    return module.post_expert_norm(rows)  # up to transformers 5.25


def _has_default_gate(module: Any) -> bool:
    return type(module)._apply_gate is moe._default_apply_gate and "_apply_gate" not in module.__dict__


def _fused_activation(module: Any) -> str | None:
    """The activation with which `fused_moe` computes all that `module` does, if there is one."""
    if _has_norm(module):
        return None
    if module.has_gate and not _has_default_gate(module):
        return None if "_apply_gate" in module.__dict__ else clamped_name(module)
    return activation_name(module.act_fn, gated=module.has_gate)


@dataclass(frozen=True)
class Usage:
    """The names of a model's experts modules, by what computes them.

    Attributes:
        fused: `fused_moe`.
        unfused: moelab's two products, with the model's own activation or norm in torch.
        other: another implementation.
    """

    fused: tuple[str, ...]
    unfused: tuple[str, ...]
    other: tuple[str, ...]

    @property
    def layers(self) -> int:
        """How many use moelab."""
        return len(self.fused) + len(self.unfused)

    def __str__(self) -> str:
        total = self.layers + len(self.other)
        if total == 0:
            return "no layer uses moelab: the model has no experts on transformers' experts interface"
        return f"{self.layers} of {total} layers of experts use moelab, {len(self.fused)} of them fused"


def usage(model: nn.Module) -> Usage:
    """Which layers of `model` really use moelab. Warns if none does.

    transformers accepts the name also for a model whose experts never ask for an implementation.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch module, got {type(model).__name__}")
    names: dict[str, list[str]] = {"fused": [], "unfused": [], "other": []}
    for name, module in model.named_modules():
        if hasattr(type(module), "_apply_gate") and "has_gate" in module.__dict__:
            kind = "other" if not _chooses_moelab(module) else "fused" if _fused_activation(module) else "unfused"
            names[kind].append(name)
    found = Usage(**{kind: tuple(own) for kind, own in names.items()})
    if not found.layers:
        warnings.warn(f"{type(model).__name__}: {found}", stacklevel=2)
    return found


def _chooses_moelab(module: Any) -> bool:
    """Quantised experts look their implementation up in registries of their own, which their `forward` closes over.

    A subclass's own `forward` is passed over if it calls `super()`.
    """
    for forward in (vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)):
        if any(cell.cell_contents is moe.ALL_EXPERTS_FUNCTIONS for cell in forward.__closure__ or ()):
            return module.config._experts_implementation == NAME
        if "super" not in forward.__code__.co_names:
            break
    return False
