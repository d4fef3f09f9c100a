"""Files that survive a kill and say which format they are in."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Raise a version only together with a migration in `check_format`; docs/formats.md describes each.
VERSIONS = {"checkpoint": 1, "sharded_checkpoint": 1, "run": 1, "sweep": 1, "benchmark": 1, "claims": 1, "trace": 1}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block finishes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def stamp(kind: str, content: Mapping[str, Any]) -> dict[str, Any]:
    return {"format": f"moelab.{kind}", "version": VERSIONS[kind], **content}


def check_format(kind: str, content: Any, path: Path) -> dict[str, Any]:
    """Return `content`, read from `path`, if this release understands it as a `kind` file."""
    if not isinstance(content, dict) or content.get("format") != f"moelab.{kind}":
        raise ValueError(f"{path} is not a moelab {kind} file")
    if content.get("version") != VERSIONS[kind]:
        raise ValueError(
            f"{path} has {kind} format {content.get('version')}, but this moelab reads format "
            f"{VERSIONS[kind]}; upgrade moelab"
        )
    return content


def save_json(kind: str, content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Save `content` and return it as `load_json` will."""
    text = json.dumps(stamp(kind, content), allow_nan=False, separators=(",", ":"))
    with atomic(path) as scratch:
        scratch.write_text(text + "\n", encoding="utf-8")
    return json.loads(text)


def load_json(kind: str, path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    return check_format(kind, content, path)
