"""Streaming the documents out of one file: plain text, records in JSON or a table, or token ids."""

import csv
import json
import re
import reprlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np

from moelab.lab.corpus.split import ID, Piece
from moelab.lab.corpus.text import BOM, OPENING, clean, open_text

PIECE = 2**19  # characters or ids read at a time
RECORD = 2**28  # the most characters in one record
IDS, MASK = "input_ids", "attention_mask"
SURROGATE = re.compile("[\ud800-\udfff]")
JSON_OPENING = re.compile(r'(\[\s*\{\s*|\{ ?)"')
# llm.c's shards open with 256 int32s: one of these numbers, a version and the count of ids.
LLM_C = {20240520: "<u2", 20240801: "<u4"}

# Each record, after its place in the file.
Records = Iterator[tuple[str, Any]]


def documents(path: Path, suffix: str, field: str, vocab_size: int | None) -> Iterator[Iterator[Piece]]:
    """Yield the pieces of each document in `path`, whose format is `suffix`: clean text, or ids below `vocab_size`."""
    if suffix in SHARDS:
        yield _checked(_shard(path, suffix, vocab_size), vocab_size)
    elif reader := TABLES.get(suffix) or (_json if _holds_records(path, suffix, field) else None):
        for place, record in reader(path, field):
            try:
                content = _content(record, field)
            except (ValueError, IndexError) as error:
                raise ValueError(f"{place}: {error}") from None
            yield _cleaned([content]) if isinstance(content, str) else _checked([content], vocab_size)
    else:
        yield _cleaned(_plain(path))


def _cleaned(text: Iterable[str]) -> Iterator[str]:
    return clean(unicodedata.normalize("NFC", piece) for piece in text)


def _checked(pieces: Iterable[np.ndarray], vocab_size: int | None) -> Iterator[np.ndarray]:
    if vocab_size is None:
        raise ValueError("it holds token ids, so give their vocab_size or their tokenizer")
    for ids in filter(len, pieces):
        if ids.dtype.kind not in "iu":
            raise ValueError(f"token ids must be integers, not {ids.dtype}")
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise ValueError(
                f"it holds ids from {ids.min()} to {ids.max()}, but vocab_size is {vocab_size}; "
                "give the vocab_size or the tokenizer that made them"
            )
        yield ids.astype(ID)


def _plain(path: Path) -> Iterator[str]:
    line = 1
    with open_text(path) as file:
        while piece := file.read(PIECE):
            piece += file.readline(PIECE)  # so as not to part a letter from its accent
            before, nul, _ = piece.partition("\0")
            line += before.count("\n")
            if nul:
                raise ValueError(f"line {line}: NUL character; the file is binary or mixes encodings")
            yield piece


def _shard(path: Path, suffix: str, vocab_size: int | None) -> Iterator[np.ndarray]:
    mapped = partial(np.load, path, mmap_mode="r") if suffix == ".npy" else _raw(path, vocab_size or 0)
    for start in range(0, mapped().size, PIECE):
        yield mapped().flat[start : start + PIECE]  # a map that stayed open would keep every page that it read


def _raw(path: Path, vocab_size: int) -> Callable[[], np.ndarray]:
    header = np.fromfile(path, "<i4", 256).tolist()
    if len(header) == 256 and header[0] in LLM_C:
        mapped = partial(np.memmap, path, LLM_C[header[0]], "r", 1024)
        if mapped().size != header[2]:
            raise ValueError(f"its header counts {header[2]} ids, but it holds {mapped().size}")
        return mapped
    mapped = partial(np.memmap, path, "<u2" if vocab_size <= 2**16 else "<u4", "r")
    head = mapped()[:OPENING]
    if len(head) > 16 and head.any() and not head[1::2].any():
        raise ValueError(f"every second id is 0, so they seem wider than {head.dtype}; save them with numpy.save")
    return mapped


def _content(record: object, field: str) -> str | np.ndarray:
    if not isinstance(record, dict):
        raise ValueError(f'expected an object like {{"{field}": "..."}}, got {reprlib.repr(record)}')
    field = _column(field, list(record))
    match record[field]:
        case None:
            return ""
        case str(text):
            if half := SURROGATE.search(text):
                raise ValueError(f"field {field!r} holds {half[0]!a}, half of a surrogate pair; remove it")
            return text
        case [] | [int(), *_] as ids:
            return np.array(ids)[np.array(record[MASK], bool)] if record.get(MASK) else np.array(ids)
    raise ValueError(
        f"field {field!r} is {reprlib.repr(record[field])}, neither a string nor a list of ids; "
        f"mend the record or set text_field to one of {list(record)}"
    )


