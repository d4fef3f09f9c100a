"""What all benchmarks share: rows that are checked and timed, and records that survive a kill."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from moelab.lab.bench import timing
from moelab.lab.devices import find_device, selected
from moelab.lab.provenance import describe, result_key
from moelab.storage import load_json, save_json

TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
OUT_OF_MEMORY, UNIMPORTABLE = _CURABLE = "out of memory", "cannot be imported"  # a case with these is measured again
_UNRECORDED = "large", "seconds", "contenders", "loads", "also_eager"
Row = dict[str, Any]
Measure = Callable[[Any, torch.device], Iterator[Row]]
Prepare = Callable[[Sequence[Any], torch.device], None]


def benchmark(
    cases: Sequence[Any],
    measure: Measure,
    *,
    device: str | torch.device = "cpu",
    folder: Path | None = None,
    progress: bool = True,
    prepare: Prepare | None = None,
) -> dict[str, Any]:
    """The record of docs/formats.md: the rows of `measure(case, device)`, each with the fields of its dataclass.

    With a `folder`, each case is saved there with all its contenders, and reused while code and device are the same.
    `prepare` is first called with the cases that are left to measure, and the device.
    """
    device, rows = find_device(device), []
    paths = [folder and folder / f"{result_key([measure.__name__, repr(case)], device)}.json" for case in cases]
    if prepare:
        prepare([case for case, path in zip(cases, paths, strict=True) if not (path and path.exists())], device)
    for case, path in zip(tqdm(cases, unit="case", disable=not progress), paths, strict=True):
        if path and path.exists():
            record = load_json("benchmark", path)
        else:
            record = _measure_case(case, measure, device)
            if path and not any(row.get("skipped", "").startswith(_CURABLE) for row in record["rows"]):
                save_json("benchmark", record, path)
        rows += record["rows"]
    return {"environment": describe(device), "rows": rows}


def _measure_case(case: Any, measure: Measure, device: torch.device) -> dict[str, Any]:
    sizes = {field.name: getattr(case, field.name) for field in fields(case) if field.name not in _UNRECORDED}
    with selected(device):
        rows = list(within_memory(sizes, measure(case, device)))
        torch.cuda.empty_cache()
    return {"environment": describe(device), "rows": rows}


def within_memory(labels: Row, rows: Iterator[Row]) -> Iterator[Row]:
    """Label `rows`. Running out of memory is a result too."""
    try:
        yield from (labels | row for row in rows)
    except torch.OutOfMemoryError:
        yield labels | {"skipped": OUT_OF_MEMORY}


def checked(what: str, actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float | None = None) -> float:
    """The largest relative L2 error. One above `tolerance`, by default that of the dtype, raises."""
    errors = [((a - e).square_().sum() / e.square().sum()).sqrt().item() for a, e in zip(actual, expected, strict=True)]
    if not all(error <= (tolerance or TOLERANCE[actual[0].dtype]) for error in errors):
        raise ArithmeticError(f"{what} is wrong: relative errors {errors}")
    return max(errors)


def timed(call: timing.Call, seconds: float, device: torch.device, *, calls: int = 1, flops: int = 0) -> Row:
    """The time of one of the `calls` that `call` makes, and its speed if it does `flops`."""
    low, ms, high = timing.quantiles(call, seconds, device) / calls
    return {"ms": ms, "ms_p10": low, "ms_p90": high} | ({"tflops": flops / ms / 1e9} if flops else {})
