"""Records of what a gate did and what it holds: named tensors on the CPU, which can be compared."""

from collections import deque
from collections.abc import Iterator, Mapping
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from moelab.gates.checker.findings import Violation
from moelab.gates.ids import tally
from moelab.routing import Routing

Record = dict[str, Tensor]

# Errors relative to a tensor's largest entry.
REORDERED = 1e-4  # the same sums, taken over other shapes
REPEATED = 1e-5  # the same calls, which may add atomically

_MODULE_INTERNALS = set(vars(nn.Module()))


def attributes(value: Any, path: str = "", parents: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor | float]]:
    """Every tensor and number within `value`, whether it is registered or not."""
    if isinstance(value, Tensor | int | float):
        yield path, value
    elif isinstance(value, torch.Generator):
        yield path, value.get_state()
    elif id(value) not in parents:
        for name, member in _members(value).items():
            yield from attributes(member, f"{path}.{name}" if path else str(name), (*parents, id(value)))


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, nn.Module):
        plain = {name: member for name, member in vars(value).items() if name not in _MODULE_INTERNALS}
        return {**value._parameters, **value._buffers, **value._modules, **plain}
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if hasattr(value, "__array_interface__"):
        return {"array": torch.tensor(value)} if value.dtype.kind in "biuf" else {}
    # Copies of the gate share these, so they are not its own.
    return {} if isinstance(value, type | FunctionType | ModuleType | Logger) else getattr(value, "__dict__", {})


def state_of(gate: nn.Module, *, parameters: bool = True) -> Record:
    return {
        f"state {path}": _copied(value)
        for path, value in attributes(gate)
        if parameters or not isinstance(value, nn.Parameter)
    }


def routes_of(routing: Routing, tokens: Tensor | slice = slice(None)) -> Record:
    """The routes of `tokens` by expert, [T, E], since the number of slots may depend on the batch."""
    num_experts = len(routing.demand)
    ids, weights = _copied(routing.experts)[tokens].long(), _copied(routing.weights)[tokens]
    ids = ids.where((ids >= 0) & (ids < num_experts), -1)
    record = {"ids": tally(ids, num_experts), "weights": tally(ids, num_experts, weights)}
    if routing.identity_weight is not None:
        record["identity_weight"] = _copied(routing.identity_weight)[tokens]
    return record


def totals_of(routing: Routing) -> Record:
    losses = {f"loss {name!r}": _copied(loss) for name, loss in routing.losses.items()}
    return {"demand": _copied(routing.demand), **losses}


def gradients_of(gate: nn.Module) -> Record:
    """One vector a dtype, so that a parameter whose gradient cancels is not judged by its own rounding noise."""
    parts = [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in gate.parameters()]
    return {
        f"the gradient of the {dtype} parameters": torch.cat([part for part in parts if part.dtype == dtype]).cpu()
        for dtype in dict.fromkeys(part.dtype for part in parts)
    }


def _copied(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def difference(expected: Record, actual: Record, tolerance: float) -> str | None:
    """The first entry in which the records differ by more than rounding, in words."""
    for name in expected | actual:
        if name not in expected or name not in actual:
            return f"{name} {'appears' if name in actual else 'is missing'}"
        old, new = expected[name], actual[name]
        if old.shape != new.shape:
            return f"{name} has shape {list(new.shape)} instead of {list(old.shape)}"
        if torch.equal(old, new):
            continue
        # State may be tiny and still matter. A tiny loss or gradient is what is left of a cancellation.
        scale = max(float(old.double().nan_to_num(0, 0, 0).abs().max()), 0 if name.startswith("state") else 0.01)
        allowed = scale * _tolerance(tolerance, old.dtype)
        wrong = ~torch.isclose(old.double(), new.double(), rtol=0, atol=allowed, equal_nan=True)
        if wrong.any() and name == "ids":
            return f"the experts of {int(wrong.any(1).sum())} of {len(wrong)} tokens differ"
        if wrong.any():
            return f"{name} has {new[wrong][0].item():.7g} instead of {old[wrong][0].item():.7g}"
    return None


def _tolerance(wanted: float, dtype: torch.dtype) -> float:
    return max(wanted, 2 * torch.finfo(dtype).eps) if wanted and dtype.is_floating_point else 0


def require_same(expected: Record, actual: Record, tolerance: float) -> None:
    if found := difference(expected, actual, tolerance):
        raise Violation(found)
