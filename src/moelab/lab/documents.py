"""A corpus's documents as a pretrained model's batches: a seeded sample, with equally many tokens of each domain.

A document is read from its start, through the model's own tokenizer, and is cut if it is too long. Only where a domain
has too few documents for its share are later passages of them read as well. A domain that is a single text, such as one
long file, is a collection: each of its passages counts as a document.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelab.checks import check_count
from moelab.lab.corpus import SMALL, cache_dir, layout, split
from moelab.lab.corpus.cores import progress
from moelab.lab.corpus.load import BUILT_IN, find_files

TOKENS, HELD_OUT_TOKENS, MAX_LENGTH = 12_000, 4_000, 512
_CHARACTERS = 16  # that are kept for each token wanted, which is more than any ordinary text needs

Source = str | os.PathLike[str]


class Passage(NamedTuple):
    """The `ids` of one batch. It `starts` its text or is a later part, and it `ends` it or was cut."""

    domain: str
    document: int
    ids: tuple[int, ...]
    starts: bool
    ends: bool


@dataclass(frozen=True)
class Documents:
    """Iterating gives a batch for each document, `{"input_ids": [1, L], "attention_mask": [1, L]}`, as often as wanted.

    Attributes:
        passages: each batch's `domain`, `document` and `ids`, and whether it `starts` and `ends` its text.
        available: how many texts the corpus has of each domain.
        device: of the batches.
    """

    passages: tuple[Passage, ...]
    available: dict[str, int]
    device: torch.device

    @property
    def domains(self) -> list[str]:
        """The domain of each batch."""
        return [passage.domain for passage in self.passages]

    @property
    def numbers(self) -> list[int]:
        """The document of each batch. The passages of one document have the same number."""
        return [passage.document for passage in self.passages]

    @property
    def tokens(self) -> int:
        """How many there are in all."""
        return sum(len(passage.ids) for passage in self.passages)

    def labelled(self, recorder: Any) -> Iterator[dict[str, Tensor]]:
        """The batches, each after its domain has been given to `recorder.label`."""
        for domain, batch in zip(self.domains, self, strict=True):
            recorder.label(domain=domain)
            yield batch

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        for passage in self.passages:
            ids = torch.tensor([passage.ids], device=self.device)
            yield {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def __len__(self) -> int:
        return len(self.passages)

    def __repr__(self) -> str:
        return f"Documents({len(self)} batches, {self.tokens} tokens, of {sorted(set(self.domains))})"


def read_documents(
    tokenizer: Any,
    corpus: Source | Sequence[Source] | None = None,
    *,
    tokens: int = TOKENS,
    held_out_tokens: int = HELD_OUT_TOKENS,
    max_length: int = MAX_LENGTH,
    text_field: str = "text",
    seed: int = 0,
    device: str | torch.device = "cpu",
) -> tuple[Documents, Documents]:
    """Two sets of a corpus's documents that share none: one to calibrate on, and one held out.

    Args:
        tokenizer: the model's, from transformers.
        corpus: a source of text as `load_corpus` takes it, whose subfolders are its domains; or several, of which each
            is one domain. Its own splits are kept, if it has any.
        tokens: the most in the first set. The domains have equal shares of them.
        held_out_tokens: the most in the second, which may be 0.
        max_length: the most tokens in a batch.
    """
    check_count("tokens", tokens, minimum=2)
    check_count("held_out_tokens", held_out_tokens, minimum=0)
    check_count("max_length", max_length, minimum=2)
    check_count("seed", seed, minimum=0)
    sources = [os.fspath(each) for each in ([corpus] if isinstance(corpus, str | os.PathLike) else corpus or [SMALL])]
    pools: defaultdict[str, dict[bool | None, _Pool]] = defaultdict(dict)
    available: Counter[str] = Counter()
    with progress("reading the corpus", None) as bar:
        for number, (domain, document) in enumerate(_documents(sources, text_field)):
            available[domain] += 1
            pool = pools[domain].setdefault(document.held_out, _Pool(_CHARACTERS * (tokens + held_out_tokens), seed))
            for stretch in _stretches(document.content, number, _CHARACTERS * max_length):
                pool.add(stretch)
                bar.update(len(stretch.text))
    shares = tokens // len(pools), held_out_tokens // len(pools)
    for name, given, share in zip(("tokens", "held_out_tokens"), (tokens, held_out_tokens), shares, strict=True):
        if given and share < 2:
            raise ValueError(f"{name} must be at least {2 * len(pools)} for {len(pools)} domains, got {given}")

    offered, held_out, fresh = {}, {}, count(available.total())
    for domain in sorted(pools):
        for pool in pools[domain].values():
            pool.trim(_CHARACTERS * sum(shares))  # which spares the tokenizer
        sides = {side: pool.passages(domain, tokenizer, max_length, fresh) for side, pool in pools[domain].items()}
        if not any(sides.values()):
            raise ValueError(f"the tokenizer makes fewer than two tokens of every document of {domain}")
        if sides.get(True) and sides.get(False):
            offered[domain], spare = sides[False], sides[True]
        else:
            offered[domain] = [passage for side in sides.values() for passage in side]
            spare = _spare(offered[domain], *shares)
        held_out[domain] = _enough(spare, shares[1])
    documents = {passage.document for own in held_out.values() for passage in own}
    copies = {passage.ids for own in held_out.values() for passage in own}
    calibration = {
        domain: _enough((each for each in own if each.document not in documents and each.ids not in copies), shares[0])
        for domain, own in offered.items()
    }
    first, second = (
        Documents(_in_turn(own.values(), share, tokenizer), dict(available), torch.device(device))
        for own, share in zip((calibration, held_out), shares, strict=True)
    )
    if not first or (held_out_tokens and not second):
        raise ValueError(f"{', '.join(sources)} has too little text to hold some out; give more, or a lower max_length")
    return first, second


class _Stretch(NamedTuple):
    text: str
    document: int
    starts: bool
    ends: bool


class _Pool:
    """The stretches that come first in a seeded order, up to `room` characters. Documents' starts precede the rest."""

    def __init__(self, room: int, seed: int) -> None:
        self.room, self.seed, self.size = room, seed, 0
        self.kept: dict[tuple[bool, bytes], _Stretch] = {}

    def add(self, stretch: _Stretch) -> None:
        self.kept[not stretch.starts, hashlib.sha256(f"{self.seed} {stretch.text}".encode()).digest()] = stretch
        self.size += len(stretch.text)
        if self.size > 2 * self.room:
            self.trim(self.room)

    def passages(self, domain: str, tokenizer: Any, max_length: int, fresh: Iterator[int]) -> list[Passage]:
        """Distinct ones of two tokens or more: the first of each stretch, and then the second of each, and so on."""
        found = [
            (number, passage)
            for stretch in self.kept.values()
            for number, passage in enumerate(_passages(domain, stretch, tokenizer, max_length))
        ]
        distinct: dict[tuple[int, ...], Passage] = {}
        for _, passage in sorted(found, key=lambda pair: pair[0]):
            distinct.setdefault(passage.ids, passage)
        own = [passage for ids, passage in distinct.items() if len(ids) >= 2]
        single = len({passage.document for passage in own}) == 1
        return [passage._replace(document=next(fresh)) for passage in own] if single else own

    def trim(self, room: int) -> None:
        ordered, self.kept, self.size = sorted(self.kept.items()), {}, 0
        for key, stretch in ordered:
            if self.size < room:
                self.kept[key], self.size = stretch, self.size + len(stretch.text)


