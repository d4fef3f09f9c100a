"""Whether something else may stand in for an expert, and the copies that do when it is shadowed."""

import copy
import zlib
from collections.abc import Sequence

from torch import Tensor, nn


def customised(module: nn.Module) -> bool:
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks)
    return any(hooks) or "forward" in vars(module)


def fingerprint(experts: Sequence[nn.Module]) -> int:
    """A checksum of all but the values of the parameters; -1 unless the experts share it and have no other state."""
    descriptions = {_describe(expert) for expert in experts}
    only = descriptions.pop() if len(descriptions) == 1 else None
    return -1 if only is None else zlib.crc32(only.encode())


def with_parameters(expert: nn.Module, values: Sequence[Tensor]) -> nn.Module:
    """A copy of `expert` that has `values` for parameters. Unlike `functional_call`, it lasts for a recomputation."""
    return copy.deepcopy(expert, {id(own): value for own, value in zip(expert.parameters(), values, strict=True)})


def _describe(expert: nn.Module) -> str | None:
    facts: list[object] = [(name, p.shape, p.dtype, p.requires_grad) for name, p in expert.named_parameters()]
    if not facts or next(expert.buffers(), None) is not None:
        return None
    for name, module in expert.named_modules():
        # FMoELinear only stores its `rank`.
        options = {key: value for key, value in vars(module).items() if key[0] != "_" and key != "rank"}
        if customised(module) or any(isinstance(value, Tensor) for value in options.values()):
            return None
        facts += [name, type(module).__qualname__, {key: _portable(value) for key, value in options.items()}]
    return repr(facts)


def _portable(value: object) -> object:
    """What of `value` is the same in every process, which an address is not."""
    if isinstance(value, list | tuple):
        return list(map(_portable, value))
    return value if isinstance(value, int | float | str) else getattr(value, "__qualname__", type(value).__qualname__)
