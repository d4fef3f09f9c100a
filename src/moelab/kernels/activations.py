"""The experts' activations, and their meaning in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """f(z) on [..., I], or if gated f(gate)·up on [..., 2I] with the gate half first."""

    function: str
    gated: bool

    @property
    def parts(self) -> int:
        """Pre-activation values per hidden value."""
        return 2 if self.gated else 1

    def __call__(self, pre: Tensor) -> Tensor:
        function, _ = _FUNCTIONS[self.function]
        if not self.gated:
            return function(pre)
        gate, up = pre.chunk(2, dim=-1)
        return function(gate) * up

    def backward(self, pre: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
        """The activation of `pre`, and `pre`'s gradient given the activation's."""
        function, chain = _FUNCTIONS[self.function]
        if not self.gated:
            return function(pre), chain(grad, pre)
        gate, up = pre.chunk(2, dim=-1)
        opening = function(gate)
        return opening * up, torch.cat([chain(grad * up, gate), grad * opening], dim=-1)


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
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]
