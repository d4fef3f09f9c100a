"""Which kernels serve a call. The choice is made before the call; nothing falls back after one."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from moelab.kernels import extension
from moelab.kernels.extension import build
from moelab.kernels.reference import indices
from moelab.ops.plain import is_transformed, refuse_forward_mode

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


def uses_extension(backend: str, device: torch.device) -> bool:
    """Whether the extension, and not torch, serves the small kernels: those of routing, counting and sorting."""
    if is_transformed():
        return False
    if torch.compiler.is_compiling():
        from moelab.ops.traced import constant_choice

        return constant_choice(backend, device)
    return choose_extension(backend, device)


def choose_extension(backend: str, device: torch.device) -> bool:
    check_backend(backend)
    if backend == "cuda" and (obstacle := extension_obstacle(device)):
        raise RuntimeError(f"backend 'cuda' cannot serve this call: {obstacle}")
    return backend in ("auto", "cuda") and not extension_obstacle(device)


def resolve_backend(backend: str, device: torch.device, dtype: torch.dtype) -> str:
    """The back end that `backend` means for such tensors. A named one that cannot serve raises."""
    check_backend(backend)
    if backend == "reference" or (backend == "auto" and (device.type != "cuda" or triton_obstacle(device, dtype))):
        return "reference"
    chosen = "cuda" if choose_extension(backend, device) else "triton"
    if backend != "auto" and (obstacle := triton_obstacle(device, dtype)):
        raise RuntimeError(f"backend {backend!r} cannot serve this call: {obstacle}")
    return chosen


def compute_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 on a GPU that multiplies it in hardware; float32 elsewhere."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if fast else torch.float32


def load_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    refuse_forward_mode()
    return _import_kernels(resolve_backend(backend, device, dtype))


@cache
def _import_kernels(backend: str) -> ModuleType:
    return import_module(f"moelab.kernels.{backend}")


def index_kernels(backend: str, device: torch.device) -> ModuleType:
    """The kernels of `reference.indices`."""
    return extension if uses_extension(backend, device) else indices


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
