"""How moelab's time and memory grow with the batch, and how chunks bound the memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moelab.lab.bench import timing
from moelab.lab.bench.cases import Case, Inputs, cases
from moelab.lab.bench.passes import reference, results
from moelab.lab.bench.race import Entry, entered, raced
from moelab.lab.bench.records import Row, checked
from moelab.lab.bench.roster import OWN
from moelab.lab.devices import compute_dtype
from moelab.ops import fused_moe

CHUNKED = "moelab in chunks"
_SMALLEST = {"smoke": 2, "cpu": 32, "gpu": 16384}
_MULTIPLES = 10, 3, 1  # the largest first, so that the others fit in the memory that it frees
_CHECKED_TOKENS = 256


def growth_cases(profile: str, shapes: Iterable[str] | None = None) -> list[Case]:
    """Each at its smallest batch."""
    return [replace(case, large=True) for case in cases(profile, shapes, [_SMALLEST[profile]], contenders=[OWN])]


def _last(inputs: Inputs, tokens: int) -> Inputs:
    return inputs._replace(x=inputs.x[-tokens:], experts=inputs.experts[-tokens:], weights=inputs.weights[-tokens:])


def _by_token(found: list[Tensor]) -> list[Tensor]:
    """`results` without the gradients of w1 and w2."""
    return found[:2] + found[4:]


def growth_rows(case: Case, device: torch.device) -> Iterator[Row]:
    """At 1, 3 and 10 times the case's tokens. A chunk is a quarter of them.

    Every batch ends in the same tokens, which have its largest offsets. Only their rows are checked.
    """
    (inputs,), dy = replace(case, tokens=max(_MULTIPLES) * case.tokens).draw(device, compute_dtype(device))
    tail, chunk_tokens = min(case.tokens, _CHECKED_TOKENS), max(case.tokens // 4, 1)
    expected = _by_token(reference(_last(inputs, tail), dy[-tail:]))

    def entry(what: str, function: Callable[..., Tensor], tokens: int, training: bool) -> Iterator[Entry]:
        call = partial(results, function, _last(inputs, tokens), dy[-tokens:] if training else None)
        found, peak_mib = timing.with_peak(call) if device.type == "cuda" else (call(), None)
        tails = [each[-tail:] for each in _by_token(found)]
        error = checked(f"{what} on {case.shape} at {tokens} tokens", tails, expected[: len(tails)])
        row: Row = {"mode": "eager", "error": error}
        if peak_mib is not None:
            row |= {"peak_mib": peak_mib, "output_mib": found[0].nbytes / 2**20}
        del found, tails
        yield Entry(row, call, flops=replace(case, tokens=tokens).flops * (3 if training else 1))

    passes: dict[str, dict[str, Callable[..., Tensor]]] = {
        "forward": {OWN: fused_moe, CHUNKED: partial(fused_moe, chunk_tokens=chunk_tokens)},
        "training": {OWN: fused_moe},
    }
    for name, functions in passes.items():
        torch.cuda.empty_cache()
        entries: list[Entry] = []
        for contender, function in functions.items():
            for tokens in (multiple * case.tokens for multiple in _MULTIPLES):
                labels = {"pass": name, "contender": contender, "tokens": tokens}
                labels |= {"chunk_tokens": chunk_tokens} if contender == CHUNKED else {}
                entries += entered(labels, entry(contender, function, tokens, name == "training"))
        yield from raced(entries, case.seconds / 3, device, rounds=2)
