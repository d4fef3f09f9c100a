"""Compiling csrc/ once into the user's cache, and loading the result."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from filelock import FileLock

_HERE = Path(__file__).resolve().parent
_TORCH = Path(torch.__file__).parent
SOURCES = _HERE / "csrc" if (_HERE / "csrc").is_dir() else _HERE.parents[3] / "csrc"  # of a wheel, or of a checkout
# Torch's stable ABI as of 2.10, so that one build outlives an upgrade of torch.
_FLAGS = ["-O3", "-std=c++20", "-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000", "--expt-relaxed-constexpr"]
_FLAGS += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
_TORCH_CUDA = (torch.version.cuda or "").partition(".")[0]


class NoCompilerError(RuntimeError):
    """There is no nvcc that suits this torch."""


def sources() -> dict[str, str]:
    paths = sorted(SOURCES.rglob("[!.]*.cu*"))
    return {path.relative_to(SOURCES).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def visible_archs() -> list[str]:
    """nvcc's names for this machine's cards of sm_80 and newer, such as "90a"."""
    cards = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    return [f"{major}{minor}{'a' * (major == 9)}" for major, minor in cards if major >= 8]


def find_nvcc() -> str:
    """The first whose major version is that of torch's CUDA."""
    home, mismatches = os.environ.get("CUDA_HOME"), []
    from_pip = sorted(_TORCH.parent.glob("nvidia/cu*/bin/nvcc"))
    for name in filter(None, [home and f"{home}/bin/nvcc", "nvcc", "/usr/local/cuda/bin/nvcc", *from_pip]):
        if path := shutil.which(str(name)):
            major = "".join(re.findall(r"release (\d+)", subprocess.getoutput(shlex.join([path, "--version"]))))
            if major and _TORCH_CUDA in ("", major):
                return path
            mismatches.append(f"; {path} is of CUDA {major or '?'} but torch is of CUDA {_TORCH_CUDA}")
    searched = "in $CUDA_HOME, on the PATH, in /usr/local/cuda or among pip's packages"
    raise NoCompilerError(f"found no suitable nvcc {searched}{''.join(mismatches[:1])}")


def build(archs: Sequence[str]) -> Path:
    """A library that covers `archs`, from the cache or else compiled. One process compiles and any others wait."""
    archs = sorted({"90a" if arch == "90" else arch for arch in archs})
    if not archs or not all(re.fullmatch(r"([89]|1\d)\d|90a", arch) for arch in archs):
        raise ValueError(f"name one or more architectures from 80 on, such as 80 or 90a, got {archs}")
    if not (code := sources()):
        raise RuntimeError(f"the extension's sources are missing from {SOURCES}")
    key = hashlib.sha256(repr([code, _FLAGS, _TORCH_CUDA, platform.machine()]).encode()).hexdigest()[:16]
    for cached in sorted(_cache().glob(f"{key}-*.so")):
        if set(archs) <= set(cached.stem.split("-")):
            return cached
    nvcc, library = find_nvcc(), _cache() / f"{key}-{'-'.join(archs)}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            print(f"moelab: building the CUDA extension, once, as {library}", file=sys.stderr, flush=True)
            _compile(nvcc, archs, library)
    return library


def load() -> Path:
    library = build(visible_archs())
    try:
        torch.ops.load_library(library)
    except OSError as error:
        raise OSError(f"{library} does not load ({error.__cause__ or error}); delete it to have it rebuilt") from error
    return library


def _cache() -> Path:
    """Where torch keeps the extensions that it builds."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torch_extensions")
    return Path(os.environ.get("TORCH_EXTENSIONS_DIR") or default).expanduser().absolute() / "moelab"


def _compile(nvcc: str, archs: Sequence[str], library: Path) -> None:
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    includes = "-I", str(SOURCES), "-isystem", str(_TORCH / "include")
    for killed in library.parent.glob(f"{library.stem}.part*"):
        shutil.rmtree(killed, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{library.stem}.part", dir=library.parent) as scratch:

        def compile_one(source: Path) -> str:
            output = f"{scratch}/{source.parent.name}_{source.stem}.o"
            _run(nvcc, *_FLAGS, *targets, *includes, "-c", str(source), "-o", output)
            return output

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(compile_one, sorted(SOURCES.rglob("[!.]*.cu"))))
        # Without --no-as-needed the linker drops libtorch, through which the library finds torch's CUDA half.
        # pip's toolkit keeps its runtime in lib, where its nvcc does not look.
        libraries = [f"-L{_TORCH / 'lib'}", f"-L{Path(nvcc).parents[1] / 'lib'}", "-Xlinker=--no-as-needed", "-ltorch"]
        _run(nvcc, "-shared", *targets, *objects, *libraries, "-o", f"{scratch}/whole.so")
        Path(scratch, "whole.so").replace(library)


def _run(*command: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[:4000]}")
