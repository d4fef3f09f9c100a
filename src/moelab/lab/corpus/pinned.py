"""Fetching packages through pip, each pinned by its hash, to read and never to install."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock
from tqdm import tqdm

from moelab.storage import sha256


def fetch(pins: dict[str, str], folder: Path) -> Iterator[Path]:
    """Yield the checked files in `folder`, downloading those that are not there. `pins` gives each name's SHA-256."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "download.lock"):
        missing = [name for name in pins if not (folder / name).exists()]
        for name in tqdm(missing, "downloading the corpus", unit="file", leave=False, disable=not missing):
            _download(folder / name, pins[name])
    for name, digest in pins.items():
        _check(folder / name, digest, str(folder / name), "Delete it to download it again")
        yield folder / name


def _download(path: Path, digest: str) -> None:
    project, version, *_ = path.name.removesuffix(".tar.gz").split("-")
    advice = f"place a copy of {path.name} (SHA-256 {digest}) at {path}"
    with TemporaryDirectory(dir=path.parent) as folder:
        # pip runs a source distribution's build code, so pip itself must check the hash first.
        requirements = Path(folder, "requirements.txt")
        requirements.write_text(f"{project}=={version} --hash=sha256:{digest}\n")
        command = [sys.executable, "-m", "pip", "download", "--require-hashes", "-r", str(requirements)]
        if path.suffix == ".whl":  # the same wheel on every platform and Python
            command += ["--only-binary", ":all:", "--platform", "any", "--ignore-requires-python"]
        else:
            command += ["--no-binary", project]
        command += ["--no-deps", "--dest", folder, "--quiet", "--no-input", "--disable-pip-version-check"]
        pip = subprocess.run(command, capture_output=True, text=True, errors="replace")
        download = next(Path(folder).glob(f"*{path.suffix}"), None)
        if pip.returncode or download is None:
            raise OSError(
                f"could not download the corpus. To work offline, {advice}\npip said: {pip.stderr.strip()[-1000:]}"
            )
        _check(download, digest, f"the downloaded {path.name}", f"Try again, or {advice}")
        download.replace(path)


def _check(path: Path, digest: str, label: str, advice: str) -> None:
    if (found := sha256(path)) != digest:
        raise ValueError(f"{label} has the wrong checksum, {found}. {advice}")
