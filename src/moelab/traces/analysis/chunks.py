"""A trace in pieces small enough to spread over all experts."""

from collections.abc import Iterator

import numpy as np

from moelab.traces.reading import Trace
from moelab.traces.rows import Rows

ROWS = 2**13


def check_trace(trace: Trace) -> None:
    if not isinstance(trace, Trace):
        raise TypeError(f"expected a Trace, such as moelab.traces.load(path) gives, got {trace!r}")


def check_rows(trace: Trace) -> None:
    check_trace(trace)
    if next(trace.batches(), None) is None:
        raise ValueError(f"the trace {trace.path} has no rows, or none that are selected")


def chunks(trace: Trace) -> Iterator[tuple[int, Rows]]:
    """(layer, rows)."""
    for rows in trace.batches():
        for start in range(0, len(rows), ROWS):
            yield int(rows.layer[0]), rows[start : start + ROWS]


def members(ids: np.ndarray, num_experts: int) -> np.ndarray:
    """Bool [N, E]: whether each row of `ids` [N, K] holds each expert."""
    table = np.zeros((len(ids), num_experts + 1), dtype=bool)
    np.put_along_axis(table, ids, True, axis=1)  # an empty slot's -1 is the spare column
    return table[:, :-1]


def first_choices(rows: Rows) -> np.ndarray:
    """[N, 1]: the expert that served each token with the largest weight, or -1."""
    slots = np.where(rows.experts < 0, -np.inf, rows.weights).argmax(1, keepdims=True)
    return np.take_along_axis(rows.experts, slots, axis=1)
