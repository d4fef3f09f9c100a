"""From bytes as people save them to clean text."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

BOM = "\ufeff"
OPENING = 4096
CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")


class NotTextError(ValueError):
    """A file is binary."""


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or UTF-32 file. Lines end with LF."""
    with path.open("rb") as file:
        head = file.peek()[:OPENING]
        encoding = json.detect_encoding(head)
        # Almost any bytes decode as UTF-16, token ids among them.
        if b"\0" in head and (encoding.startswith("utf-8") or CONTROL.search(head.decode(encoding, "ignore"))):
            raise NotTextError(f"it is binary or damaged, with a NUL at byte {head.index(0)}; save text as UTF-8")
        if head.startswith(b"%PDF-"):
            raise NotTextError("it is a PDF; export its text as UTF-8")
        with io.TextIOWrapper(file, encoding) as text:
            try:
                yield text
            except UnicodeDecodeError as error:
                offset = file.tell() - len(error.object) + error.start
                raise ValueError(
                    f"not valid {error.encoding.upper()} at byte {offset} ({error.reason}); save it as UTF-8, "
                    "for example with `iconv -f WINDOWS-1252 -t UTF-8` if that is its encoding"
                ) from error


def clean(pieces: Iterable[str]) -> Iterator[str]:
    """Drop byte-order marks, spaces at line ends, and blank lines before and after the text; end lines with LF.

    The text does not depend on where the pieces are cut. No yielded piece is empty.
    """
    spaces, started = "", False
    for piece in pieces:
        text = spaces + piece.replace(BOM, "")
        body = text.rstrip()
        spaces = text[len(body) :]
        if body:
            body = "\n".join(map(str.rstrip, body.replace("\r\n", "\n").replace("\r", "\n").split("\n")))
            yield body if started else body.lstrip("\n")
            started = True
