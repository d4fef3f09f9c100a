"""What the files of a corpus are for: which hold its data, and in which split and domain."""

import mimetypes
import re
import warnings
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from moelab.lab.corpus import formats
from moelab.lab.corpus.files import File, unpacked
from moelab.lab.corpus.formats import SHARDS, TABLES
from moelab.lab.corpus.split import Document, Piece
from moelab.lab.corpus.text import NotTextError

# The words by which the Hugging Face Hub knows a split.
SPLIT_OF = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
TEXT = ("", ".txt", ".raw", ".tokens")
METADATA = re.compile(r"(dataset_(infos?|dict)|state|meta(data)?|dataset-metadata|tokenizer(_config)?)\.json|meta\.pkl")
PAPERS = re.compile(r"(readme|licen[cs]e|copying|notice|citation)([-_]\w+)?(\.(md|txt|rst|cff))?", re.IGNORECASE)
MEDIA = re.compile(r"(image|audio|video|font)/.*|application/pdf")


def read(source: str, found: list[File], field: str, vocab_size: int | None, scratch: Path) -> Iterator[Document]:
    """Yield the documents of the files `found` at `source`: all of them text, or all of them ids."""
    files = list(unpacked(found, scratch))
    chosen, unused = _choose(source, files)
    holds: dict[File, type] = {}
    unknown = [file for file in unused if file.suffix in SHARDS]
    kind = None
    for file, held_out in chosen.items():
        folders = [part for part in file.name.parent.parts if held_out is None or part.lower() not in SPLIT_OF]
        with file.opened(scratch) as path:
            try:
                for pieces in formats.documents(path, file.suffix, field, vocab_size):
                    if (first := next(pieces, None)) is not None:
                        holds[file], kind = type(first), kind or type(first)
                        if holds[file] is not kind:
                            raise ValueError("the corpus mixes text with token ids; give one kind")
                        yield Document(_named(file, chain([first], pieces)), held_out, "".join(folders[:1]))
            except NotTextError:
                if len(files) == 1 or held_out is not None or file.suffix in (".txt", ".md", *TABLES):
                    raise
                if not MEDIA.fullmatch(mimetypes.guess_type(file.name.name)[0] or ""):
                    unknown.append(file)
    _account(source, list(holds), [file for file in [*chosen, *unused] if file not in holds], unknown)


def _account(source: str, used: list[File], skipped: list[File], unknown: list[File]) -> None:
    """Refuse a corpus whose data may be in the `unknown` binary files, and warn of all that were `skipped`."""
    data = [file for file in used if not PAPERS.fullmatch(file.name.name)]
    if unknown and (any(file.suffix in TABLES for file in data) or _size(unknown) > _size(data)):
        raise ValueError(
            f"{source} has binary files that may hold its data but cannot be read with the rest: {_names(unknown)}; "
            "convert them or move them"
        )
    if not used:
        detail = f", only empty or binary files: {_names(skipped)}" if len(skipped) > 1 else ""
        raise ValueError(f"{source} is empty: it holds no text{detail}")
    if skipped:
        cause = "empty, binary or outside its splits"
        warnings.warn(f"skipped {len(skipped)} file(s) in {source} as {cause}: {_names(skipped)}", stacklevel=1)


def _named(file: File, pieces: Iterator[Piece]) -> Iterator[Piece]:
    with file.named_in_errors():
        yield from pieces


def _choose(source: str, files: list[File]) -> tuple[dict[File, bool | None], list[File]]:
    """The files to read, each with whether the corpus's own splits hold it out; and those to warn of."""
    if len(files) == 1:
        return dict.fromkeys(files), []
    files = [file for file in files if not METADATA.fullmatch(file.name.name)]
    data = [file for file in files if not PAPERS.fullmatch(file.name.name)]
    shards = [file for file in data if file.suffix in SHARDS]
    if "train" in map(_split, shards) or 2 * _size(shards) > _size(data):
        kept, files = shards, data
    else:
        # Beside records or splits, a README describes the data. Among other texts it is one more.
        if any(file.suffix in TABLES for file in data) or (data and all(map(_split, data))):
            files = data
        kept = [file for file in files if file.suffix not in SHARDS]
    named = {file: split for file in kept if (split := _split(file))}
    splits = set(named.values())
    # A few names prove nothing among texts: a library may have "the-train.txt", and a program has tests.
    tabular = any(file.suffix not in TEXT and split == "train" for file, split in named.items())
    if "train" not in splits or len(splits) == 1 or not (tabular or 2 * _size(list(named)) > _size(kept)):
        chosen: dict[File, bool | None] = dict.fromkeys(kept)
        return chosen, [file for file in files if file not in chosen]
    suffixes = {file.suffix for file in named}
    if strays := [file for file in kept if file not in named and file.suffix in suffixes]:
        raise ValueError(
            f"{source} has its own splits, but these files are in none: {_names(strays)}; "
            "move them, or put train or validation in their names"
        )
    held_out = "validation" if "validation" in splits else "test"
    chosen = {file: split == held_out for file, split in named.items() if split in ("train", held_out)}
    return chosen, [file for file in files if file not in named]


def _split(file: File) -> str | None:
    """The split that a folder is named after, or else the one that the nearest name mentions."""
    if file.suffix not in (*TEXT, *TABLES, *SHARDS):
        return None
    parts = [part.lower() for part in file.name.parts]
    for part in [*(part for part in parts if part in SPLIT_OF), *reversed(parts)]:
        if len(splits := {SPLIT_OF[word] for word in re.findall("[a-z]+", part) if word in SPLIT_OF}) == 1:
            return splits.pop()
    return None


def _size(files: list[File]) -> int:
    return sum(file.size for file in files)


def _names(files: list[File]) -> str:
    return ", ".join(str(file.name) for file in files[:5]) + (", ..." if len(files) > 5 else "")
