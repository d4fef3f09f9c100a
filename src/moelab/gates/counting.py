"""Counting each training token once, whatever is recomputed."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from moelab.ops.plain import is_plain, is_transformed

__all__ = ["Counter"]

_CLEARED_AT = WeakTensorKeyDictionary()  # each total's version when it was last cleared


class Counter(nn.Module):
    """A sum over the training tokens of a step. A stage adds to it with `Scores.count`; the gate's update clears it.

    Args:
        size: the length of `total`.
        dtype: its type, which no cast of the module changes.
        pool: a name. The update first adds up all the model's counters that share it.

    Attributes:
        total: [size]. It is not a buffer, because DistributedDataParallel would overwrite it with
            rank 0's between micro-batches.
    """

    def __init__(self, size: int, dtype: torch.dtype = torch.int64, *, pool: str | None = None) -> None:
        super().__init__()
        self.total, self.pool = torch.zeros(size, dtype=dtype), pool
        # accelerate loads a checkpoint key by key, and wants a buffer for each, even for `get_extra_state`'s.
        self._buffers["_extra_state"] = None
        self._non_persistent_buffers_set.add("_extra_state")

    @property
    def _extra_state(self) -> Tensor:
        return torch.zeros(self.total.shape, dtype=self.total.dtype, device="cpu")

    def on(self, device: torch.device) -> Tensor:
        """The total, moved to `device` for good. Sharding and loading move buffers without calling `to`."""
        if self.total.device != device:
            self.total = torch.zeros_like(self.total, device=device) if self.total.is_meta else self.total.to(device)
        return self.total

    @property
    def touched(self) -> bool:
        """Whether the total was written since it was cleared. The host knows that without reading it."""
        return not self.total.is_inference() and self.total._version != _CLEARED_AT.get(self.total, 0)

    def reset_parameters(self) -> None:
        self.total.zero_()
        if not (torch.compiler.is_compiling() or self.total.is_inference()):
            _CLEARED_AT[self.total] = self.total._version

    def get_extra_state(self) -> Tensor:
        return self.total

    def set_extra_state(self, state: Tensor) -> None:
        total = self.on(state.device) if self.total.is_meta else self.total
        if not (
            total.is_meta or torch.equal(total, state.to(total.device))
        ):  # a copy that never trains stays untouched
            total.copy_(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.total = self.total.clone()  # whose version is 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.on(fn(self._extra_state if self.total.is_meta else self.total).device)
        return self


@torch.library.custom_op("moelab::add_after", mutates_args=("total",))
def _add_after(grad: Tensor, total: Tensor, amount: Tensor) -> None:
    """Taking `grad` stops `torch.compile` from moving the sum to the forward pass, where it would go stale."""
    total += amount


@_add_after.register_vmap
def _(info: Any, dims: tuple[int | None, ...], grad: Tensor, total: Tensor, amount: Tensor) -> tuple[None, None]:
    _add_after(grad, total, amount * info.batch_size if dims[2] is None else amount.sum(dims[2]))
    return None, None


def counting(anchor: Tensor, total: Tensor, amount: Tensor, values: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """`values`, whose backward pass adds `amount` to `total`. torch.func recomputes nothing, so it counts at once."""
    if not is_transformed():
        return _CountInBackward.apply(anchor, total, amount, *values)
    _add_after(amount, total, amount)
    return values


class _CountInBackward(torch.autograd.Function):
    """The identity on `values`, whose backward adds `amount` to `total`.

    Recomputation repeats the forward pass but not the backward pass, so each token counts once.
    `anchor` requires a gradient, which keeps this node in the graph when the router is frozen.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, total: Tensor, amount: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        # Not save_for_backward: another micro-batch may change `total` first, and that is fine.
        ctx.total, ctx.amount = total, amount.clone()
        # FSDP2 warns of views, but a tracer may record this body, where `detach` would cut off the router.
        return tuple(value.detach() if is_plain(value) else value.view_as(value) for value in values)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            _add_after(grads[0], ctx.total, ctx.amount)
        elif ctx.amount is not None:
            ctx.total += ctx.amount
            ctx.amount = None  # a second backward pass through a retained graph brings no new tokens
        return None, None, None, *grads


def times_snapshot(values: Tensor, snapshot: Tensor) -> Tensor:
    """`values` times a `snapshot` of a counter. Recomputation would read the counter again, after it has grown."""
    return values * snapshot if is_transformed() else _TimesSnapshot.apply(values, snapshot)


class _TimesSnapshot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, snapshot: Tensor) -> Tensor:
        ctx.snapshot = snapshot
        return values * snapshot

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.snapshot, None
