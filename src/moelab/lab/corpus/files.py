"""A user's files: finding them, here or on the Hugging Face Hub, and opening their archives and compression."""

import bz2
import gzip
import lzma
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePath
from tarfile import TarError
from tempfile import mkdtemp
from typing import Any, NamedTuple
from zipfile import BadZipFile

from moelab.lab.corpus.formats import SHARDS, TABLES

CLUTTER = re.compile(r"\..*|.*~|__MACOSX|__pycache__|_SUCCESS|desktop\.ini|Thumbs\.db", re.IGNORECASE)
# `Path` makes one slash of the two.
HUB = re.compile(r"hf:/+datasets/(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>refs/\w+/\w+|[^/]+))?/*(?P<part>.*?)/*")


def _arrow_stream(path: Path, codec: str) -> Any:
    import pyarrow

    return pyarrow.input_stream(str(path), compression=codec)


DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    **dict.fromkeys((".gz", ".tgz"), gzip.open),
    **dict.fromkeys((".zst", ".zstd"), partial(_arrow_stream, codec="zstd")),
    ".lz4": partial(_arrow_stream, codec="lz4"),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
ARCHIVES = (".zip", ".tar", ".tgz")
# Encryption, and a codec that is not built in, are RuntimeErrors.
UNREADABLE = ValueError, OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, BadZipFile, TarError


class File(NamedTuple):
    path: Path
    name: PurePath  # its place in the corpus
    label: str  # what an error calls it

    @property
    def suffix(self) -> str:
        """Its format, whatever follows: `.jsonl` for `a.JSONL.gz` and `a.jsonl.00`, and none for `a.00`."""
        name = self.name.name.lower()
        suffixes = [
            each for each in re.findall(r"\.[a-z][a-z0-9]*", name) if each in ARCHIVES or each not in DECOMPRESSORS
        ]
        # `split` ends a name with two letters.
        if len(suffixes) > 1 and re.fullmatch(r"\.a[a-z]", suffixes[-1]) and suffixes[-2] in (*TABLES, *SHARDS):
            suffixes.pop()
        return suffixes[-1] if suffixes else ""

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @contextmanager
    def opened(self, scratch: Path) -> Iterator[Path]:
        """Yield the path of its decompressed content."""
        with self.named_in_errors():
            if decompress := DECOMPRESSORS.get(self.name.suffix.lower()):
                with decompress(self.path) as packed, (scratch / "decompressed").open("wb") as plain:
                    shutil.copyfileobj(packed, plain)
            yield scratch / "decompressed" if decompress else self.path

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            if isinstance(error, OSError) and error.errno:
                raise OSError(error.errno, error.strerror, self.label) from error
            raise ValueError(f"cannot read {self.label}: {error}") from error


def find(path: Path, exclude: Path) -> list[File]:
    """`path` itself, or the files under it in order of name, less clutter and the folder `exclude`."""
    if path.is_file():
        return [File(path, PurePath(path.name), str(path))]
    if not path.exists():
        raise FileNotFoundError(f"corpus {path} does not exist")
    if not path.is_dir():
        raise ValueError(f"corpus {path} is neither a regular file nor a folder")
    return [File(each, each.relative_to(path), str(each)) for each in _walk(path, {exclude, path.resolve()})]


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if CLUTTER.fullmatch(path.name):
            continue
        if path.is_file():
            yield path
        elif not path.exists():
            raise FileNotFoundError(f"{path} is a broken link")
        elif path.is_dir() and path.resolve() not in seen:
            seen.add(path.resolve())
            yield from _walk(path, seen)


def download(address: str) -> list[File]:
    """The files at `hf://datasets/owner/name[@revision][/file, folder or pattern]`, in the hub's own cache."""
    from huggingface_hub import snapshot_download

    if not (match := HUB.fullmatch(address)):
        raise ValueError(f"expected hf://datasets/owner/name[@revision][/file, folder or pattern], got {address}")
    part = match["part"] or "*"
    patterns = [part, f"{part}/*"]
    root = Path(
        snapshot_download(match["repository"], repo_type="dataset", revision=match["revision"], allow_patterns=patterns)
    )
    # The snapshot also holds whatever was asked of it before.
    paths = [path.relative_to(root) for path in _walk(root, set())] if root.exists() else []
    if not (paths := [path for path in paths if any(fnmatchcase(path.as_posix(), each) for each in patterns)]):
        raise FileNotFoundError(f"{address} matches no file")
    top = part if (root / part).is_dir() else ""
    return [File(root / path, path.relative_to(top), str(root / path)) for path in paths]


def unpacked(files: list[File], scratch: Path) -> Iterator[File]:
    """`files`, with each archive's members in its place. An archive within an archive stays shut."""
    for file in files:
        if file.suffix not in ARCHIVES:
            yield file
            continue
        folder = Path(mkdtemp(dir=scratch))
        with file.opened(scratch) as path:
            if file.suffix == ".zip":
                shutil.unpack_archive(path, folder, "zip")
            else:
                shutil.unpack_archive(path, folder, "tar", filter="data")
        members = [path.relative_to(folder) for path in _walk(folder, set())]
        # An archive of a folder is that folder: the corpus itself, or one of its domains.
        wrapped = len(files) == 1 and len({member.parts[0] for member in members}) == 1
        # Beside other archives its name may say which split it is.
        place = file.name.parent if len(files) == 1 else file.name.with_name(file.name.name.partition(".")[0])
        for member in members:
            name = PurePath(*member.parts[1:]) if wrapped and len(member.parts) > 1 else member
            yield File(folder / member, place / name, f"{member} in {file.label}")
