"""Streaming documents out of a user's text, JSON Lines and Parquet files."""

import hashlib
import json
import re
import reprlib
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from moelab.lab.corpus.split import HELD_OUT_SHARE, Document
from moelab.lab.corpus.text import BOM, NotTextError, clean, open_text

PIECE = 2**19  # characters of a text file read at a time
CLUTTER = re.compile(r"\..*|.*~|__MACOSX|__pycache__|_SUCCESS|desktop\.ini|Thumbs\.db", re.IGNORECASE)
SURROGATE = re.compile("[\ud800-\udfff]")


def find(path: Path, exclude: Path) -> list[Path]:
    """`path` itself, or the files under it in order of name, less clutter and the folder `exclude`."""
    if path.is_file():
        return [path]
    if not path.exists():
        raise FileNotFoundError(f"corpus {path} does not exist")
    if not path.is_dir():
        raise ValueError(f"corpus {path} is neither a regular file nor a folder")
    return list(_walk(path, {exclude, path.resolve()}))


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


def read(source: Path, files: list[Path], field: str) -> Iterator[Document]:
    """Yield the documents of `files`, found at `source`. A folder's empty and binary files are skipped.

    A file's domain is the subfolder of `source` that it lies under, if any.
    """
    skipped = []
    for path in files:
        empty, domain = True, "".join(path.relative_to(source).parent.parts[:1])
        try:
            for text in _texts(path, field):
                pieces = clean(unicodedata.normalize("NFC", piece) for piece in text)
                if first := next(pieces, ""):
                    empty = False
                    yield Document(chain([first], pieces), _is_held_out(first), domain)
        except NotTextError:
            if path == source or _suffix(path) in (".txt", ".md", ".json", ".jsonl", ".ndjson"):
                raise
        if empty:
            skipped.append(str(path.relative_to(source)))
    names = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
    if len(skipped) == len(files):
        detail = f", only empty or binary files: {names}" if files and source.is_dir() else ""
        raise ValueError(f"{source} is empty: it holds no text{detail}")
    if skipped:
        warnings.warn(f"skipped {len(skipped)} empty or binary file(s) in {source}: {names}", stacklevel=1)


def _is_held_out(opening: str) -> bool:
    # Deciding by content keeps copies of a document on one side.
    digest = hashlib.sha256(opening[:4096].encode()).digest()
    return int.from_bytes(digest[:4]) < HELD_OUT_SHARE * 2**32


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _texts(path: Path, field: str) -> Iterator[Iterable[str]]:
    if _suffix(path) in (".parquet", ".pq"):
        yield from ([text] for text in _parquet(path, field))
    elif _suffix(path) in (".jsonl", ".ndjson", ".json"):
        yield from ([text] for text in _json_lines(path, field))
    else:
        yield _plain(path)


def _plain(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while piece := file.read(PIECE):
            piece += file.readline(PIECE)  # so as not to part a letter from its accent
            before, nul, _ = piece.partition("\0")
            line += before.count("\n")
            if nul:
                raise ValueError(f"{path}, line {line}: NUL character; the file is binary or mixes encodings")
            yield piece


def _json_lines(path: Path, field: str) -> Iterator[str]:
    expected = f'expected one object on each line, like {{"{field}": "..."}}'
    with open_text(path) as file:
        # Refused before its first line is read, which may be the whole file.
        if file.read(64).lstrip(BOM).lstrip().startswith("["):
            raise ValueError(f"{path} starts with a JSON array; {expected}")
        file.seek(0)
        for number, line in enumerate(file, 1):
            if not (line := line.lstrip(BOM).rstrip()):
                continue
            where = f"{path}, line {number}"
            try:
                record = json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                cause = f"{error.msg}: column {error.colno}"
                raise ValueError(f"{where}: invalid JSON ({cause}); {expected}") from error
            if not isinstance(record, dict):
                raise ValueError(f"{where}: {expected}, got {reprlib.repr(record)}")
            _check_field(field, list(record), where)
            yield _string(record[field], field, list(record), where)


def _parquet(path: Path, field: str) -> Iterator[str]:
    # Importing pyarrow takes longer than loading a cached corpus.
    import pyarrow
    import pyarrow.parquet

    try:
        # Without a buffer size pyarrow reads a whole row group, which may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            fields = file.schema_arrow.names
            _check_field(field, fields, str(path))
            batches = file.iter_batches(batch_size=128, columns=[field], use_threads=False)
            values = chain.from_iterable(batch.column(0).to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield _string(value, field, fields, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is not a readable Parquet file: {error}") from error


def _check_field(field: str, fields: list[str], where: str) -> None:
    if field not in fields:
        raise ValueError(f"{where}: no field {field!r}; set text_field to one of {fields}")


def _string(value: object, field: str, fields: list[str], where: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else reprlib.repr(value)
        raise ValueError(
            f"{where}: field {field!r} is {found}, not a string; mend the record or set text_field to one of {fields}"
        )
    if half := SURROGATE.search(value):
        raise ValueError(f"{where}: field {field!r} holds {half[0]!a}, half of a surrogate pair; remove it")
    return value
