"""Dividing documents between training and held-out text."""

import os
import shutil
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

HELD_OUT_SHARE = 0.05


class Document(NamedTuple):
    text: Iterable[str]  # in pieces, because one document may be larger than memory
    held_out: bool
    domain: str = ""


class Stretch(NamedTuple):
    """Neighbouring documents of one domain. It starts where the one before it ends."""

    domain: str
    end: int


def split(documents: Iterable[Document], train: BinaryIO, held_out: BinaryIO) -> tuple[list[Stretch], list[Stretch]]:
    """Write each document to its side as UTF-8, followed by a blank line, and return each side's stretches in bytes.

    If that misses `HELD_OUT_SHARE` by more than a factor of two, as it does with few documents, the tail of
    the text is held out instead.
    """
    in_train: list[Stretch] = []
    in_held_out: list[Stretch] = []
    for document in documents:
        side, stretches = (held_out, in_held_out) if document.held_out else (train, in_train)
        side.writelines(piece.encode() for piece in document.text)
        side.write(b"\n\n")
        if stretches and stretches[-1].domain == document.domain:
            stretches.pop()
        stretches.append(Stretch(document.domain, side.tell()))
    target = HELD_OUT_SHARE * (train.tell() + held_out.tell())
    if target / 2 <= held_out.tell() <= target * 2:
        return in_train, in_held_out
    whole = in_train + [Stretch(domain, train.tell() + end) for domain, end in in_held_out]
    _move_tail(held_out, 0, train)
    cut = train.seek(-max(1, round(target)), os.SEEK_END)
    while train.read(1)[0] & 0xC0 == 0x80:  # inside a character
        cut += 1
    _move_tail(train, cut, held_out)
    head, tail = [each for each in whole if each.end <= cut], [each for each in whole if each.end > cut]
    return [*head, Stretch(tail[0].domain, cut)], [Stretch(domain, end - cut) for domain, end in tail]


def _move_tail(source: BinaryIO, start: int, destination: BinaryIO) -> None:
    source.seek(start)
    shutil.copyfileobj(source, destination)
    source.truncate(source.seek(start))
