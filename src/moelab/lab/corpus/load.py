"""Finding a corpus's tokens in the cache, and preparing them once if they are not there."""

import hashlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import platformdirs
from filelock import FileLock

from moelab.lab.corpus import django, files, large, layout, tokens
from moelab.lab.corpus.split import Document
from moelab.lab.corpus.tokens import Corpus
from moelab.lab.corpus.vocabulary import Vocabulary

# Part of every cache key: raise it with any change that alters the tokens or their files.
RECIPE = 4
SMALL = "builtin:django"
BUILT_IN = {SMALL: django.read} | {source: partial(large.read, source) for source in large.CORPORA}
UNCUT = "builtin:django-uncut"  # the very tokens that version-1 checkpoints name, copies of held-out text included


def cache_dir() -> Path:
    """`$MOELAB_CACHE` if set, else the platform's cache folder for moelab."""
    return Path(os.environ.get("MOELAB_CACHE") or platformdirs.user_cache_dir("moelab")).expanduser()


def load_corpus(
    source: str | Path | None = None,
    *,
    vocab_size: int | None = None,
    text_field: str = "text",
    tokenizer: str | Path | None = None,
) -> Corpus:
    """Return the tokens of a file, a folder, `hf://datasets/...` or a built-in corpus, by default `builtin:django`.

    Text becomes UTF-8 bytes or, with a `vocab_size` above 256, a byte-level BPE learnt from the training split. A
    `tokenizer`, which is a Hugging Face name or a tokenizer.json, brings its own vocabulary in place of `vocab_size`.
    Token ids need one of the two. `text_field` names the key or column that holds the text. Many processes may call
    this at once.
    """
    if vocab_size is not None and not (isinstance(vocab_size, int) and 2 <= vocab_size <= 2**20):
        raise ValueError(f"vocab_size must be an integer up to {2**20}, and 256 or more for text, got {vocab_size!r}")
    if source == "":
        raise ValueError("the corpus path is empty: name a file or a folder")
    chosen = Vocabulary(vocab_size or 256) if tokenizer is None else Vocabulary.of(tokenizer)
    given = None if vocab_size is None and tokenizer is None else chosen.size
    cache, address = cache_dir().resolve(), str(source)
    if source is None or source in (SMALL, UNCUT):
        uncut = source == UNCUT
        name = f"{django.NAME}-uncut" if uncut else django.NAME
        return _cached(name, django.SHA256, lambda _: django.read(cache), chosen.for_text(), cache, keep_copies=uncut)
    if source in large.CORPORA:
        return _cached(*large.CORPORA[address], lambda _: large.read(address, cache), chosen.for_text(), cache)
    if address.startswith("hf:/"):
        name = address.partition("datasets/")[2].rstrip("/")
    else:
        path = Path(address).expanduser()
        if all((path / name).is_file() for name in ("manifest.json", "train.bin", "held_out.bin")):
            return _prepared(path, given)
        name = path.resolve().name if path.name in ("", "..") else path.name
    read = partial(layout.read, address, found := find_files(source, cache), text_field, given)
    return _cached(name, [text_field, *map(_version, found)], read, chosen, cache)


def find_files(source: str | Path, cache: Path) -> list[files.File]:
    """Those of a corpus that is not `BUILT_IN`."""
    address = str(source)
    if isinstance(source, str) and source.startswith("builtin:"):
        raise ValueError(f"the built-in corpora are {', '.join(BUILT_IN)}; got {source}")
    return files.download(address) if address.startswith("hf:/") else files.find(Path(source).expanduser(), cache)


def _prepared(folder: Path, vocab_size: int | None) -> Corpus:
    """The `folder` of another corpus, as it is."""
    if not (corpus := tokens.reopen(folder.absolute(), vocab_size)):
        raise ValueError(f"the tokens in {folder} do not match the checksum in its manifest.json; copy them again")
    if vocab_size not in (None, corpus.vocab_size):
        raise ValueError(f"the tokens in {folder} have a vocab_size of {corpus.vocab_size}, not {vocab_size}")
    return corpus


def _version(file: files.File) -> tuple[object, ...]:
    # Hashing the content would read the whole corpus on every load. ctime catches edits that restore mtime.
    stat = file.path.stat()
    return str(file.path.absolute()), str(file.name), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _cached(
    name: str,
    identity: object,
    read: Callable[[Path], Iterable[Document]],
    chosen: Vocabulary,
    cache: Path,
    *,
    keep_copies: bool = False,
) -> Corpus:
    folder = cache / "tokens" / hashlib.sha256(repr((RECIPE, name, identity, chosen)).encode()).hexdigest()[:24]
    if corpus := tokens.reopen(folder, chosen.size):
        return corpus
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        return tokens.reopen(folder, chosen.size) or tokens.prepare(name, folder, read, chosen, keep_copies=keep_copies)
