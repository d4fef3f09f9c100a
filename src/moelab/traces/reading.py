"""Opening a trace, and streaming its rows."""

import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from moelab.checks import check_choice, check_count
from moelab.traces.format import Layer
from moelab.traces.parts import Part, find_parts
from moelab.traces.rows import Rows, from_arrow

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


@dataclass(frozen=True, eq=False)
class Trace:
    """A recording on disk, or a selection from it. No rows are kept in memory.

    Attributes:
        path: its folder.
        layers: every layer's `name`, `num_experts` and `identity_experts`. A layer's number is its index here.
        complete: whether every rank that recorded reached the end of its block without an error.
    """

    path: Path
    layers: tuple[Layer, ...] = field(repr=False)
    complete: bool
    _parts: list[Part] = field(repr=False)
    _wanted: dict[str, list[Any]] = field(default_factory=dict, repr=False)

    @property
    def steps(self) -> tuple[int, ...]:
        """The steps that label rows of the whole trace, in rising order."""
        return self._labels("step")

    @property
    def domains(self) -> tuple[str, ...]:
        return self._labels("domain")

    @property
    def phases(self) -> tuple[str, ...]:
        return self._labels("phase")

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({part.rank for part in self._parts}))

    def select(
        self,
        *,
        layer: Numbers | Names = None,
        step: Numbers = None,
        phase: Names = None,
        domain: Names = None,
        call: Numbers = None,
        sequence: Numbers = None,
        rank: Numbers = None,
    ) -> Self:
        """The rows that have the given value, or one of the given values, in each column. A layer may be named."""
        columns = {"layer": layer, "step": step, "phase": phase, "domain": domain}
        wanted = dict(self._wanted)
        for name, given in {**columns, "call": call, "sequence": sequence, "rank": rank}.items():
            if given is not None:
                values = self._checked(name, given)
                wanted[name] = sorted(values.intersection(wanted.get(name, values)))
        return replace(self, _wanted=wanted)

    def batches(self) -> Iterator[Rows]:
        """The rows, at most a part's at a time. A batch is of one layer, and a layer's rows come as recorded."""
        return (from_arrow([table]) for table in self._tables())

    def read(self) -> Rows:
        """All of `batches` at once."""
        return from_arrow(list(self._tables()))

    def __len__(self) -> int:
        return sum(map(len, self._tables())) if self._wanted else sum(part.rows for part in self._parts)

    def _tables(self) -> Iterator[pa.Table]:
        return (table for part in self._parts for table in part.groups(self._wanted))

    def _labels(self, name: str) -> tuple[Any, ...]:
        return tuple(sorted({label for part in self._parts for label in part.labels[name]}))

    def _checked(self, name: str, given: Any) -> set[Any]:
        given = given.tolist() if hasattr(given, "tolist") else given
        values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if name == "layer":
            return {self._layer_number(value) for value in values}
        known = {"step": (*self.steps, -1), "phase": self.phases, "domain": (*self.domains, ""), "rank": self.ranks}
        for value in values:
            if name not in ("phase", "domain"):
                check_count(name, value, minimum=-1)
            if name in known:
                check_choice(name, value, known[name])
        return set(values)

    def _layer_number(self, layer: int | str) -> int:
        if isinstance(layer, str):
            names = [known.name for known in self.layers]
            check_choice("layer", layer, names)
            return names.index(layer)
        check_count("layer", layer, minimum=0, maximum=len(self.layers) - 1)
        return int(layer)


def load(path: str | os.PathLike[str]) -> Trace:
    """Open the trace in the folder `path`. One that was cut off opens up to its last whole part, with a warning."""
    folder = Path(path).expanduser().absolute()
    layers, parts, cuts = find_parts(folder)
    trace = Trace(folder, layers, not cuts, parts)
    if cuts:
        warnings.warn(f"the trace {folder} was cut off after {len(trace)} rows: {'; '.join(cuts)}", stacklevel=2)
    return trace