def _column(field: str, fields: list[str]) -> str:
    if field in fields:
        return field
    if field == "text" and IDS in fields:
        return IDS
    raise ValueError(f"no field {field!r}; set text_field to one of {fields}")


def _opening(file: TextIO) -> str:
    opening = file.read(OPENING)
    file.seek(0)
    return opening.lstrip(BOM).lstrip()


def _holds_records(path: Path, suffix: str, field: str) -> bool:
    """Whether a file is JSON whose name does not say so. One object in a `.map` or the like is not records."""
    with open_text(path) as file:
        opening = _opening(file)
    return bool(JSON_OPENING.match(opening)) and (not suffix or f'"{field}"' in opening or "}\n{" in opening)


def _json(path: Path, field: str) -> Records:
    with open_text(path) as file:
        opening = _opening(file)
        if opening.startswith("[") or opening.partition("\n")[0].rstrip() == "{":
            yield from _json_values(file, "item" if opening.startswith("[") else "")
            return
        for number, line in enumerate(iter(partial(file.readline, RECORD), ""), 1):
            if line := line.lstrip(BOM).rstrip():
                try:
                    yield f"line {number}", json.loads(line, strict=False)
                except json.JSONDecodeError as error:
                    raise ValueError(f"line {number}: invalid JSON ({error.msg}: column {error.colno})") from error


def _json_values(file: TextIO, prefix: str) -> Records:
    """The items of an array, or objects that span lines."""
    import ijson

    utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
    try:
        yield from _numbered("record", ijson.items(utf8, prefix, multiple_values=True))
    except ijson.JSONError as error:
        raise ValueError(f"invalid JSON ({str(error).splitlines()[0]})") from error


def _delimited(path: Path, field: str, usual: str) -> Records:
    csv.field_size_limit(RECORD)
    with open_text(path) as file:
        skipped, delimiter, header = _header(file, field, usual)
        column = [name.strip().casefold() for name in header].index(field.casefold())
        rows = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for row in rows:
                if row == header or not "".join(row).strip():
                    continue
                if len(row) <= column or any(row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} cells and the header has {len(header)}")
                yield f"line {skipped + rows.line_num}", {field: row[column]}
        except csv.Error as error:
            raise ValueError(f"line {skipped + rows.line_num}: {error}; put each text in double quotes") from error


def _header(file: TextIO, field: str, usual: str) -> tuple[int, str, list[str]]:
    """Read up to the row that names `field`, and return its number, its delimiter and its cells.

    Titles may come first. They fill fewer cells than the header, so a row of data is not taken for it.
    """
    lines: list[str] = []
    for line in islice(iter(partial(file.readline, PIECE), ""), 10):
        lines.append(line)
        for delimiter in chain(usual, ",;\t|"):
            *titles, cells = (next(csv.reader([each], delimiter=delimiter, skipinitialspace=True)) for each in lines)
            count = [name.strip().casefold() for name in cells].count(field.casefold())
            if count > 1:
                raise ValueError(f"{count} columns are named {field!r}; rename all but one")
            if count and all(sum(map(bool, title)) < len(cells) for title in titles):
                return len(lines), delimiter, cells
    first = "".join(lines).strip().partition("\n")[0]
    raise ValueError(f"no column {field!r}; set text_field to a name in its header, {first[:200]!r}")


def _parquet(path: Path, field: str) -> Records:
    # Importing pyarrow takes longer than loading a cached corpus.
    import pyarrow.parquet

    # Without a buffer size pyarrow reads a whole row group, which may be the whole file.
    with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        columns = _columns(field, file.schema_arrow.names)
        yield from _rows(file.iter_batches(batch_size=128, columns=columns, use_threads=False))


def _arrow(path: Path, field: str) -> Records:
    import pyarrow

    with pyarrow.OSFile(str(path)) as file:
        # Feather is Arrow's file format; Hugging Face's `datasets` saves its stream format.
        if file.read_at(6, 0) == b"ARROW1":
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            reader = batches = pyarrow.ipc.open_stream(file)
        columns = _columns(field, reader.schema.names)
        yield from _rows(batch.select(columns) for batch in batches)


def _columns(field: str, fields: list[str]) -> list[str]:
    return [_column(field, fields), *({MASK} & {*fields})]


def _rows(batches: Iterable[Any]) -> Records:
    slices = (batch.slice(start, 128) for batch in batches for start in range(0, len(batch), 128))
    return _numbered("row", chain.from_iterable(each.to_pylist() for each in slices))


def _numbered(unit: str, records: Iterable[Any]) -> Records:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


SHARDS = (".bin", ".npy")
TABLES: dict[str, Callable[[Path, str], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
    **dict.fromkeys((".arrow", ".feather"), _arrow),
    ".csv": partial(_delimited, usual=","),
    ".tsv": partial(_delimited, usual="\t"),
}
