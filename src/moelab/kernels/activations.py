"""The experts' activations, and their meaning in plain torch."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

CLAMPED = "clamped_silu"
_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]?\d+)?|inf)")

# name: (f(z), grad·f'(z)). Autograd is off inside a registered op, so the derivatives are spelt out.
_FUNCTIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "identity": (lambda z: z, lambda grad, z: grad),
    "silu": (F.silu, torch.ops.aten.silu_backward),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), partial(torch.ops.aten.gelu_backward, approximate="tanh")),
    "relu": (F.relu, lambda grad, z: torch.where(z <= 0, 0, grad)),
    "relu2": (lambda z: F.relu(z).square(), lambda grad, z: 2 * grad * F.relu(z)),
}


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Activation:
    """f(z) on [..., I], or if gated f(gate)·up on [..., 2I] with the gate half first.

    The other fields are for the function "clamped_silu", which gives g·sigmoid(alpha·g)·(u + shift). There g is the
    gate, cut off above `limit`, and u the up value, cut off at ±`limit`. If `interleaved`, the two alternate.
    """

    function: str
    gated: bool
    alpha: float = 1.0
    limit: float = math.inf
    shift: float = 0.0
    interleaved: bool = False

    @property
    def parts(self) -> int:
        """Pre-activation values per hidden value."""
        return 2 if self.gated else 1

    def __call__(self, pre: Tensor) -> Tensor:
        return self.gating(*self._split(pre)) if self.gated else _FUNCTIONS[self.function][0](pre)

    def gating(self, gate: Tensor, up: Tensor) -> Tensor:
        if self.function != CLAMPED:
            return _FUNCTIONS[self.function][0](gate) * up
        gate = gate.clamp(max=self.limit)
        return gate * (gate * self.alpha).sigmoid() * (up.clamp(-self.limit, self.limit) + self.shift)

    def backward(self, pre: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The activation of `pre`, and `pre`'s gradient given the activation's."""
        function, chain = _FUNCTIONS["silu" if self.function == CLAMPED else self.function]
        if not self.gated:
            return function(pre), chain(grad, pre)
        gate, up = self._split(pre)
        if self.function != CLAMPED:
            opening = function(gate)
            return opening * up, torch.cat([chain(grad * up, gate), grad * opening], dim=-1)
        scaled, factor = gate.clamp(max=self.limit) * self.alpha, up.clamp(-self.limit, self.limit) + self.shift
        opening, d_pre = function(scaled) / self.alpha, torch.empty_like(pre)
        d_gate, d_up = self._split(d_pre)
        d_gate.copy_(chain(grad * factor, scaled)).masked_fill_(gate > self.limit, 0)
        d_up.copy_(grad * opening).masked_fill_(up.abs() > self.limit, 0)
        return opening * factor, d_pre

    def _split(self, pre: Tensor) -> tuple[Tensor, ...]:
        return (pre[..., ::2], pre[..., 1::2]) if self.interleaved else pre.chunk(2, dim=-1)


IDENTITY = Activation("identity", gated=False)
ACTIVATIONS = {
    "swiglu": Activation("silu", gated=True),
    "geglu": Activation("gelu", gated=True),
    "geglu_tanh": Activation("gelu_tanh", gated=True),
    "gelu": Activation("gelu", gated=False),
    "gelu_tanh": Activation("gelu_tanh", gated=False),
    "relu": Activation("relu", gated=False),
    "relu2": Activation("relu2", gated=False),
}


def find_activation(name: str) -> Activation:
    """One of `ACTIVATIONS`, or SwiGLU with options, such as "swiglu(limit=7, alpha=1.702, shift=1)"."""
    if name in ACTIVATIONS:
        return ACTIVATIONS[name]
    return (_with_options if torch.compiler.is_compiling() else _with_options_once)(name)


def _with_options(name: str) -> Activation:
    if not (isinstance(name, str) and name.startswith("swiglu(") and name.endswith(")")):
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    options = {"alpha": 1.0, "limit": math.inf, "shift": 0.0, "interleaved": 0.0}
    for option in name[len("swiglu(") : -1].split(","):
        key, _, value = option.replace(" ", "").partition("=")
        if key not in options or not _NUMBER.fullmatch(value):
            raise ValueError(f"swiglu takes a number for any of {', '.join(options)}, got {option.strip()!r}")
        options[key] = float(value)
    alpha, limit, shift, interleaved = options.values()
    if not (0 < alpha < math.inf and limit > 0 and abs(shift) < math.inf):
        raise ValueError(
            f"swiglu needs a positive limit, a positive and finite alpha, and a finite shift, got {name!r}"
        )
    return Activation(CLAMPED, True, alpha, limit, shift, bool(interleaved))


_with_options_once = cache(_with_options)
