"""Cutting copies of held-out text, exact and near, out of the training text.

Text is compared by its letters and digits alone, without case, so spacing, line breaks and punctuation hide no copy.
A Bloom filter holds every `STRIDE`th run of `RUN` letters on the held-out side, and every run on the training side is
looked up in it. Runs that are found close together make a passage: an edit breaks the runs that cross it, but not the
passage. A passage is cut if they cover `LEAST` letters, which stock phrases do not. Token ids count as letters.
"""

import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from moelab.lab.corpus.cores import progress, spread
from moelab.lab.corpus.split import HELD_OUT_SHARE, ID, Side, Stretch

RUN, STRIDE = 32, 8
GAP = 64  # the most letters between two runs of one passage
LEAST = 96
PIECE, MARGIN = 2**17, 2**11  # bytes judged at a time, and those read on either side of them
# Odd numbers: five that hash a run, and six that choose its bits in the filter.
FACTORS = np.random.PCG64(0).random_raw(11) | np.uint64(1)


def without_copies(name: str, train: Side, held_out: Side, scratch: Path) -> Side:
    """Return `train` less its passages that are in `held_out`."""
    # With 32 bits or more for each run, under one in 30,000 is found falsely. It grows, so it is a file.
    bloom = np.memmap(scratch / "bloom", np.uint8, "w+", shape=2 ** max(16, (held_out.size // 2).bit_length()))
    for data, _, _ in _pieces(held_out):
        runs = _hashes(_letters(data, held_out.ids)[0])[::STRIDE]
        for factor in FACTORS[5:]:
            np.bitwise_or.at(bloom, *_bits(runs, factor, len(bloom)))
    before = np.array([end for _, end in train.stretches])
    after, start, kept = np.zeros_like(before), 0, train._replace(path=scratch / "kept")
    jobs = ((*piece, train.ids, np.asarray(bloom)) for piece in _pieces(train))
    with kept.path.open("wb") as file, progress("finding copies", train.size) as bar:
        for piece, keep in spread(_judge, jobs, train.size, threads=True):
            within = slice(*np.searchsorted(before, [start, start + len(keep)], "right"))
            after[within] = [file.tell() + np.count_nonzero(keep[: end - start]) for end in before[within]]
            file.write(piece[keep].tobytes())
            start += len(keep)
            bar.update(len(keep))
    if kept.size < HELD_OUT_SHARE * train.size:
        raise ValueError(
            f"{name} only repeats itself: over {1 - HELD_OUT_SHARE:.0%} of its training text copies its held-out text, "
            "so a held-out loss would measure recall; give more varied text"
        )
    if kept.size < train.size / 2:
        share = 1 - kept.size / train.size
        warnings.warn(f"{share:.0%} of the training text of {name} copies held-out text, and was cut", stacklevel=1)
    train.path.unlink()
    ends = zip(train.stretches, after.tolist(), strict=True)
    return kept._replace(stretches=[Stretch(domain, end) for (domain, _), end in ends])


def _pieces(side: Side) -> Iterator[tuple[bytes, int, int]]:
    """Yield each piece between its margins, and where in those bytes it starts and stops."""
    with side.path.open("rb") as file:
        for start in range(0, side.size, PIECE):
            margin = start - file.seek(max(0, start - MARGIN))
            yield file.read(margin + PIECE + MARGIN), margin, margin + PIECE


def _judge(data: bytes, start: int, stop: int, ids: bool, bloom: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes `data[start:stop]`, and whether to keep each."""
    letters, offsets = _letters(data, ids)
    runs = _hashes(letters)
    found = np.arange(len(runs))
    for factor in FACTORS[5:]:
        index, bit = _bits(runs[found], factor, len(bloom))
        found = found[bloom[index] & bit != 0]
    keep = np.ones(len(data), bool)
    for passage in np.split(found, np.flatnonzero(np.diff(found) > RUN + GAP) + 1):
        if RUN + np.minimum(np.diff(passage), RUN).sum() >= LEAST:
            keep[offsets[passage[0]] : offsets[passage[-1] + RUN]] = False
    return np.frombuffer(data, np.uint8)[start:stop], keep[start:stop]


def _letters(data: bytes, ids: bool) -> tuple[np.ndarray, np.ndarray]:
    """The letters of `data` as numbers, and the offset of each and of the end."""
    if ids:
        return np.frombuffer(data, ID), np.arange(0, len(data) + 1, ID.itemsize)
    # Only the characters that the ends of `data` cut are ignored.
    characters = np.frombuffer(data.decode(errors="ignore").encode("utf-32-le"), "<u4")
    offsets = np.flatnonzero(np.frombuffer(data, np.uint8) & 0xC0 != 0x80)
    letters = _folded().take(characters, mode="clip")
    which = np.flatnonzero(letters != 0)
    return letters[which], np.append(offsets[which], len(data))


@cache
def _folded() -> np.ndarray:
    """The lower case of each letter or digit in Unicode's basic plane, and 0 for the other characters."""
    return np.array([ord(each.lower()[0]) * each.isalnum() for each in map(chr, range(2**16))], np.uint16)


def _hashes(letters: np.ndarray) -> np.ndarray:
    """A hash of the run that starts at each letter: two runs of 1 make one of 2, two of those one of 4, and so on."""
    hashes = letters.astype(np.uint64)
    for level, factor in enumerate(FACTORS[:5]):
        hashes = hashes[: -(2**level)] * factor + hashes[2**level :]
    return hashes


def _bits(runs: np.ndarray, factor: np.uint64, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each run, a byte among `size`, which is a power of two, and a bit of that byte."""
    position = (runs * factor >> np.uint64(62 - size.bit_length())).view(np.int64)
    return position >> 3, np.uint8(1) << (position.astype(np.uint8) & 7)