def _documents(sources: list[str], text_field: str) -> Iterator[tuple[str, split.Document]]:
    """Each with its domain."""
    if "" in sources:
        raise ValueError("the corpus path is empty: name a file or a folder")
    if repeated := [source for source in sources if sources.count(source) > 1]:
        raise ValueError(f"the corpus {repeated[0]} is given twice")
    names = [Path(source).resolve().name if source in (".", "..") else Path(source).name for source in sources]
    cache = cache_dir().resolve()
    # All at once, so that a wrong path fails before any is read.
    found = [[] if source in BUILT_IN else find_files(source, cache) for source in sources]
    for source, name, own in zip(sources, names, found, strict=True):
        name = name if names.count(name) == 1 and name else source
        with TemporaryDirectory() as scratch:
            read = BUILT_IN[source](cache) if source in BUILT_IN else None
            # With so large a vocabulary any ids pass, to be refused by `_text`.
            for document in read or layout.read(source, own, text_field, 2**32, Path(scratch)):
                domain = (len(sources) == 1 and document.domain) or name
                yield domain.encode(errors="replace").decode(), document._replace(content=_text(document, source))


def _text(document: split.Document, source: str) -> Iterator[str]:
    for piece in document.content:
        if not isinstance(piece, str):
            raise ValueError(f"{source} holds token ids, but a pretrained model needs text, for its own tokenizer")
        yield piece


