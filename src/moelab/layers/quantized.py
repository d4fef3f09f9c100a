"""Experts in 8 bits, and the call that puts them into a trained model."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from moelab.checks import check_choice, check_tensor
from moelab.kernels.activations import find_activation
from moelab.kernels.schemes import SCHEMES
from moelab.kernels.weight import Weight, quantize_weight
from moelab.layers.experts import Experts
from moelab.ops.experts import routed_experts
from moelab.ops.quantize import DEEPEST
from moelab.routing import Routing

FORMAT_VERSION = 1  # raise it only together with a migration; docs/reference/formats.md describes the state
_VALUES, _SCALES = ("w1_values", "w2_values"), ("w1_scales", "w2_scales")
Model = TypeVar("Model", bound=nn.Module)


class QuantizedExperts(nn.Module):
    """`Experts` for inference, with weights and activations in 8 bits.

    The weights are not saved as `w1` and `w2`, or unquantised experts would load them without their scales.
    """

    w1_values: Tensor
    w1_scales: Tensor
    w2_values: Tensor
    w2_scales: Tensor
    b1: Tensor | None
    b2: Tensor | None
    chunk_tokens: int | None = None

    def __init__(self, experts: Experts, scheme: str) -> None:
        super().__init__()
        self.scheme, self.activation, self.backend = scheme, experts.activation, experts.backend
        self.chunk_tokens = experts.chunk_tokens
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION, device=experts.w1.device))
        for name, parts in (("w1", find_activation(self.activation).parts), ("w2", 1)):
            weight = quantize_weight(getattr(experts, name), SCHEMES[scheme], parts)
            self.register_buffer(f"{name}_values", weight.values)
            self.register_buffer(f"{name}_scales", weight.scales)
        for name, bias in (("b1", experts.b1), ("b2", experts.b2)):
            self.register_buffer(name, None if bias is None else bias.detach().clone())
        self.train(experts.training)

    def forward(self, x: Tensor, routing: Routing) -> Tensor:
        blocked = SCHEMES[self.scheme].blocked
        w1 = Weight(self.w1_values, self.b1, self.w1_scales, blocked)
        w2 = Weight(self.w2_values, self.b2, self.w2_scales, blocked)
        options = self.activation, self.backend, routing.max_routes, routing.weigh_inputs, self.chunk_tokens
        return routed_experts(x, w1, w2, routing.experts, routing.weights, *options)

    def extra_repr(self) -> str:
        num_experts, dim, hidden_dim = self.w2_values.shape
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("scheme", "activation", "backend"))
        return f"{dim=}, {hidden_dim=}, {num_experts=}, {options}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Only the biases follow a change of dtype, which would widen FP8 values and round the scales."""

        def keeping_dtype(tensor: Tensor) -> Tensor:
            if tensor is self.b1 or tensor is self.b2:
                return fn(tensor)
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        return super()._apply(keeping_dtype, recurse)

    def __getstate__(self) -> dict[str, Any]:
        """The values go as bytes, since `pickle` writes an FP8 tensor that it cannot read back."""
        as_bytes = {name: getattr(self, name).view(torch.uint8) for name in _VALUES}
        return super().__getstate__() | {"_buffers": self._buffers | as_bytes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name in _VALUES:
            setattr(self, name, getattr(self, name).view(SCHEMES[self.scheme].dtype))

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        """Refuse before copying anything: torch would cast another scheme's values without a word."""
        names = "format_version", *_VALUES, *_SCALES
        saved = {name: state[prefix + name] for name in names if prefix + name in state}
        for name, tensor in saved.items():
            check_tensor(prefix + name, tensor)
        version = saved.get("format_version")
        if version is not None and not version.is_meta and version.tolist() != FORMAT_VERSION:
            remedy = "upgrade moelab" if version.dim() == 0 and version > FORMAT_VERSION else "the state is damaged"
            raise RuntimeError(
                f"{prefix}format_version is {version.tolist()}, but this moelab reads format {FORMAT_VERSION}; {remedy}"
            )
        if f"{prefix}w1" in state:
            raise RuntimeError(f"{prefix}w1 is not quantised; load this state before moelab.quantize")
        for name, tensor in saved.items():
            own = getattr(self, name)
            if (tensor.dtype, tensor.shape) != (own.dtype, own.shape):
                raise RuntimeError(
                    f"{prefix}{name} is {tensor.dtype} {list(tensor.shape)}, but scheme {self.scheme!r} needs "
                    f"{own.dtype} {list(own.shape)} here; it was saved with another scheme or size, or cast since"
                )
            if name in _SCALES and not _finite(tensor):
                raise RuntimeError(f"{prefix}{name} holds NaN or infinity; the state is damaged")
        super()._load_from_state_dict(state, prefix, *rest)


def _finite(scales: Tensor) -> bool:
    return scales.is_meta or bool(scales.isfinite().all())


def _convert(name: str, experts: Experts, scheme: str) -> QuantizedExperts:
    if type(experts).forward is not Experts.forward:
        raise TypeError(f"{name} is a {type(experts).__name__}, whose own forward the 8-bit experts would not run")
    if scheme == "int8" and (depth := max(experts.w2.shape[1:])) > DEEPEST:
        raise ValueError(f"{name} has rows of {depth} values, but int8 sums at most {DEEPEST}; use an FP8 scheme")
    made = QuantizedExperts(experts, scheme)
    for weight, scales in (("w1", made.w1_scales), ("w2", made.w2_scales)):
        if not _finite(scales):
            raise ValueError(f"{name}.{weight} holds NaN or infinity, which 8 bits cannot scale")
    return made


def quantize(model: Model, scheme: str = "int8") -> Model:
    """Turn the routed experts of every `MoE` in `model` to 8 bits for inference, in place, and return `model`.

    Gates, shared experts and biases keep their precision. If it raises, the model is unchanged.
    To load a saved result, quantise a new model with the same scheme and call `load_state_dict`.

    Args:
        model: an `MoE`, or a module that holds some.
        scheme: "int8" or "fp8", with a scale for each token and output channel; or "fp8_block", with
            DeepSeek-V3's scales for 128 values of a token and 128 × 128 weights.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    check_choice("scheme", scheme, SCHEMES)
    modules = dict(model.named_modules(remove_duplicate=False))
    found = {name: module for name, module in modules.items() if name and isinstance(module, Experts)}
    if not found:
        done = any(isinstance(module, QuantizedExperts) for module in modules.values())
        raise ValueError(f"{type(model).__name__} {'is already quantised' if done else 'holds no moelab.MoE'}")
    for name in found:
        if hasattr(modules[name.rpartition(".")[0]], "get_base_layer"):
            raise ValueError(f"{name} has a PEFT adapter, which 8 bits would lose; call merge_and_unload() first")
    distinct = {experts: name for name, experts in found.items()}
    made = {experts: _convert(name, experts, scheme) for experts, name in distinct.items()}
    for name, experts in found.items():
        model.set_submodule(name, made[experts])
    return model
