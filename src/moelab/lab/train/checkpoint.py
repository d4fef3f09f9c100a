"""Saving a run in progress, and taking it up again."""

import io
import pickle
import warnings
from pathlib import Path
from typing import Any

import torch

from moelab.lab.identity import require_same_run
from moelab.lab.train.step import Stepper
from moelab.storage import atomic, check_format, checksummed, is_whole, stamp


def save(path: Path, run: dict[str, Any], step: int, state: dict[str, Any]) -> None:
    content = io.BytesIO()  # writing to a file, `torch.save` would hide why it failed
    with checksummed():
        torch.save(stamp("checkpoint", {"run": run, "step": step, **state}), content)
    with atomic(path) as scratch:
        scratch.write_bytes(content.getbuffer())


def load(path: Path) -> dict[str, Any]:
    refusal = ValueError(f"{path} is damaged or is not a moelab checkpoint; move it away to start again")
    with path.open("rb") as file:
        if not is_whole(file):
            raise refusal
        file.seek(0)
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
            raise refusal from error
    return check_format("checkpoint", content, path)


def resume(path: Path, run: dict[str, Any], stepper: Stepper) -> int:
    """Put the checkpoint's state into `run` and `stepper`, and return the number of steps it has taken."""
    saved = load(path)
    require_same_run(path, saved["run"], run)
    made_by = saved["run"]["environment"]
    compared = ("code", "torch", "device", "backend", "switches")
    if changes := [name for name in compared if name in made_by and made_by[name] != run["environment"][name]]:
        warnings.warn(
            f"{path} was trained with another {' and '.join(changes)}; its steps are not repeated", stacklevel=3
        )
    if saved["step"] == stepper.config.steps:
        run["environment"] = made_by
    stepper.load(saved["model"], saved["optimizer"])
    run["history"], run["step_ms"] = saved["run"]["history"], saved["run"]["step_ms"]
    return saved["step"]
