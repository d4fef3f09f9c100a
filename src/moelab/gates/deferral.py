"""Losses that only a reader would want are computed when they are read."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from moelab.gates import balance
from moelab.gates.properties import is_exactly
from moelab.gates.score import Scores
from moelab.ops.backends import running_on
from moelab.ops.plain import is_transformed
from moelab.routing import Routing, counts_in_aux_loss

_PURE = {
    *(balance.BalanceLoss, balance.FirstChoiceBalanceLoss, balance.UnbiasedBalanceLoss, balance.ZLoss),
    *(balance.DeviceLoss, balance.CommunicationLoss, balance.ImportanceLoss, balance.LoadLoss),
}


class Losses(dict[str, Any]):
    """Holds tensors, and functions that it calls at each reading. A stored value would miss a CUDA graph's replay.

    It is a dict, because DDP and FSDP2 look for tensors in no other mapping. A dict's own methods would give out the
    functions, so it takes those that go through `__getitem__`.
    """

    get, items, values, __eq__ = Mapping.get, Mapping.items, Mapping.values, Mapping.__eq__  # type: ignore[assignment]
    popitem, setdefault = MutableMapping.popitem, MutableMapping.setdefault

    def __getitem__(self, name: str) -> Tensor:
        return _read(super().__getitem__(name))

    def __iter__(self) -> Iterator[str]:
        return super().__iter__()  # so that `dict(self)` takes no short cut

    def pop(self, *arguments: Any) -> Any:
        return _read(super().pop(*arguments))

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[type, tuple[dict[str, Tensor]]]:
        return dict, (dict(self),)


def _read(held: Any) -> Any:
    return held() if isinstance(held, partial) else held


pytree.register_pytree_node(
    Losses, lambda losses: ([*losses.values()], [*losses]), lambda values, names: dict(zip(names, values, strict=True))
)


def can_wait(loss: Any, scores: Scores) -> bool:
    """Whether no backward pass needs `loss`, and it neither counts anything nor talks to other ranks."""
    if torch.compiler.is_compiling() or is_transformed() or scores.pool is not None or not is_exactly(loss, _PURE):
        return False
    needed = torch.is_grad_enabled() and counts_in_aux_loss(loss.weight)
    return not needed and not (isinstance(loss, balance.BalanceLoss) and loss.scope == "global")


def deferred(loss: Any, scores: Scores, routing: Routing) -> Callable[[], Tensor]:
    """`loss`, for later. By then the caller may have refilled its mask, or summed the demand over ranks."""
    if scores.mask is not None:
        scores = replace(scores, mask=scores.mask.clone())
    if not isinstance(loss, balance.ZLoss):
        routing = replace(routing, demand=routing.demand.clone())
        if scores.position_ids is not None:
            scores = replace(scores, position_ids=scores.position_ids.clone())
    return partial(_compute, loss, scores, routing, torch.is_grad_enabled())


def _compute(loss: Any, scores: Scores, routing: Routing, had_grad: bool) -> Tensor:
    if torch.compiler.is_compiling() or is_transformed():
        return loss(scores, routing)
    # The hooks hide it from activation checkpointing, whose second pass may not read it.
    grad = had_grad and torch.is_grad_enabled()
    hidden = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach) if grad else nullcontext()
    with running_on(scores.logits.device), torch.set_grad_enabled(grad), hidden:
        return loss(scores, routing)
