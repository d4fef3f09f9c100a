"""Forcing a trace's choices on a model that is given the same inputs again."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moelab.gates.ranks import this_rank
from moelab.traces.calls import Choices, Visit
from moelab.traces.following import Follower
from moelab.traces.hooks import before, intercepts_saving, recomputing
from moelab.traces.reading import Trace, load
from moelab.traces.rows import Rows


def replay(model: nn.Module, trace: Trace | str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Inside a `with` block, the n-th call of `model` serves the choices of the n-th call in `trace`.

    Weights and losses are computed afresh, and are differentiable. Layers that `Trace.select` left out choose freely.
    """
    return replaying(Follower(model), trace)


@contextmanager
def replaying(follower: Follower, trace: Trace | str | os.PathLike[str]) -> Iterator[None]:
    trace = trace if isinstance(trace, Trace) else load(trace)
    # Not by name: wrappers such as DistributedDataParallel and PEFT's rename the layers.
    have, need = ([layer[1:] for layer in layers] for layers in (follower.layers, trace.layers))
    if have != need:
        raise ValueError(f"the trace's layers have {need} experts and identity experts, but the model's have {have}")
    if len(trace.ranks) > 1 and trace.selected("rank") is None:
        trace = trace.select(rank=this_rank()[0])
    script, layers = _Script(follower, trace), trace.selected("layer")
    with ExitStack() as hooks:
        follower.follow(hooks)
        for module, number in follower.numbers.items():
            if layers is None or number in layers:
                follower.force(hooks, module, script.choices)
        yield
    for module in script.owed:
        _guard(module, follower.name(module))


def _guard(module: nn.Module, name: str) -> None:
    """Recomputed now, the layer would choose freely and get wrong gradients. Its next training pass ends the guard."""
    hooks = ExitStack()

    def check(args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() or not torch._C._is_fwd_grad_enabled():  # the latter in a reentrant checkpoint
            hooks.close()
        if recomputing():
            raise RuntimeError(
                f"layer {name!r} is checkpointed, so its backward pass must be inside the replay's block"
            )

    before(hooks, module, check)


class _Script:
    """Hands out the recorded choices in turn.

    Attributes:
        owed: the layers that seem to be checkpointed, and have not been recomputed yet.
    """

    def __init__(self, follower: Follower, trace: Trace) -> None:
        self.owed: set[nn.Module] = set()
        self._follower, self._calls = follower, trace.calls()
        self._call, self._count = -1, 0
        self._rows: dict[int, Rows] = {}
        self._kept: dict[nn.Module, Choices] = {}
        self._passes: Counter[nn.Module] = Counter()  # those since the layer's last recomputation

    def choices(self, module: nn.Module, *tokens: Any) -> Choices:
        """[T, K] on the tokens' device, with empty slots for padding."""
        if recomputing():
            return self._again(module)
        choices = self._next(self._follower.visit(module, *tokens), self._follower.name(module))
        if module.training or self._follower.wants_gradients or torch.is_grad_enabled():
            self._kept[module] = choices
            self._passes[module] += 1
        if intercepts_saving() if torch.is_grad_enabled() else self._follower.wants_gradients:
            self.owed.add(module)
        return choices

    def _again(self, module: nn.Module) -> Choices:
        if module not in self._kept or self._passes[module] > 1:
            raise RuntimeError(
                f"layer {self._follower.name(module)!r} is recomputed after {self._passes[module]} forward "
                "passes; with checkpointing, a replay needs each one's backward pass before the next"
            )
        self._passes[module] = 0
        self.owed.discard(module)
        return self._kept[module]

    def _next(self, visit: Visit, name: str) -> Choices:
        if visit.batch.repeats:
            raise ValueError("generation without a cache routes earlier tokens again, which a trace does not hold")
        size = visit.batch.shape[0] * visit.batch.shape[1]
        real = np.ones(size, dtype=bool) if visit.mask is None else visit.mask.cpu().numpy()
        if not real.any():  # such a call left no rows
            nothing = torch.full((size, 1), -1, device=visit.device)
            return Choices(nothing, torch.zeros(size, 1, device=visit.device), nothing)
        if visit.call != self._call:
            self._call, self._count, self._rows = visit.call, self._count + 1, next(self._calls, {})
        if not self._rows:
            raise ValueError(f"this is call {self._count} of the replay, but the trace has only {self._count - 1}")
        rows, where = self._rows.get(visit.layer), f"in call {self._count} of the replay, layer {name!r}"
        if rows is None or len(rows) != real.sum():
            raise ValueError(f"{where} has {real.sum()} real tokens, but the trace has {len(rows or ())}")
        if visit.tokens is not None:
            tokens = visit.tokens.cpu().numpy()[real]
            if len(odd := np.flatnonzero((tokens != rows.token) & (rows.token >= 0))):
                given, recorded, position = tokens[odd[0]], rows.token[odd[0]], rows.position[odd[0]]
                raise ValueError(f"{where} has token {given} at position {position}, but the trace has {recorded}")

        def spread(values: np.ndarray, fill: int) -> Tensor:
            slots = np.full((size, values.shape[1]), fill, dtype=values.dtype)
            slots[real] = values
            return torch.from_numpy(slots).to(visit.device)

        return Choices(spread(rows.experts, -1), spread(rows.weights, 0), spread(rows.chosen, -1))
