"""The checker's result, and its table."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from moelab.checks import check_choice

_EVIDENCE_WIDTH = 88


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "FAILED"
    LACKS = "lacks"
    NOT_APPLICABLE = "not applicable"


@dataclass(frozen=True)
class Row:
    """One property. `observed` says whether the probe saw it broken, whatever the gate declares."""

    name: str
    verdict: Verdict
    evidence: str
    observed: bool = False


@dataclass(frozen=True, repr=False)
class Report:
    """A `Row` for each property, by name or in turn. It prints as a table."""

    rows: tuple[Row, ...]

    @property
    def ok(self) -> bool:
        """Whether no row failed. A declared lack is no failure."""
        return all(row.verdict != Verdict.FAILED for row in self)

    def __bool__(self) -> bool:
        return self.ok  # or `assert check_gate(gate)` could never fail

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, name: str) -> Row:
        rows = {row.name: row for row in self}
        check_choice("the property", name, rows)
        return rows[name]

    def __repr__(self) -> str:
        table = [("property", "verdict", "evidence"), *((row.name, row.verdict, row.evidence) for row in self)]
        name_width, verdict_width = (max(len(cells[column]) for cells in table) for column in (0, 1))
        lines = []
        for name, verdict, evidence in table:
            left = f"{name:{name_width}}  {verdict:{verdict_width}}  "
            lines.append(left + ("\n" + " " * len(left)).join(textwrap.wrap(evidence, _EVIDENCE_WIDTH)))
        failed = [row.name for row in self if row.verdict == Verdict.FAILED]
        return "\n".join([*lines, "", f"FAILED: {', '.join(failed)}" if failed else "ok"])
