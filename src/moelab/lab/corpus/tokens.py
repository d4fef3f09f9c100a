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
from moelab.lab.corpus.split import Document, Stretch, split
from moelab.storage import atomic, sha256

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

    @cached_property
    def domains(self) -> tuple[str, ...]:
        """The kinds of text, in order of name."""
        return tuple(sorted({domain for side in self._manifest["stretches"].values() for domain, _ in side} - {""}))

    @cached_property
    def _manifest(self) -> dict[str, Any]:
        return json.loads((self.folder / "manifest.json").read_bytes())

    @cached_property
    def _spellings(self) -> list[str]:
        return bpe.spell(self._manifest["merges"])

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, with U+FFFD for a character that they cut."""
        return "".join(self._spellings[id] for id in ids).encode("latin-1").decode(errors="replace")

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

    def windows_by_domain(self, split: Literal["train", "held_out"], length: int) -> dict[str, np.ndarray]:
        """For each of two or more domains, the rows of `windows(split, length)` that lie wholly within it."""
        if len(self.domains) < 2:
            found = f"only the domain {self.domains[0]!r}" if self.domains else "no domains"
            raise ValueError(
                f"{self.name} has {found}, and two or more are needed; "
                "give a folder with a subfolder for each kind of text"
            )
        self.windows(split, length)
        parts, start = {domain: [np.arange(0)] for domain in self.domains}, 0
        for domain, end in self._manifest["stretches"][split]:
            if domain:
                parts[domain].append(np.arange(-(-start // length), (end - 1) // length))
            start = end
        rows = {domain: np.concatenate(own) for domain, own in parts.items()}
        if empty := [domain for domain, own in rows.items() if not len(own)]:
            raise ValueError(
                f"the {split} split of {self.name} has no window of {length + 1} tokens in the domain {empty[0]!r}; "
                "about one document in twenty is held out, so give each domain a hundred files or records, or more"
            )
        return rows

    def __reduce__(self) -> tuple[Any, ...]:
        # The default would pickle the cached maps, and with them every token.
        return Corpus, (self.name, self.fingerprint, self.vocab_size, self.folder)


def reopen(name: str, vocab_size: int, folder: Path) -> Corpus | None:
    """The corpus in `folder`, or None unless all of it is there, undamaged."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        if manifest["fingerprint"] == _fingerprint(folder):
            return Corpus(name, manifest["fingerprint"], vocab_size, folder)
    return None


def prepare(name: str, vocab_size: int, folder: Path, documents: Iterable[Document]) -> Corpus:
    """Tokenise `documents` into `folder`, whose lock the caller holds."""
    for leftover in folder.glob("*"):
        leftover.unlink()
    # In the cache and not in the system's temporary folder, which is often memory.
    with TemporaryFile(dir=folder.parent) as train, TemporaryFile(dir=folder.parent) as held_out:
        stretches = dict(zip(SPLITS, split(documents, train, held_out), strict=True))
        merges = bpe.learn(_sample(train), vocab_size) if vocab_size > 256 else []
        encode = bpe.encoder(merges) if merges else memoryview
        for side, text in zip(SPLITS, (train, held_out), strict=True):
            with atomic(folder / f"{side}.bin") as scratch, scratch.open("wb") as file:
                for piece in _pieces(text):
                    file.write(np.asarray(encode(piece), _dtype(vocab_size)).tobytes())
            stretches[side] = _in_tokens(stretches[side], folder / f"{side}.bin", _dtype(vocab_size), merges)
    fingerprint = _fingerprint(folder)
    # Written last: the manifest is what says that the folder is whole.
    manifest = {"name": name, "fingerprint": fingerprint, "merges": merges, "stretches": stretches}
    with atomic(folder / "manifest.json") as scratch:
        scratch.write_text(json.dumps(manifest))
    return Corpus(name, fingerprint, vocab_size, folder)


def _in_tokens(stretches: list[Stretch], path: Path, dtype: np.dtype, merges: list[tuple[str, str]]) -> list[Stretch]:
    """`stretches` of bytes, as stretches of the tokens in `path`. A token belongs where its first byte does."""
    lengths, ends = np.array([*map(len, bpe.spell(merges))]), np.array([end for _, end in stretches])
    counts, start = np.zeros_like(ends), 0
    with path.open("rb") as file:
        while len(sizes := lengths[np.fromfile(file, dtype, PIECE)]):
            counts += np.searchsorted(start + sizes.cumsum() - sizes, ends)
            start += sizes.sum()
    return [Stretch(domain, count) for (domain, _), count in zip(stretches, counts.tolist(), strict=True)]


def _dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def _fingerprint(folder: Path) -> str:
    return hashlib.sha256(b"".join(bytes.fromhex(sha256(folder / f"{side}.bin")) for side in SPLITS)).hexdigest()


def _pieces(text: BinaryIO) -> Iterator[bytes]:
    text.seek(0)
    while piece := text.read(PIECE):
        yield piece + text.readline(PIECE)  # so as not to cut a word


def _sample(text: BinaryIO) -> Iterator[bytes]:
    """Evenly spaced pieces of about `SAMPLE` bytes in all."""
    step = math.ceil(text.seek(0, os.SEEK_END) / SAMPLE)
    return islice(_pieces(text), 0, None, step)
