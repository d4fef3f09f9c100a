"""torch's distributed checkpoints, read without running code from them and checked against their own checksums."""

import io
import pickle
import sys
import warnings
from collections.abc import Callable, Collection
from pathlib import Path, PurePath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as described
from torch.futures import Future

from moelab.gates.ranks import all_ranks
from moelab.storage import checksummed, is_whole

METADATA = ".metadata"
_FLAT = {"flatten_state_dict": False, "flatten_sharded_tensors": False}
_HARMLESS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *(
        (described.__name__, name)
        for name, kind in vars(described).items()
        if getattr(kind, "__module__", "") == described.__name__ and isinstance(kind, type)
    ),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return PurePath
        if (module, name) in _HARMLESS or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint needs")


class Archive(dcp.FileSystemReader):
    """What `write` left in `folder`, whose data must all be in the files `names`."""

    def __init__(self, folder: Path, names: Collection[str]) -> None:
        super().__init__(folder)
        self.folder, self.only_checking = folder, False
        try:
            self.metadata = _Unpickler(io.BytesIO((folder / METADATA).read_bytes())).load()
            self.listed = dict(self.metadata.state_dict_metadata)
            missing = {piece.relative_path for piece in self.metadata.storage_data.values()} - set(names)
        except Exception as error:  # unpickling can raise anything
            raise ValueError(f"{folder / METADATA} is damaged: its list of tensors cannot be read ({error})") from error
        if missing:
            raise ValueError(f"{folder} lacks {min(missing)}; all ranks must share the folder")

    def read(self, tensors: dict[str, Any], *, only_checking: bool = False) -> None:
        """Fill `tensors` in place, or only check this rank's pieces of them."""
        self.only_checking = only_checking
        _run(dcp.load, tensors, storage_reader=self, planner=_Planner(**_FLAT), no_dist=True)

    def read_metadata(self, *args: Any, **kwargs: Any) -> described.Metadata:
        return self.metadata

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items if self.only_checking else ():
            piece = self.storage_data[item.storage_index]
            with (path := self.folder / piece.relative_path).open("rb") as file:
                file.seek(piece.offset)
                if not is_whole(io.BytesIO(file.read(piece.length))):
                    raise ValueError(f"{path} is damaged: {item.storage_index.fqn} does not match its checksum")
        return super().read_data(dcp.LoadPlan([]) if self.only_checking else plan, planner)


class _Planner(dcp.DefaultLoadPlanner):
    def load_bytes(self, read_item: dcp.ReadItem, value: io.BytesIO) -> None:
        """A schedule may have left numpy's numbers among the settings."""
        numbers: list[Any] = []
        if numpy := sys.modules.get("numpy"):
            numbers = [numpy.float64(0).__reduce__()[0], numpy.dtype, *(type(numpy.dtype(code)) for code in "?ilefd")]
        with torch.serialization.safe_globals(numbers):
            self.state_dict[read_item.dest_index.fqn] = torch.load(value, weights_only=True)


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # `torch.save` hides a full disk behind a complaint about its position
            cause = error.__context__
            raise (
                OSError(cause.errno, cause.strerror, str(self.path)) if isinstance(cause, OSError) else error
            ) from None


def write(folder: Path, tensors: dict[str, Any]) -> None:
    """A collective."""
    with checksummed():
        planner = dcp.DefaultSavePlanner(**_FLAT)
        _run(dcp.save, tensors, storage_writer=_Writer(folder), planner=planner, no_dist=all_ranks() is None)


def _run(step: Callable[..., object], *args: Any, **options: Any) -> None:
    """torch's own error is no `Exception`, so it would pass most handlers."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            step(*args, **options)
    except dcp.CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if isinstance(cause, ValueError):
            raise cause from None
        folder = (options.get("storage_writer") or options["storage_reader"]).path
        raise OSError(
            f"{'saving' if step is dcp.save else 'loading'} {folder} failed on rank {rank}: {cause}"
        ) from error
