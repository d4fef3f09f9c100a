"""What all benchmarks share: rows that are checked and timed, and records that survive a kill."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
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
Row = dict[str, Any]
Measure = Callable[[Any, torch.device], Iterator[Row]]


def benchmark(
    cases: Sequence[Any],
    measure: Measure,
    *,
    device: str | torch.device = "cpu",
    folder: Path | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """The record of docs/formats.md: the rows of `measure(case, device)`, each with the fields of its dataclass.

    With a `folder`, each case is saved there with all its contenders, and reused while code and device are the same.
    """
    device, rows = find_device(device), []
    for case in tqdm(cases, unit="case", disable=not progress):
        path = folder and folder / f"{result_key([measure.__name__, asdict(case)], device)}.json"
        if path and path.exists():
            record = load_json("benchmark", path)
        else:
            record = _measure_case(case, measure, device)
            if path and not any("skipped" in row for row in record["rows"]):  # memory may be free next time
                save_json("benchmark", record, path)
        rows += record["rows"]
    return {"environment": describe(device), "rows": rows}


def _measure_case(case: Any, measure: Measure, device: torch.device) -> dict[str, Any]:
    sizes = {name: value for name, value in asdict(case).items() if name not in ("large", "seconds")}
    with selected(device):
        rows = list(within_memory(sizes, measure(case, device)))
        torch.cuda.empty_cache()
    return {"environment": describe(device), "rows": rows}


def within_memory(labels: Row, rows: Iterator[Row]) -> Iterator[Row]:
    """Label `rows`. Running out of memory is a result too."""
    try:
        yield from (labels | row for row in rows)
    except torch.OutOfMemoryError:
        yield labels | {"skipped": "out of memory"}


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
