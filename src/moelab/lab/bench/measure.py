"""Checking each contender, then timing it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from moelab.lab.bench import timing
from moelab.lab.bench.cases import Case, Inputs
from moelab.lab.bench.contenders import Contender, ceiling_factors, contenders, loop
from moelab.lab.devices import compute_dtype, find_device, selected
from moelab.lab.provenance import describe, result_key
from moelab.lab.storage import load_json, save_json

TOLERANCE = {torch.bfloat16: 1e-2, torch.float32: 1e-4}
Row = dict[str, Any]


def benchmark(
    cases: Sequence[Case], *, device: str | torch.device = "cpu", folder: Path | None = None, progress: bool = True
) -> dict[str, Any]:
    """Measure `cases` and return the record of docs/formats.md. A wrong output raises.

    With a `folder`, each case is saved there with all its contenders, and reused while code and device are the same.
    """
    device, rows = find_device(device), []
    for case in tqdm(cases, unit="case", disable=not progress):
        path = folder and folder / f"{result_key(asdict(case), device)}.json"
        if path and path.exists():
            record = load_json("benchmark", path)
        else:
            record = _measure_case(case, device)
            if path and not any("skipped" in row for row in record["rows"]):  # memory may be free next time
                save_json("benchmark", record, path)
        rows += record["rows"]
    return {"environment": describe(device), "rows": rows}


def _measure_case(case: Case, device: torch.device) -> dict[str, Any]:
    sizes = {name: value for name, value in asdict(case).items() if name not in ("large", "seconds")}
    with selected(device):
        rows = list(_within_memory({}, _rows(case, device)))
        torch.cuda.empty_cache()
    return {"environment": describe(device), "rows": [sizes | row for row in rows]}


def _within_memory(labels: Row, rows: Iterator[Row]) -> Iterator[Row]:
    """Label `rows`. Running out of memory is a result too."""
    try:
        yield from (labels | row for row in rows)
    except torch.OutOfMemoryError:
        yield labels | {"skipped": "out of memory"}


def _rows(case: Case, device: torch.device) -> Iterator[Row]:
    dtype = compute_dtype(device)
    batches, dy = case.draw(device, dtype)
    for name, grad in {"forward": None, **({"training": dy} if case.large else {})}.items():
        exact = Inputs(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in batches[0]))
        expected = _results(loop, exact, None if grad is None else grad.float())
        del exact
        for contender, entry in contenders(device, dtype).items():
            rows = _contender_rows(case, contender, entry, batches, grad, expected)
            yield from _within_memory({"pass": name, "contender": contender}, rows)
        del expected
        if case.tokens * case.top_k >= 16 * case.num_experts:
            rows = _ceiling_rows(case, batches[0], grad is not None)
            yield from _within_memory({"pass": name, "contender": "bmm ceiling"}, rows)
    if device.type == "cuda" and not case.large:
        hit = sum(len(batch.experts.unique()) for batch in batches) / len(batches)
        ms = hit * (batches[0].w1[0].nbytes + batches[0].w2[0].nbytes) / timing.read_bandwidth(device)
        yield {"pass": "forward", "contender": "weight-bytes floor", "mode": "modelled", "ms": ms}


def _leaves(inputs: Inputs) -> Inputs:
    return Inputs(*(tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs))


def _gradients(y: Tensor, leaves: Inputs, dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], dy)


def _results(function: Callable[..., Tensor], inputs: Inputs, dy: Tensor | None) -> list[Tensor]:
    """The output and, given `dy`, all four gradients."""
    if dy is None:
        return [function(*inputs)]
    leaves = _leaves(inputs)
    y = function(*leaves)
    return [y.detach(), *_gradients(y, leaves, dy)]


def _checked(name: str, case: Case, actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative L2 error."""
    errors = [((a - e).square_().sum() / e.square().sum()).sqrt().item() for a, e in zip(actual, expected, strict=True)]
    if not all(error <= TOLERANCE[actual[0].dtype] for error in errors):
        raise ArithmeticError(f"{name} is wrong on {case.shape} at {case.tokens} tokens: relative errors {errors}")
    return max(errors)


def _timed(case: Case, call: timing.Call, calls: int, training: bool, device: torch.device) -> Row:
    low, ms, high = timing.quantiles(call, case.seconds if case.large else case.seconds / 6, device) / calls
    return {"ms": ms, "ms_p10": low, "ms_p90": high, "tflops": case.flops * (3 if training else 1) / ms / 1e9}


def _contender_rows(
    case: Case, name: str, contender: Contender, batches: list[Inputs], dy: Tensor | None, expected: list[Tensor]
) -> Iterator[Row]:
    device = batches[0].x.device
    row: Row = {"error": _checked(name, case, _results(contender.function, batches[0], dy), expected)}
    if dy is not None and device.type == "cuda":
        leaves = _leaves(batches[0])
        row |= timing.training_memory(lambda: contender.function(*leaves), lambda y: _gradients(y, leaves, dy))

    def call() -> list[Tensor]:
        for batch in batches[1:]:
            _results(contender.function, batch, dy)
        return _results(contender.function, batches[0], dy)

    yield row | {"mode": "eager"} | _timed(case, call, len(batches), dy is not None, device)
    if contender.capturable and not case.large:
        replay, outputs = timing.captured(call)
        replay()
        row = {"error": _checked(f"{name} in a graph", case, outputs, expected), "mode": "graph"}
        yield row | _timed(case, replay, len(batches), False, device)


def _ceiling_rows(case: Case, inputs: Inputs, training: bool) -> Iterator[Row]:
    factors, device = ceiling_factors(inputs, training), inputs.x.device
    last_expert = [torch.bmm(left, right)[-1].clone() for left, right in factors]
    error = _checked("bmm", case, last_expert, [left[-1].float() @ right[-1].float() for left, right in factors])

    def call() -> None:
        for left, right in factors:
            torch.bmm(left, right)

    graph = device.type == "cuda" and not case.large
    timed = _timed(case, timing.captured(call)[0] if graph else call, 1, training, device)
    yield {"error": error, "mode": "graph" if graph else "eager"} | timed
