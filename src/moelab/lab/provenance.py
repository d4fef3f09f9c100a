"""What made a result: code, versions, device and back end."""

import platform
import subprocess
from collections.abc import Iterable, Mapping
from importlib import metadata
from typing import Any

import torch

from moelab import __version__
from moelab.kernels.cuda import build
from moelab.lab.devices import compute_dtype
from moelab.lab.numerics import switches
from moelab.lab.sources import PACKAGE, code_digest, digest
from moelab.ops.backends import resolve_backend

TRAINER = ("moelab.lab.train",)


def _commit() -> str | None:
    """The checkout's commit, marked if the package has changed since. None for an installed copy."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=PACKAGE, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "--short=12", "HEAD").strip() + (
            "-modified" if git("status", "--porcelain", ".", str(build.SOURCES)) else ""
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def code_of(modules: Iterable[str]) -> dict[str, Any]:
    """The part of an environment that says which `modules` measured, and what their code was."""
    names = sorted(set(modules))
    return {"code": code_digest(names), "modules": names}


def is_current(environment: Mapping[str, Any]) -> bool:
    """Whether the code that measured is the code that is installed."""
    return environment.get("code") == code_digest(environment.get("modules", ()))


def conditions(device: torch.device, backend: str = "auto", modules: Iterable[str] = TRAINER) -> dict[str, Any]:
    """All that can change what `modules` compute from given settings."""
    dtype, on_gpu = compute_dtype(device), device.type == "cuda"
    return {
        **code_of(modules),
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "numpy": _version("numpy"),
        "device": torch.cuda.get_device_name(device) if on_gpu else f"CPU ({platform.machine()})",
        "instructions": f"CUDA {torch.version.cuda}" if on_gpu else torch.backends.cpu.get_cpu_capability(),
        "dtype": str(dtype).removeprefix("torch."),
        "backend": resolve_backend(backend, device, dtype),
        "switches": switches(device),
    }


def describe(device: torch.device, backend: str = "auto", modules: Iterable[str] = TRAINER) -> dict[str, Any]:
    labels = {"moelab": __version__, "commit": _commit(), "python": platform.python_version()}
    return labels | conditions(device, backend, modules)


def result_key(settings: Any, device: torch.device, backend: str = "auto", modules: Iterable[str] = TRAINER) -> str:
    """Equal only if a saved result may stand for a new one."""
    return digest([settings, conditions(device, backend, modules)])
