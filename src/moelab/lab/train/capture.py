"""Finding out, before any capture, whether a CUDA graph could replay a step."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


@contextmanager
def watched(model: nn.Module, found: list[str]) -> Iterator[None]:
    """Add to `found` whatever the block does that a graph cannot."""
    with assignments(model, found), host_reads(found):
        yield


@contextmanager
def host_reads(found: list[str]) -> Iterator[None]:
    """Add to `found` each line at which the block waits for the GPU. A capture would fail there."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)
    for warning in caught:
        if "synchronizing CUDA operation" in str(warning.message):
            found.append(f"waits for the GPU at {warning.filename}:{warning.lineno}")
        else:
            warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)


@contextmanager
def assignments(model: nn.Module, found: list[str]) -> Iterator[None]:
    """Add to `found` each attribute of `model` that the block assigns. A replay would silently skip that."""
    before = _attributes(model)
    yield
    found += [f"assigns {name}" for name, value in _attributes(model).items() if before.get(name) is not value]


def _attributes(model: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}": value
        for path, module in model.named_modules()
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
    }
