"""Finding a corpus's tokens in the cache, and preparing them once if they are not there."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs
from filelock import FileLock

from moelab.lab.corpus import default, documents, tokens
from moelab.lab.corpus.split import Document

# Part of every cache key: raise it with any change that alters the tokens or their files.
RECIPE = 2


def cache_dir() -> Path:
    """`$MOELAB_CACHE` if set, else the platform's cache folder for moelab."""
    return Path(os.environ.get("MOELAB_CACHE") or platformdirs.user_cache_dir("moelab")).expanduser()


def load_corpus(source: str | Path | None = None, *, vocab_size: int = 256, text_field: str = "text") -> tokens.Corpus:
    """Return the tokens of a text, JSON Lines or Parquet file, a folder of them, or the default corpus.

    A `vocab_size` of 256 gives UTF-8 bytes; a larger one gives a byte-level BPE learnt from the training
    split. `text_field` names the key or column that holds the text. Many processes may call this at once.
    """
    if not isinstance(vocab_size, int) or not 256 <= vocab_size <= 2**20:
        raise ValueError(f"vocab_size must be an integer from 256 (raw bytes) to {2**20}, got {vocab_size!r}")
    if source == "":
        raise ValueError("the corpus path is empty: name a file or a folder")
    cache = cache_dir().resolve()
    if source is None:
        return _cached(default.NAME, default.SHA256, default.read(cache), vocab_size, cache)
    path = Path(source).expanduser()
    files = documents.find(path, exclude=cache)
    identity = [text_field, str(path.absolute()), *map(_version, files)]  # the domains depend on the path
    name = path.resolve().name if path.name in ("", "..") else path.name
    return _cached(name, identity, documents.read(path, files, text_field), vocab_size, cache)


def _version(path: Path) -> tuple[object, ...]:
    # Hashing the content would read the whole corpus on every load. ctime catches edits that restore mtime.
    stat = path.stat()
    return str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _cached(name: str, identity: object, unread: Iterator[Document], vocab_size: int, cache: Path) -> tokens.Corpus:
    key = hashlib.sha256(repr((RECIPE, identity, vocab_size)).encode()).hexdigest()[:24]
    folder = cache / "tokens" / key
    if corpus := tokens.reopen(name, vocab_size, folder):
        return corpus
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        return tokens.reopen(name, vocab_size, folder) or tokens.prepare(name, vocab_size, folder, unread)
