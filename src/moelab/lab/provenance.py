"""What made a result: code, versions, device and back end."""

import hashlib
import json
import platform
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import moelab
from moelab.kernels.extension import build
from moelab.lab.devices import compute_dtype
from moelab.ops.backends import resolve_backend

_PACKAGE = Path(moelab.__file__).parent
_PRESENTATION = {"study", "cli", "__main__.py"}  # editing these changes no measurement


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def code_digest(package: Path) -> str:
    files = [path.relative_to(package) for path in package.rglob("*.py")]
    kept = [file for file in files if _PRESENTATION.isdisjoint(file.parts) and "/." not in f"/{file.as_posix()}"]
    return digest({file.as_posix(): (package / file).read_text(encoding="utf-8") for file in kept})


CODE = digest([code_digest(_PACKAGE), build.sources()])  # at import: a later edit is not what this process runs


def _commit() -> str | None:
    """The checkout's commit, marked if the package has changed since. None for an installed copy."""

    def git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=_PACKAGE, capture_output=True, text=True, check=True).stdout

    try:
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "--short=12", "HEAD").strip() + (
            "-modified" if git("status", "--porcelain", ".", str(build.SOURCES)) else ""
        )
    except (OSError, subprocess.CalledProcessError):
        return None


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def describe(device: torch.device, backend: str = "auto") -> dict[str, Any]:
    dtype = compute_dtype(device)
    return {
        "moelab": moelab.__version__,
        "commit": _commit(),
        "code": CODE,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        "dtype": str(dtype).removeprefix("torch."),
        "backend": resolve_backend(backend, device, dtype),
    }


def result_key(settings: Any, device: torch.device, backend: str = "auto") -> str:
    """Equal only if a saved result may stand for a new one. A commit that leaves the code alone keeps it."""
    return digest([settings, describe(device, backend) | {"commit": None}])
