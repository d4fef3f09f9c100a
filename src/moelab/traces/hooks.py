"""Module hooks that leave with an `ExitStack`, and what they can tell about the pass that they run in."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

_TRACKER = ModuleTracker()  # never entered: it only tells whether a backward pass is running


def before(hooks: ExitStack, module: nn.Module, hook: Callable[..., Any]) -> None:
    """Call `hook(args, kwargs)` before `module`."""
    hooks.enter_context(module.register_forward_pre_hook(_only_for(module, hook), with_kwargs=True))


def after(hooks: ExitStack, module: nn.Module, hook: Callable[..., Any]) -> None:
    """Call `hook(args, kwargs, output)` with the output as `module` returns it, ahead of any other hook."""
    hooks.enter_context(module.register_forward_hook(_only_for(module, hook), with_kwargs=True, prepend=True))


def at_last(hooks: ExitStack, module: nn.Module, hook: Callable[..., Any]) -> None:
    """As `after`, but behind the other hooks, and also on an error, when the output is None."""
    hooks.enter_context(module.register_forward_hook(_only_for(module, hook), with_kwargs=True, always_call=True))


def _only_for(module: nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a module inherits its hooks."""
    return lambda called, *rest: hook(*rest) if called is module else None


def recomputing() -> bool:
    """Both kinds of gradient checkpointing repeat the forward pass inside the backward pass."""
    return _TRACKER.is_bw


def intercepts_saving() -> bool:
    """Whether something takes the tensors that are saved for the backward pass, as non-reentrant checkpointing does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
