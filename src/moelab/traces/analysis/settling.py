"""How early in training the router makes the choices that it ends with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from moelab.traces.analysis.chunks import check_trace, chunks, first_choices, members
from moelab.traces.reading import Trace
from moelab.traces.rows import Rows


@dataclass(frozen=True, eq=False)
class Saturation:
    """Of L layers at S steps. A layer without rows has NaN.

    Attributes:
        steps: in rising order.
        overlap: [S, L] the share of the last step's choices that a step made too, for the same token.
        chance: [S, L] what uniformly random choices would give: k / E.
        shuffled: [S, L] what another token's choices would give. An uneven load raises it above `chance`.
    """

    steps: tuple[int, ...]
    overlap: Tensor
    chance: Tensor
    shuffled: Tensor


def saturation(*traces: Trace, top_1: bool = False) -> Saturation:
    """OLMoE's router saturation (section 5.1): the mean over tokens of |choices at a step ∩ final choices| / k.

    Every step must have run the same tokens in the same order. The steps may be spread over several `traces`.
    Choices are those before capacity; with `top_1`, the expert that served a token with the largest weight.
    """
    steps = _by_step(traces)
    last = max(steps)
    found = torch.from_numpy(np.array([_compare(own, steps[last], step, last, top_1) for step, own in steps.items()]))
    return Saturation(tuple(steps), *found.unbind(2))


def _by_step(traces: Sequence[Trace]) -> dict[int, Trace]:
    steps: dict[int, Trace] = {}
    for trace in traces:
        check_trace(trace)
        if [layer[1:] for layer in trace.layers] != [layer[1:] for layer in traces[0].layers]:
            raise ValueError(f"{traces[0].path} and {trace.path} differ in their layers or numbers of experts")
        for step in trace.steps:
            if next((own := trace.select(step=step)).batches(), None) is None:
                continue
            if step in steps:
                raise ValueError(f"step {step} is in both {steps[step].path} and {trace.path}")
            steps[step] = own
    if len(steps) < 2:
        raise ValueError(
            f"saturation needs two steps or more, got {list(steps)}; name them with recorder.label(step=...)"
        )
    return dict(sorted(steps.items()))


def _compare(early: Trace, final: Trace, step: int, last: int, top_1: bool) -> np.ndarray:
    """[L, 3]: overlap, chance and shuffled."""
    found = np.full((len(final.layers), 3), np.nan)
    for number, layer in enumerate(final.layers):
        size = layer.num_experts + (0 if top_1 else layer.identity_experts)
        common, by_chance, tokens, loads = 0, 0.0, 0, np.zeros((2, size))
        where = f"in layer {number}, steps {step} and {last}"
        for pair in _paired(early.select(layer=number), final.select(layer=number), where):
            then, now = (members(first_choices(rows) if top_1 else rows.chosen, size) for rows in pair)
            common += int(np.count_nonzero(then & now))
            by_chance += then.sum(1) @ now.sum(1) / size
            tokens += len(now)
            loads += then.sum(0), now.sum(0)
        if choices := loads[1].sum():
            found[number] = common / choices, by_chance / choices, loads[0] @ loads[1] / tokens / choices
    return found


def _paired(one: Trace, other: Trace, where: str) -> Iterator[tuple[Rows, Rows]]:
    """Rows of the same tokens, wherever the batches and parts of each were cut."""
    advice = "run one fixed batch at every step, and select only its rows"
    lefts, rights = ((rows for _, rows in chunks(trace)) for trace in (one, other))
    left, right = next(lefts, None), next(rights, None)
    while left and right:
        count = min(len(left), len(right))
        then, now = left[:count], right[:count]
        if min(then.token.min(), now.token.min()) < 0:
            raise ValueError(f"{where} cannot be matched without token ids; give them with recorder.label(tokens=...)")
        if len(odd := np.flatnonzero((then.token != now.token) | (then.position != now.position))):
            seen = " and ".join(f"id {rows.token[odd[0]]} at position {rows.position[odd[0]]}" for rows in (then, now))
            raise ValueError(f"{where} saw different tokens, {seen}; {advice}")
        yield then, now
        left, right = left[count:] or next(lefts, None), right[count:] or next(rights, None)
    if left or right:
        raise ValueError(f"{where} saw different numbers of tokens; {advice}")
