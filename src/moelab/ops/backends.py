"""Which back ends can serve on a device, and why the others cannot."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec

import torch

from moelab.kernels.cuda import build

BACKENDS = ("auto", "reference", "triton", "cuda")


def check_backend(backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(BACKENDS)}")


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def triton_obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the Triton kernels cannot take such tensors, or None if they can."""
    if not _has_triton():
        return "Triton is not installed"
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"its kernels take float32, float16 and bfloat16, not {dtype}"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Triton's interpreter multiplies bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU, and TRITON_INTERPRET=1 is not set"
    return _too_old(device)


@cache
def _too_old(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    return f"its kernels need sm_80 or newer, and {device} is sm_{major}{minor}" if major < 8 else None


@cache
def _load_extension() -> str | None:
    """Why the extension is not there after one try to build and load it, or None if it is."""
    try:
        build.load()
    except build.NoCompilerError as error:
        return str(error)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"the CUDA extension is unavailable, so 'auto' means Triton and torch: {error}", stacklevel=1)
        return str(error)
    return None


@cache
def extension_obstacle(device: torch.device) -> str | None:
    """Why the CUDA extension cannot take tensors on `device`, or None if it can. The first call may build it."""
    if device.type != "cuda" or torch.version.hip:
        return f"the tensors are on {device}, not on an NVIDIA GPU"
    if sys.platform != "linux":
        return f"it is built only on Linux, not on {sys.platform}"
    return _too_old(device) or _load_extension()


@cache
def fp8_obstacle(device: torch.device) -> str | None:
    """Why the GPU kernels cannot multiply FP8 there, or None if they can."""
    if device.type == "cuda" and (capability := torch.cuda.get_device_capability(device)) < (8, 9):
        return f"FP8 needs sm_89 or newer, and {device} is sm_{capability[0]}{capability[1]}"
    return None


def extension_refusal(backend: str, device: torch.device) -> str | None:
    """Why `backend` does not mean the extension on `device`, or None if it does. "cuda" raises instead."""
    check_backend(backend)
    obstacle = extension_obstacle(device) if backend in ("auto", "cuda") else f"the back end is {backend!r}"
    if obstacle and backend == "cuda":
        raise RuntimeError(f"backend 'cuda' cannot serve this call: {obstacle}")
    return obstacle


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that `backend` means for such tensors. A named one that cannot serve raises."""
    check_backend(backend)
    if backend == "reference" or (backend == "auto" and (device.type != "cuda" or triton_obstacle(device, dtype))):
        return "reference"
    chosen = "triton" if extension_refusal(backend, device) else "cuda"
    if backend != "auto" and (obstacle := triton_obstacle(device, dtype)):
        raise RuntimeError(f"backend {backend!r} cannot serve this call: {obstacle}")
    return chosen


def faster_than(chosen: str, backend: str, device: torch.device, dtype: torch.dtype) -> tuple[tuple[str, str], ...]:
    """The back ends that `resolve_backend` passed over for `chosen`, and why."""
    if chosen != "reference":
        return (("cuda", refusal),) if (refusal := extension_refusal(backend, device)) else ()
    obstacle = (
        triton_obstacle(device, dtype)
        if device.type == "cuda"
        else f"the tensors are on {device}, not on an NVIDIA GPU"
    )
    reason = obstacle if obstacle and backend == "auto" else f"the back end is {backend!r}"
    return ("cuda", reason), ("triton", reason)


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that multiplies it in hardware; float32 elsewhere."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if fast else torch.float32


def running_on(device: torch.device) -> AbstractContextManager[None]:
    """Triton launches on the current device, and the dtypes are already chosen. Usually there is nothing to switch."""
    kind = device.type
    elsewhere = kind == "cuda" and device.index != torch.cuda.current_device()
    return _switched_to(device) if elsewhere or torch.is_autocast_enabled(kind) else nullcontext()


@contextmanager
def _switched_to(device: torch.device) -> Iterator[None]:
    with (
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        torch.autocast(device.type, enabled=False),
    ):
        yield
