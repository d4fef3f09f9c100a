"""Which run a record or a checkpoint belongs to."""

from pathlib import Path
from typing import Any

from moelab.lab.config import Config
from moelab.lab.corpus import Corpus


def identity(config: Config, corpus: Corpus) -> dict[str, Any]:
    """The keys of a run's record that say which run it is."""
    text = {"name": corpus.name, "fingerprint": corpus.fingerprint, "vocab_size": corpus.vocab_size}
    return {"config": config.to_json(), "gate_code": config.gate_code(), "corpus": text}


def require_same_run(path: Path, saved: dict[str, Any], run: dict[str, Any]) -> None:
    """`saved`, the record in `path`, must have the `identity` of `run`."""
    # Through Config, so that a field newer than the file takes its default.
    before = Config.from_json(saved["config"]).to_json() | {"corpus": saved["corpus"]["fingerprint"]}
    now = run["config"] | {"corpus": run["corpus"]["fingerprint"]}
    before["the gate's code"], now["the gate's code"] = saved.get("gate_code"), run["gate_code"]
    if changes := [f"{name} was {before[name]!r} and is {now[name]!r}" for name in now if before[name] != now[name]]:
        raise ValueError(f"{path} belongs to another run ({'; '.join(changes)}); choose another folder")
