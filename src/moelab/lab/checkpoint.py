"""Saving a run in progress, and taking it up again."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from moelab.lab.config import Config
from moelab.lab.step import Stepper
from moelab.storage import atomic, check_format, stamp


def save(path: Path, run: dict[str, Any], step: int, state: dict[str, Any]) -> None:
    with atomic(path) as scratch:
        torch.save(stamp("checkpoint", {"run": run, "step": step, **state}), scratch)


def load(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise ValueError(f"{path} is damaged or is not a moelab checkpoint; move it away to start again") from error
    return check_format("checkpoint", content, path)


def resume(path: Path, run: dict[str, Any], stepper: Stepper) -> int:
    """Put the checkpoint's state into `run` and `stepper`, and return the number of steps it has taken."""
    saved = load(path)
    # Through Config, so that a field newer than the checkpoint takes its default.
    before = Config.from_json(saved["run"]["config"]).to_json() | {"corpus": saved["run"]["corpus"]["fingerprint"]}
    now = run["config"] | {"corpus": run["corpus"]["fingerprint"]}
    before["the gate's code"], now["the gate's code"] = saved["run"].get("gate_code"), run["gate_code"]
    if changes := [f"{name} was {before[name]!r} and is {now[name]!r}" for name in now if before[name] != now[name]]:
        raise ValueError(f"{path} belongs to another run ({'; '.join(changes)}); choose another folder")
    made_by = saved["run"]["environment"]
    if changes := [
        name for name in ("code", "torch", "device", "backend") if made_by[name] != run["environment"][name]
    ]:
        warnings.warn(
            f"{path} was trained with another {' and '.join(changes)}; its steps are not repeated", stacklevel=3
        )
    if saved["step"] == stepper.config.steps:
        run["environment"] = made_by
    stepper.load(saved["model"], saved["optimizer"])
    run["history"], run["step_ms"] = saved["run"]["history"], saved["run"]["step_ms"]
    return saved["step"]
