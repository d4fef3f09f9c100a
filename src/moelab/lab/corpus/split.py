"""Dividing documents between the training and the held-out side."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

HELD_OUT_SHARE = 0.05
ID = np.dtype("<u4")  # of token ids, until they are written for good

Piece = str | np.ndarray


class Document(NamedTuple):
    content: Iterable[Piece]  # text or ids, in pieces because one document may be larger than memory
    held_out: bool | None  # None leaves the choice to `split`
    domain: str = ""


class Stretch(NamedTuple):
    """Neighbouring documents of one domain. It starts where the one before it ends."""

    domain: str
    end: int


class Side(NamedTuple):
    """A file of UTF-8 text or of ids, and its stretches in bytes."""

    path: Path
    stretches: list[Stretch]
    ids: bool

    @property
    def size(self) -> int:
        return self.path.stat().st_size


def split(documents: Iterable[Document], scratch: Path) -> tuple[Side, Side]:
    """Write each document to its side, text with a blank line after it, and return the training and held-out side.

    If the choice is left to it and misses `HELD_OUT_SHARE` by more than a factor of two, as it does with few
    documents, the tail is held out instead.
    """
    paths, ids, free = (scratch / "train", scratch / "held_out"), False, False
    stretches: tuple[list[Stretch], list[Stretch]] = [], []
    with paths[0].open("wb+") as train, paths[1].open("wb+") as held_out:
        for content, held, domain in documents:
            first = next(pieces := iter(content))
            ids, free = not isinstance(first, str), held is None
            if held is None:  # deciding by content keeps the copies of a document on one side
                held = int.from_bytes(hashlib.sha256(_bytes(first[:4096])).digest()[:4]) < HELD_OUT_SHARE * 2**32
            side, own = (train, held_out)[held], stretches[held]
            side.writelines(map(_bytes, chain([first], pieces, [] if ids else ["\n\n"])))
            if own and own[-1].domain == domain:
                own.pop()
            own.append(Stretch(domain, side.tell()))
        target = HELD_OUT_SHARE * (train.tell() + held_out.tell())
        if free and not target / 2 <= held_out.tell() <= target * 2:
            whole = stretches[0] + [Stretch(domain, train.tell() + end) for domain, end in stretches[1]]
            cut = _hold_out_tail(train, held_out, round(target), ids)
            head, tail = [each for each in whole if each.end <= cut], [each for each in whole if each.end > cut]
            stretches = [*head, Stretch(tail[0].domain, cut)], [Stretch(domain, end - cut) for domain, end in tail]
    for name, path in zip(("training", "held-out"), paths, strict=True):
        if not path.stat().st_size:
            raise ValueError(f"the corpus's {name} split is empty")
    return Side(paths[0], stretches[0], ids), Side(paths[1], stretches[1], ids)


def _bytes(piece: Piece) -> bytes:
    return piece.encode() if isinstance(piece, str) else piece.tobytes()


def _hold_out_tail(train: BinaryIO, held_out: BinaryIO, size: int, ids: bool) -> int:
    """Join the sides, hold out their last `size` bytes or so, and return where that cuts."""
    _move_tail(held_out, 0, train)
    cut = train.seek(-max(1, size), os.SEEK_END)
    if ids:
        cut -= cut % ID.itemsize
    else:
        while train.read(1)[0] & 0xC0 == 0x80:  # inside a character
            cut += 1
    _move_tail(train, cut, held_out)
    return cut


def _move_tail(source: BinaryIO, start: int, destination: BinaryIO) -> None:
    source.seek(start)
    shutil.copyfileobj(source, destination)
    source.truncate(source.seek(start))
