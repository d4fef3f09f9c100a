"""Rows of a trace as arrays, and their way to and from Arrow."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from moelab.traces.format import SCHEMA

_EMPTY_SLOT = {"experts": -1, "weights": 0, "chosen": -1}


@dataclass(frozen=True, eq=False)
class Rows:
    """N routing decisions, each of one layer for one real token. Integers are int64 and weights float32.

    Attributes:
        layer: [N] index into `Trace.layers`.
        rank: [N] the process that recorded it.
        call: [N] the number of the forward pass on that rank.
        step: [N] the user's label; -1 without one.
        phase: [N] "training", "prefill" or "decoding".
        domain: [N] the user's label; "" without one.
        sequence: [N] a number that no other sequence of the trace has.
        position: [N] the token's place in its sequence, not counting padding.
        token: [N] its id in the vocabulary; -1 if unknown.
        experts: [N, K] the ids that served it, in the router's order; -1 is an empty slot.
        weights: [N, K] their weights; 0 in an empty slot.
        chosen: [N, K] the ids before capacity, where an identity expert's is E or more. Its K is smaller
            if the gate adds routes.
        identity_weight: [N] the summed weight of its identity experts.
    """

    layer: np.ndarray
    rank: np.ndarray
    call: np.ndarray
    step: np.ndarray
    phase: np.ndarray
    domain: np.ndarray
    sequence: np.ndarray
    position: np.ndarray
    token: np.ndarray
    experts: np.ndarray
    weights: np.ndarray
    chosen: np.ndarray
    identity_weight: np.ndarray

    def __len__(self) -> int:
        return len(self.layer)

    def __getitem__(self, which: slice | np.ndarray) -> Self:
        return type(self)(**{name: column[which] for name, column in vars(self).items()})

    def tensors(self, device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """The columns by name, without `phase` and `domain`, which are text."""
        numbers = {name: column for name, column in vars(self).items() if column.dtype.kind != "U"}
        return {name: torch.from_numpy(np.ascontiguousarray(column)).to(device) for name, column in numbers.items()}


def from_arrow(tables: Sequence[pa.Table]) -> Rows:
    """K is that of the widest row. A null `chosen` stands for `experts`."""
    table = pa.concat_tables([SCHEMA.empty_table(), *tables])
    columns = {name: table[name].combine_chunks() for name in SCHEMA.names}
    chosen = columns["chosen"]
    same = chosen.null_count == len(chosen)
    columns["chosen"] = columns["experts"] if same else pc.coalesce(chosen, columns["experts"])
    arrays = {name: _padded(columns.pop(name), fill) for name, fill in _EMPTY_SLOT.items()}
    return Rows(**arrays, **{name: _array(column) for name, column in columns.items()})


def joined(batches: Iterable[Rows], count: int) -> Rows:
    """The `count` rows of `batches` in one. Each is copied to its place as it comes, so only one is held besides."""
    columns, start = {}, 0
    for name, empty in vars(from_arrow([])).items():
        columns[name] = np.zeros((count, *empty.shape[1:]), empty.dtype)
    for rows in batches:
        for name, part in vars(rows).items():
            column = columns[name].astype(np.promote_types(columns[name].dtype, part.dtype), copy=False)  # longer text
            if part.ndim == 2 and (more := part.shape[1] - column.shape[1]) > 0:
                column = np.pad(column, [(0, 0), (0, more)], constant_values=_EMPTY_SLOT[name])
            column[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
            columns[name] = column
        start += len(rows)
    return Rows(**columns)


def _array(column: pa.Array) -> np.ndarray:
    if pa.types.is_string(column.type):
        coded = column.dictionary_encode()
        return np.array(coded.dictionary.to_pylist(), dtype=str)[coded.indices.to_numpy()]
    return column.to_numpy().astype(np.int64 if pa.types.is_integer(column.type) else np.float32)


def _padded(lists: pa.ListArray, fill: int) -> np.ndarray:
    values, lengths = _array(lists.flatten()), lists.value_lengths().to_numpy()
    width = lengths.max(initial=0)
    if len(values) == len(lists) * width:
        return values.reshape(len(lists), width)
    slots = np.full((len(lists), width), fill, dtype=values.dtype)
    slots[np.arange(width) < lengths[:, None]] = values
    return slots
