"""The probe of causality: whether later tokens change the routing of earlier ones in their sequence."""

from itertools import product

import torch

from moelab.gates.checker.findings import MODES, Violation, during
from moelab.gates.checker.records import REORDERED, difference, routes_of
from moelab.gates.checker.subject import Batch, Subject

# Sequences, their length, and the first position that changes. The cuts are odd, so that they fall inside
# any block of tokens. One long sequence can fill an expert's capacity, or a tile, by itself.
_CUTS = ((1, 512, 37), (1, 512, 171), (1, 512, 301), (1, 512, 467), (4, 64, 21), (4, 64, 45))
_SKEWS = (0.0, 0.9)


def causality(subject: Subject) -> str:
    found = {}
    for mode, training in MODES.items():
        with during(mode):
            found[mode] = _leak(subject, training)
    if any(found.values()):
        raise Violation("; ".join(f"{mode}: {leak or 'causal'}" for mode, leak in found.items()))
    return f"later tokens leave earlier routing alone, {' and '.join(MODES)}"


def _leak(subject: Subject, training: bool) -> str | None:
    """A change must show twice, since once it could be a near-tie that rounding turned."""
    first = None
    for (sequences, length, cut), skew in product(_CUTS, _SKEWS):
        batch = subject.batch(sequences, length, skew=skew)
        # Only one sequence changes: its later tokens may fairly precede the next sequence's first.
        start = subject.draw(sequences) * length
        position = torch.arange(sequences * length, device=subject.device).view(sequences, length) - start
        earlier, keep = slice(start, start + cut), (position < cut) | (position >= length)
        expected = routes_of(subject.route(subject.gate(training), batch), earlier)
        # A crowd that outbids an earlier token for its experts, and one that wants others.
        rival = Batch(3 * batch.x.flatten(0, 1)[start], batch.token_ids.flatten()[start])
        for later in (rival, subject.batch(sequences, length, skew=0.9)):
            actual = routes_of(subject.route(subject.gate(training), batch.where(keep, later)), earlier)
            if change := difference(expected, actual, REORDERED):
                if first:
                    return first
                first = f"after a change to later tokens, {change}"
                break
    return None
