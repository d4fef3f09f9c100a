"""Where experiments run, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from moelab.ops.backends import compute_dtype


def find_device(name: str | torch.device) -> torch.device:
    """The CPU or an existing CUDA device, with its index."""
    kind, _, index = str(name).partition(":")
    if str(name) == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not (index.isdecimal() or index == ""):
        raise ValueError(f"device must be cpu, cuda or cuda:N, got {str(name)!r}")
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device {name} is not available: torch {torch.__version__} sees {count} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def autocast(device: torch.device) -> torch.autocast:
    # Cached casts of the weights would go stale inside a CUDA graph.
    return torch.autocast(device.type, torch.bfloat16, compute_dtype(device) == torch.bfloat16, cache_enabled=False)


@contextmanager
def deterministic() -> Iterator[None]:
    """Fused attention's backward pass, and the compiler's choice of reductions, repeat only in this mode."""
    flags = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), flags.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    flags.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1)
        flags.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw on the CPU from `seed`, and leave the caller's random state as it is."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def selected(device: torch.device) -> torch.cuda.device:
    """Make `device` current, since streams, events and graphs take no device."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)
