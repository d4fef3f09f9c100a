"""From a side of the corpus to its tokens: as bytes, by a BPE learnt here, by a given tokenizer, or as they are."""

import codecs
import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from tokenizers import Tokenizer

from moelab.lab.corpus import bpe
from moelab.lab.corpus.cores import progress, spread
from moelab.lab.corpus.split import ID, Side, Stretch

PIECE = 2**14  # bytes encoded at a time
BATCH = 64  # pieces in one job
SAMPLE = 2**22  # bytes that the merges are learnt from
# Up to the last space between two words. Tokenizers start a new token there, so cutting changes none.
WHOLE_WORDS = re.compile(r"(?s).*\w(?= \w)")

Merges = tuple[tuple[str, str], ...]


def dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


class Vocabulary(NamedTuple):
    size: int
    tokenizer: str | None = None  # the content of a tokenizer.json

    @classmethod
    def of(cls, tokenizer: str | Path) -> Self:
        """That of a `tokenizer.json`, of a folder that holds one, or of a model on the Hugging Face Hub."""
        path = Path(tokenizer).expanduser()
        if path.is_dir():
            path /= "tokenizer.json"
        elif not path.exists() and isinstance(tokenizer, str) and path.suffix != ".json":
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(tokenizer, "tokenizer.json"))
        content = path.read_bytes()
        try:
            text = content.decode("utf-8-sig")
            return cls(max(_tokenizer(text).get_vocab().values()) + 1, text)
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{path} is not a tokenizer.json: {error}") from error

    def for_text(self) -> Self:
        if self.size < 256 and not self.tokenizer:
            raise ValueError(f"vocab_size must be at least 256 for text, which is raw bytes, got {self.size}")
        return self

    def learn(self, train: Side) -> Merges | None:
        """The merges of a byte-level BPE, from evenly spaced pieces; None if the tokens are made elsewhere."""
        if train.ids or self.tokenizer:
            return None
        sample = islice(_pieces(train), 0, None, math.ceil(train.size / SAMPLE))
        return tuple(bpe.learn(sample, self.size)) if self.for_text().size > 256 else ()

    def encode(self, side: Side, merges: Merges | None, path: Path) -> list[Stretch]:
        """Write the tokens of `side` to `path`, and return its stretches in tokens."""
        own = dtype(self.size)
        with path.open("wb") as file, progress("tokenising", side.size) as bar:
            if merges is not None:
                ends = _by_merges(side, merges, own, file, bar.update)
            elif side.ids:
                ends = _as_they_are(side, own, file)
            else:
                ends = _by_tokenizer(side, _tokenizer(self.tokenizer), own, file, bar.update)
        return [Stretch(domain, end) for (domain, _), end in zip(side.stretches, ends, strict=True)]


def decoder(name: str, merges: Merges | None, tokenizer: Path) -> Callable[[list[int]], str]:
    if merges is not None:
        spellings = bpe.spell(merges)
        return lambda ids: "".join(spellings[id] for id in ids).encode("latin-1").decode(errors="replace")
    if not tokenizer.exists():
        raise ValueError(f"{name} is token ids, so its text is known only if it is loaded with its tokenizer")
    return partial(_tokenizer(tokenizer.read_text(encoding="utf-8")).decode, skip_special_tokens=False)


def _tokenizer(text: str | None) -> Any:
    # A saved tokenizer may cut or pad what it encodes to one length.
    settings = json.loads(text or "") | {"truncation": None, "padding": None}
    return bpe.compiled(Tokenizer.from_str(json.dumps(settings)))


def _as_they_are(side: Side, own: np.dtype, file: BinaryIO) -> list[int]:
    with side.path.open("rb") as source:
        while len(ids := np.fromfile(source, ID, PIECE * BATCH)):
            file.write(ids.astype(own).tobytes())
    return [end // ID.itemsize for _, end in side.stretches]


def _by_merges(side: Side, merges: Merges, own: np.dtype, file: BinaryIO, tell: Callable[[int], object]) -> list[int]:
    """A token belongs to the stretch that has its first byte."""
    lengths, ends = np.array([*map(len, bpe.spell(merges))]), np.array([end for _, end in side.stretches])
    counts, start = np.zeros_like(ends), 0
    jobs = ((batch, merges, own) for batch in _batches(_pieces(side)))
    for batch in spread(_merge, jobs, side.size if merges else 0):
        for ids in batch:
            file.write(ids)
            sizes = lengths[np.frombuffer(ids, own)]
            counts += np.searchsorted(start + sizes.cumsum() - sizes, ends)
            start += sizes.sum()
            tell(int(sizes.sum()))
    return counts.tolist()


def _merge(pieces: list[bytes], merges: Merges, own: np.dtype) -> list[bytes]:
    if not merges:
        return [np.frombuffer(piece, np.uint8).astype(own).tobytes() for piece in pieces]
    return [*map(bpe.encoder(merges, own), pieces)]


def _by_tokenizer(
    side: Side, tokenizer: Any, own: np.dtype, file: BinaryIO, tell: Callable[[int], object]
) -> list[int]:
    ends = []
    with side.path.open("rb") as source:
        for _, end in side.stretches:
            for batch in _batches(_words(source, end)):  # the library shares a batch among the cores
                for encoding in tokenizer.encode_batch(batch, add_special_tokens=False):
                    file.write(np.array(encoding.ids, own).tobytes())
                tell(PIECE * len(batch))
            ends.append(file.tell() // own.itemsize)
    return ends


def _words(source: BinaryIO, end: int) -> Iterator[str]:
    """The text up to `end`, in pieces that are cut between words if it has any."""
    decode, rest = codecs.getincrementaldecoder("utf-8")().decode, ""
    while data := source.read(min(PIECE, end - source.tell())):
        text = rest + decode(data)
        whole = WHOLE_WORDS.match(text) if source.tell() < end else None
        cut = whole.end() if whole else len(text)
        rest = text[cut:]
        yield text[:cut]


def _pieces(side: Side) -> Iterator[bytes]:
    with side.path.open("rb") as text:
        while piece := text.read(PIECE):
            yield piece + text.readline(PIECE)  # so as not to cut a word


def _batches(pieces: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(islice(pieces, BATCH)), [])
