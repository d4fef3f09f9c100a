"""Checkpoints that load under any sharding, and survive a kill. docs/formats.md describes the folder."""

import json
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import Optimizer

from moelab.gates.ranks import all_ranks
from moelab.parallel.exchange import gather_objects
from moelab.parallel.state import State
from moelab.storage import load_json, save_json

_KIND, _INDEX, _STATE = "sharded_checkpoint", "checkpoint.json", re.compile(r"state-[0-9a-f]{32}")
Result = TypeVar("Result")


def save_checkpoint(
    folder: str | Path, model: nn.Module, optimizer: Optimizer | None = None, extra: Mapping[str, Any] | None = None
) -> None:
    """Save `model`, its `optimizer` and the first rank's `extra`, which must be JSON, such as the step's number.

    All ranks call it, and see one `folder`. The checkpoint that was there is removed once the new one is whole.
    """
    folder, tensors = Path(folder), State(model, optimizer).saved()
    state = _on_first_rank(lambda: _prepare(folder, extra))
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _run(dcp.save, f"saving {folder}", tensors, checkpoint_id=state, planner=planner, no_dist=all_ranks() is None)
    _on_first_rank(lambda: _commit(state, extra))


def load_checkpoint(folder: str | Path, model: nn.Module, optimizer: Optimizer | None = None) -> dict[str, Any]:
    """Load what `save_checkpoint` saved, however either model is sharded, and return its `extra`.

    Names, shapes and the files' sizes are checked before anything changes. It unpickles, so trust the folder.
    """
    folder = Path(folder)
    index = _read_index(folder)
    state = folder / index["state"]
    for name, size in index["files"].items():
        if not (state / name).is_file() or (state / name).stat().st_size != size:
            raise ValueError(f"{folder} is damaged: {state / name} should hold {size} bytes")
    try:
        listed = dcp.FileSystemReader(state).read_metadata().state_dict_metadata
    except Exception as error:  # unpickling can raise anything
        raise ValueError(f"{folder} is damaged: its list of tensors cannot be read ({error!r})") from error

    def read(tensors: dict[str, Any]) -> None:
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        _run(dcp.load, f"loading {folder}", tensors, checkpoint_id=state, planner=planner, no_dist=True)

    State(model, optimizer).load(listed, read, folder)
    return index["extra"]


def _read_index(folder: Path) -> dict[str, Any]:
    if not (folder / _INDEX).is_file():
        raise FileNotFoundError(f"{folder} holds no checkpoint: it has no {_INDEX}")
    index = load_json(_KIND, folder / _INDEX)
    if not (_STATE.fullmatch(str(index.get("state"))) and all(type(index.get(k)) is dict for k in ("files", "extra"))):
        raise ValueError(f"{folder / _INDEX} is damaged: it must name a state folder, its files and the extra")
    return index


def _prepare(folder: Path, extra: Mapping[str, Any] | None) -> Path:
    try:
        json.dumps(dict(extra or {}), allow_nan=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"extra must be a mapping that JSON can hold: {error}") from error
    if (folder / _INDEX).exists():
        _read_index(folder)  # another program's file, or a later release's, is not ours to replace
    (state := folder / f"state-{uuid.uuid4().hex}").mkdir(parents=True)
    return state


def _commit(state: Path, extra: Mapping[str, Any] | None) -> None:
    written = {entry.relative_path for entry in dcp.FileSystemReader(state).read_metadata().storage_data.values()}
    if missing := sorted(name for name in written if not (state / name).exists()):
        raise OSError(f"the first rank does not see {missing[0]} in {state}; all ranks must share the folder")
    files = {path.name: path.stat().st_size for path in sorted(state.iterdir())}
    save_json(_KIND, {"state": state.name, "files": files, "extra": dict(extra or {})}, state.parent / _INDEX)
    for other in state.parent.iterdir():
        if other != state and _STATE.fullmatch(other.name):
            shutil.rmtree(other, ignore_errors=True)


def _on_first_rank(work: Callable[[], Result]) -> Result:
    """Every rank gets its result, or its error."""
    if all_ranks() is None:
        return work()
    outcome: Any = None
    if dist.get_rank() == 0:
        try:
            outcome = work()
        except (OSError, ValueError) as error:
            outcome = error
    if isinstance(outcome := gather_objects(outcome, None)[0], Exception):
        raise outcome
    return outcome


def _run(step: Callable[..., object], what: str, *args: Any, **options: Any) -> None:
    """torch's own error is no `Exception`, so it would pass most handlers."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            step(*args, **options)
    except dcp.CheckpointException as error:
        causes = "; ".join(f"{cause!r} on rank {rank}" for rank, (cause, _) in error.failures.items())
        raise OSError(f"{what} failed with {causes}") from error