def _stretches(pieces: Iterable[Any], document: int, size: int) -> Iterator[_Stretch]:
    """A document of any length in parts of up to `size` characters, which end with a line where they can."""
    text, starts = "", True
    for piece in pieces:
        text, at = text + piece, 0
        while len(text) - at > size:
            end = text.rfind("\n", at + size // 2, at + size) + 1 or at + size
            yield _Stretch(text[at:end], document, starts, False)
            at, starts = end, False
        text = text[at:]
    yield _Stretch(text, document, starts, True)


def _passages(domain: str, stretch: _Stretch, tokenizer: Any, max_length: int) -> Iterator[Passage]:
    """Each opens with the tokens that the tokenizer puts before any text."""
    encoded = tokenizer(stretch.text, return_special_tokens_mask=True, verbose=False)
    ids, added = encoded["input_ids"], encoded["special_tokens_mask"]
    opening = ids[: added.index(0)] if 0 in added else ids
    rest, starts = [each for each, special in zip(ids, added, strict=True) if not special], stretch.starts
    if rest and len(opening) >= max_length:
        raise ValueError(f"max_length must exceed the {len(opening)} tokens that open every text, got {max_length}")
    while rest:
        own = _cut(rest, max_length - len(opening), tokenizer)
        rest = rest[len(own) :]
        yield Passage(domain, stretch.document, (*opening, *own), starts, stretch.ends and not rest)
        starts = False


def _cut(ids: Sequence[int], length: int, tokenizer: Any) -> Sequence[int]:
    """The first `length` of `ids`, less the bytes of a character that this would split."""
    ends = range(length, max(0, length - 4), -1) if len(ids) > length else ()
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    return ids[: next((end for end in ends if not decode(list(ids[:end])).endswith("\ufffd")), length)]


def _spare(passages: list[Passage], calibration: int, held_out: int) -> list[Passage]:
    """Those of the documents that may be held out: a fair part of them, which leaves enough to calibrate on."""
    sizes: Counter[int] = Counter()
    for passage in passages:
        sizes[passage.document] += len(passage.ids)
    room, spare = sizes.total() - min(calibration, sizes.total() / 2), set[int]()
    for document, size in sizes.items():
        if size <= room and len(spare) < len(sizes) * held_out / (calibration + held_out):
            spare.add(document)
            room -= size
    return [passage for passage in passages if passage.document in spare]


def _enough(passages: Iterable[Passage], share: int) -> list[Passage]:
    """The first of `passages` that make `share` tokens or more."""
    taken = []
    for passage in passages:
        if share < 2:
            break
        taken.append(passage)
        share -= len(passage.ids)
    return taken


def _in_turn(domains: Iterable[list[Passage]], share: int, tokenizer: Any) -> tuple[Passage, ...]:
    """The first passage of each domain, then the second, and so on. A domain's last is cut to fit its `share`."""
    numbered = []
    for passages in domains:
        room = share
        for number, passage in enumerate(passages):
            if len(ids := tuple(_cut(passage.ids, room, tokenizer))) >= 2:
                numbered.append((number, passage._replace(ids=ids, ends=passage.ends and ids == passage.ids)))
            room -= len(ids)
    return tuple(passage for _, passage in sorted(numbered, key=lambda pair: pair[0]))
