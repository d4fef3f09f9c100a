"""The small corpus: prose, code and translations from Django's source distribution (BSD licence)."""

import hashlib
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from moelab.lab.corpus.pinned import fetch
from moelab.lab.corpus.split import HELD_OUT_SHARE, Document
from moelab.lab.corpus.text import clean

NAME = "Django-5.2"
SHA256 = "1a47f7a7a3d43ce64570d350e008d2949abe8c7e21737b351b6a1611277c6d89"
DOMAINS = {
    "prose": r"docs/.*\.txt",
    "python": r".*\.py",
    "translations": r"django/.*\.po",
    # Less what is minified or generated: select2's translations and xregexp's Unicode tables.
    "javascript": r"(?!.*(\.min\.js|/select2/i18n/|/xregexp/)).*\.js",
}
# Paths that differ only in these parts are near-duplicates: one file in many languages, and release notes,
# which repeat a fix for every supported version.
VARYING = re.compile(r"(?<=/locale/)[^/]+(?=/)|(?<=^docs/releases/).*")


def read(cache: Path) -> Iterator[Document]:
    """Yield the files in a fixed shuffled order, with a share of every domain held out."""
    [archive] = fetch({f"{NAME}.tar.gz": SHA256}, cache)
    files = sorted(_files(archive), key=lambda file: _shuffled(file[0]))
    families: dict[str, Counter[str]] = {domain: Counter() for domain in DOMAINS}
    for path, domain, text in files:
        families[domain][VARYING.sub("*", path)] += len(text.encode())
    held_out = {family for sizes in families.values() for family in _hold_out(sizes)}
    for path, domain, text in files:
        yield Document([text], VARYING.sub("*", path) in held_out, domain)


def _files(archive: Path) -> Iterator[tuple[str, str, str]]:
    """Yield (path, domain, text), once for each distinct text."""
    seen = {""}
    with tarfile.open(archive) as tar:
        for member in tar:
            path = member.name.partition("/")[2]
            domain = next((name for name, pattern in DOMAINS.items() if re.fullmatch(pattern, path)), None)
            if domain and (file := tar.extractfile(member)):
                # Without blank lines: stored checkpoints and published runs name these very tokens.
                text = re.sub(r"\n+", "\n", "".join(clean([file.read().decode()])))
                if text not in seen:
                    seen.add(text)
                    yield path, domain, text


def _hold_out(sizes: Counter[str]) -> Iterator[str]:
    """Yield families of near-duplicates, in shuffled order, as long as they fit the held-out share."""
    room = HELD_OUT_SHARE * sizes.total()
    for family in sorted(sizes, key=_shuffled):
        if sizes[family] <= room:
            room -= sizes[family]
            yield family


def _shuffled(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()
