"""Reading a dense MLP as one expert. Names say where its weights are, and a trial shows what it does with them."""

import inspect
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from moelab.kernels.activations import ACTIVATIONS
from moelab.ops.operands import FLOATS

# The projections that stack into w1, the gate's first, and then that of w2.
_LAYOUTS = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("gate_up_proj", "down_proj"),
    ("up_proj", "down_proj"),
    ("c_fc", "c_proj"),
    ("fc1", "fc2"),
    ("fc_in", "fc_out"),
    ("dense_h_to_4h", "dense_4h_to_h"),
)
_SPREADS = 1.0, 3.0, 100.0  # of the trial's pre-activations: the two GELUs differ near 2, and clamps act far out
_TOLERANCE = 1e-6


class Dense(NamedTuple):
    """One expert's parameters, detached, and the rate of the dropout that follows them."""

    w1: Tensor
    w2: Tensor
    b1: Tensor | None
    b2: Tensor | None
    activation: str = ""
    dropout: float = 0.0


def read_dense(name: str, mlp: nn.Module) -> Dense:
    """What `mlp` computes, which is left as it was. Raises if an expert cannot compute the same."""
    try:
        dense = _read_parameters(mlp)
        rates = [module.p for module in mlp.children() if type(module) is nn.Dropout and module.p > 0]
        return dense._replace(activation=_find_activation(mlp, dense, bool(rates)), dropout=max(rates, default=0.0))
    except NotImplementedError as reason:
        raise NotImplementedError(f"cannot upcycle {name}, a {type(mlp).__name__}: {reason}") from None


def _read_parameters(mlp: nn.Module) -> Dense:
    owners = {name.partition(".")[0] for name, _ in mlp.named_parameters()}
    layout = next((names for names in _LAYOUTS if set(names) == owners), None)
    if layout is None:
        known = "; ".join(", ".join(names) for names in _LAYOUTS)
        raise NotImplementedError(f"its parameters are in {sorted(owners)}, and not in one of: {known}")
    if len(arguments := list(inspect.signature(mlp.forward).parameters)) != 1:
        raise NotImplementedError(f"it takes {arguments}, and not the tokens alone")
    weights, biases = zip(*(_read_linear(name, getattr(mlp, name)) for name in layout), strict=True)
    w1, w2 = torch.cat(weights[:-1]), weights[-1]
    if w1.shape[1] != w2.shape[0]:
        raise NotImplementedError(f"it maps a width of {w1.shape[1]} to {w2.shape[0]}")
    if len({bias is None for bias in biases}) > 1:
        raise NotImplementedError("only some of its projections have a bias")
    return Dense(w1, w2, None if biases[-1] is None else torch.cat(biases[:-1]), biases[-1])


def _read_linear(name: str, linear: Any) -> tuple[Tensor, Tensor | None]:
    """The weight [out, in] and the bias."""
    if type(linear) not in (nn.Linear, Conv1D):
        kind = f"{type(linear).__module__}.{type(linear).__name__}"
        raise NotImplementedError(f"{name} is a {kind}; upcycle before quantising or adding adapters")
    weight = linear.weight
    if type(weight) is not nn.Parameter or weight.dtype not in FLOATS or weight.is_meta:
        found = f"{type(weight).__name__} of {weight.dtype} on {weight.device}"
        raise NotImplementedError(f"{name}.weight must be a plain floating-point parameter in memory, got a {found}")
    bias = None if linear.bias is None else linear.bias.detach()
    return weight.detach().T if type(linear) is Conv1D else weight.detach(), bias


@torch.no_grad()
def _find_activation(mlp: nn.Module, dense: Dense, drops: bool) -> str:
    """In float64 and in training mode. A ReLU stands in for any dropout, to show whether that comes last."""
    trial = deepcopy(mlp).double().train()
    for name, module in trial.named_children():
        if type(module) is nn.Dropout and module.p > 0:
            setattr(trial, name, nn.ReLU())
    w1, w2, b1, b2 = (None if tensor is None else tensor.double() for tensor in dense[:4])
    assert w1 is not None
    assert w2 is not None
    x = torch.randn(len(_SPREADS), 8, w1.shape[1], generator=torch.Generator().manual_seed(0), device="cpu").to(w1)
    x *= x.new_tensor(_SPREADS)[:, None, None] / F.linear(x, w1).std()
    expected, pre, found = trial(x), F.linear(x, w1, b1), []
    for name, activation in ACTIVATIONS.items():
        if isinstance(expected, Tensor) and activation.parts * w2.shape[1] == w1.shape[0]:
            y = F.linear(activation(pre), w2, b2)
            errors = ((y.relu() if drops else y) - expected).norm(dim=(1, 2)) / expected.norm(dim=(1, 2))
            found += [name] if (errors <= _TOLERANCE).all() else []
    if len(found) != 1:
        raise NotImplementedError(
            f"its outputs are not those of two projections around just one of {', '.join(ACTIVATIONS)}, "
            "with at most an nn.Dropout after them"
        )
    return found[0]
