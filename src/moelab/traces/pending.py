"""Decisions that wait on their device until there are enough for a part, and then become its rows."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from moelab.traces.calls import Choices, Visit
from moelab.traces.format import SCHEMA

_LEAST_ROUTES = 256  # what a few small tensors cost to keep, whatever they hold


class _Entry(NamedTuple):
    visit: Visit
    choices: Choices
    step: int
    sequences: np.ndarray
    domains: Sequence[str]


class Pending:
    """Adding never waits for the device. `routes` counts the slots that are held."""

    def __init__(self, rank: int) -> None:
        self.rank, self.routes = rank, 0
        self._entries: list[_Entry] = []
        self._lock = threading.Lock()

    def add(self, visit: Visit, choices: Choices, step: int, sequences: np.ndarray, domains: Sequence[str]) -> None:
        """`sequences` and `domains` are [B]. The choices are copied, as the model may write over them."""
        dtypes = (torch.int32, torch.float32, torch.int32, torch.float32)
        copies = (
            None if x is None else x.detach().to(dtype, copy=True) for x, dtype in zip(choices, dtypes, strict=True)
        )
        entry = _Entry(visit, Choices._make(copies), step, sequences, domains)
        with self._lock:
            self._entries.append(entry)
            self.routes += _routes(entry)

    def take(self, whole: int = 0) -> list[pa.Table]:
        """The rows of the real tokens, a table for each layer. The last call stays until it has `whole` layers."""
        with self._lock:
            entries = self._entries
            last = [entry for entry in entries if entry.visit.call == entries[-1].visit.call]
            self._entries = last if len(last) < whole else []
            self.routes = sum(map(_routes, self._entries))
            entries = entries[: len(entries) - len(self._entries)]
        for device in {entry.visit.device for entry in entries}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)  # the calls may have run on other streams
        layers = defaultdict(list)
        for entry in entries:
            layers[entry.visit.layer].append(entry)
        return [_table(own, self.rank) for _, own in sorted(layers.items())]


def _routes(entry: _Entry) -> int:
    return max(entry.choices.experts.numel(), _LEAST_ROUTES)


def _table(entries: list[_Entry], rank: int) -> pa.Table:
    visits, choices = [entry.visit for entry in entries], [entry.choices for entry in entries]
    sizes = np.array([len(choice.experts) for choice in choices])
    lengths = np.repeat([visit.batch.shape[1] for visit in visits], [visit.batch.shape[0] for visit in visits])
    real = _joined([visit.mask for visit in visits], sizes, True)
    kept = real & _joined([visit.batch.kept for visit in visits], sizes, True)
    entry_of, sequence_of = (
        np.repeat(np.arange(len(sizes)), sizes)[kept],
        np.repeat(np.arange(len(lengths)), lengths)[kept],
    )

    earlier = real.cumsum() - real  # the real tokens before each, in all sequences
    counted = earlier[kept] - earlier[(lengths.cumsum() - lengths)[sequence_of]]
    positions = _joined([visit.batch.positions for visit in visits], sizes, -1)[kept]
    columns = {
        "layer": np.full(len(entry_of), visits[0].layer),
        "rank": np.full(len(entry_of), rank),
        "call": np.array([visit.call for visit in visits])[entry_of],
        "step": np.array([entry.step for entry in entries])[entry_of],
        "phase": pa.array([visit.phase for visit in visits]).take(entry_of),
        "domain": pa.array([domain for entry in entries for domain in entry.domains], pa.string()).take(sequence_of),
        "sequence": np.concatenate([entry.sequences for entry in entries])[sequence_of],
        "position": np.where(positions < 0, counted, positions),
        "token": _joined([visit.tokens for visit in visits], sizes, -1)[kept],
        "experts": _lists([choice.experts for choice in choices], sizes, kept, np.int32),
        "weights": _lists([choice.weights for choice in choices], sizes, kept, np.float32),
        "chosen": _lists([choice.chosen for choice in choices], sizes, kept, np.int32),
        "identity_weight": _joined([choice.identity_weight for choice in choices], sizes, np.float32(0))[kept],
    }
    return pa.table(columns, schema=SCHEMA)


def _fetched(tensors: Sequence[Tensor | None]) -> np.ndarray:
    """The given tensors end to end, in one copy to the host."""
    flat = [tensor.flatten() for tensor in tensors if tensor is not None]
    return torch.cat([tensor.to(flat[0].device) for tensor in flat]).cpu().numpy() if flat else np.empty(0)


def _joined(tensors: Sequence[Tensor | None], sizes: np.ndarray, default: bool | int | np.float32) -> np.ndarray:
    """A value for each token, where a missing tensor's have the `default`."""
    values = np.full(sizes.sum(), default)
    values[np.repeat([tensor is not None for tensor in tensors], sizes)] = _fetched(tensors)
    return values


def _lists(tensors: Sequence[Tensor | None], sizes: np.ndarray, kept: np.ndarray, dtype: type) -> pa.ListArray:
    """A list for each kept token from tensors [T, K] of any K, and null for a missing tensor's."""
    widths = np.repeat([0 if tensor is None else tensor.shape[1] for tensor in tensors], sizes)
    missing = np.repeat([tensor is None for tensor in tensors], sizes)
    values = _fetched(tensors).astype(dtype, copy=False)[np.repeat(kept, widths)]
    offsets = pa.array(np.concatenate([[0], widths[kept].cumsum()]), pa.int32())
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(missing[kept]))
