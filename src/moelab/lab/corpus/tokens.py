"""Writing tokens to disk and mapping them back."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moelab.lab.corpus import bpe
from moelab.lab.corpus.split import Document, split
from moelab.storage import atomic

SPLITS = ("train", "held_out")
PIECE = 2**14  # bytes encoded at a time
SAMPLE = 2**22  # bytes that the merges are learnt from


@dataclass(frozen=True)
class Corpus:
    """Training and held-out tokens on disk. `fingerprint` is a SHA-256 digest of both."""

    name: str
    fingerprint: str
    vocab_size: int
    folder: Path = field(repr=False, compare=False)

    @cached_property
    def train(self) -> np.memmap:
        return np.memmap(self.folder / "train.bin", _dtype(self.vocab_size), mode="r")

    @cached_property
    def held_out(self) -> np.memmap:
        return np.memmap(self.folder / "held_out.bin", _dtype(self.vocab_size), mode="r")

    def windows(self, split: Literal["train", "held_out"], length: int) -> np.ndarray:
        """A read-only [n, length + 1] view at stride `length`: inputs [:, :-1], targets [:, 1:]."""
        if split not in SPLITS:
            raise ValueError(f"split must be one of {SPLITS}, got {split!r}")
        if length < 1:
            raise ValueError(f"length must be at least 1, got {length}")
        tokens = getattr(self, split)
        if len(tokens) <= length:
            raise ValueError(
                f"{self.name} is too short: its {split} split has {len(tokens)} of its "
                f"{len(self.train) + len(self.held_out)} tokens, and one window needs {length + 1}; "
                "add text or shorten the sequences"
            )
        return sliding_window_view(tokens, length + 1)[::length]

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would pickle the cached maps, and with them every token.
        return Corpus, (self.name, self.fingerprint, self.vocab_size, self.folder)


def reopen(name: str, vocab_size: int, folder: Path) -> Corpus | None:
    """The corpus in `folder`, or None unless all of it is there."""
    with suppress(FileNotFoundError, ValueError):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["sizes"] == _sizes(folder):
            return Corpus(name, manifest["fingerprint"], vocab_size, folder)
    return None


def prepare(name: str, vocab_size: int, folder: Path, documents: Iterable[Document]) -> Corpus:
    """Tokenise `documents` into `folder`, whose lock the caller holds."""
    for leftover in folder.glob("*"):
        leftover.unlink()
    # In the cache and not in the system's temporary folder, which is often memory.
    with TemporaryFile(dir=folder.parent) as train, TemporaryFile(dir=folder.parent) as held_out:
        split(documents, train, held_out)
        merges = bpe.learn(_sample(train), vocab_size) if vocab_size > 256 else []
        encode = bpe.encoder(merges) if merges else memoryview
        digests = b""
        for side, text in zip(SPLITS, (train, held_out), strict=True):
            digest = hashlib.sha256()
            with atomic(folder / f"{side}.bin") as scratch, scratch.open("wb") as file:
                for piece in _pieces(text):
                    ids = np.asarray(encode(piece), _dtype(vocab_size)).tobytes()
                    file.write(ids)
                    digest.update(ids)
            digests += digest.digest()
    fingerprint = hashlib.sha256(digests).hexdigest()
    # Written last: the manifest is what says that the folder is whole.
    manifest = {"name": name, "fingerprint": fingerprint, "sizes": _sizes(folder), "merges": merges}
    with atomic(folder / "manifest.json") as scratch:
        scratch.write_text(json.dumps(manifest))
    return Corpus(name, fingerprint, vocab_size, folder)


def _dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def _sizes(folder: Path) -> list[int]:
    return [(folder / f"{side}.bin").stat().st_size for side in SPLITS]


def _pieces(text: BinaryIO) -> Iterator[bytes]:
    text.seek(0)
    while piece := text.read(PIECE):
        yield piece + text.readline(PIECE)  # so as not to cut a word


def _sample(text: BinaryIO) -> Iterator[bytes]:
    """Evenly spaced pieces of about `SAMPLE` bytes in all."""
    step = math.ceil(text.seek(0, os.SEEK_END) / SAMPLE)
    return islice(_pieces(text), 0, None, step)
