"""The probe of padding: neither what it holds nor that it is there may matter."""

from dataclasses import replace

import torch

from moelab.gates.checker.findings import MODES, Violation, during, require
from moelab.gates.checker.randomness import random_state
from moelab.gates.checker.records import REORDERED, Record, require_same, state_of
from moelab.gates.checker.subject import Batch, Subject

_TRIALS = 3
_DRAWS = 6
_SPREADS = 8  # Student's t of 14 with 10 degrees of freedom: chance exceeds it less than once in 10^7


def padding(subject: Subject) -> str:
    noisy = []
    for mode, training in MODES.items():
        with during(mode):
            batch = subject.padded(subject.batch(skew=0.5))
            _require_unrouted(subject, training, batch)
            _require_content_ignored(subject, training, batch)
            with during("with padding added"):
                if _draws_noise(subject, training, batch):
                    noisy.append(mode)
                    _require_same_on_average(subject, training)
                else:
                    _require_presence_ignored(subject, training)
    caveat = f" ({' and '.join(noisy)} the gate is random, so presence is tested on averages)" if noisy else ""
    return f"neither its content nor its presence changes routing, losses, gradients or state{caveat}"


def _step(subject: Subject, training: bool, batch: Batch) -> Record:
    gate = subject.gate(training)
    return subject.backward(gate, batch) | subject.finish_step(gate)


def _require_unrouted(subject: Subject, training: bool, batch: Batch) -> None:
    routing = subject.route(subject.gate(training), batch)
    masked = ~batch.real
    require((routing.experts.cpu()[masked] == -1).all(), "a masked token has an id other than -1")
    for weights in (routing.weights, routing.identity_weight):
        require(weights is None or (weights.cpu()[masked] == 0).all(), "a masked token has a weight other than 0")
    with during("on all padding"):
        nothing = replace(batch, mask=torch.zeros_like(batch.token_ids, dtype=torch.bool))
        routing = subject.route(subject.gate(training), nothing)
        require(not routing.demand.any(), f"demand counts {int(routing.demand.sum())} routes")
        for name, loss in routing.losses.items():
            require(loss.isfinite().all(), f"loss {name!r} is not finite")


def _require_content_ignored(subject: Subject, training: bool, batch: Batch) -> None:
    assert batch.mask is not None
    expected, other = _step(subject, training, batch), subject.batch(*batch.mask.shape, skew=1)
    for name, filler in {"other values": other, "NaN": replace(other, x=other.x * torch.nan)}.items():
        with during(f"with {name} in the padding"):
            require_same(expected, _step(subject, training, batch.where(batch.mask, filler)), REORDERED)


def _draws_noise(subject: Subject, training: bool, batch: Batch) -> bool:
    before = random_state(subject.device)
    subject.call(subject.gate(training), batch.clone())
    return random_state(subject.device) != before


def _require_presence_ignored(subject: Subject, training: bool) -> None:
    """Another shape rounds differently, which can turn a near-tie. That does not happen on batch after batch."""
    for trial in range(1, _TRIALS + 1):
        batch = subject.batch(skew=0.5)
        try:
            return require_same(
                _step(subject, training, batch), _step(subject, training, subject.padded(batch)), REORDERED
            )
        except Violation:
            if trial == _TRIALS:
                raise


def _require_same_on_average(subject: Subject, training: bool) -> None:
    """Padding changes which noise a token gets, so totals are compared, against their spread over draws."""

    def totals(batch: Batch) -> Record:
        gate = subject.gate(training)
        record = subject.backward(gate, batch, subject.draw())
        kept = {name: value for name, value in record.items() if "gradient" not in name}
        return {name: value.double().sum() for name, value in (kept | state_of(gate, parameters=False)).items()}

    batch = subject.batch(skew=0.5)
    runs = [[totals(given) for _ in range(_DRAWS)] for given in (batch, subject.padded(batch))]
    for name in runs[0][0]:
        samples = torch.tensor([[float(run[name]) for run in side] for side in runs], dtype=torch.float64)
        (bare, padded), spread = samples.mean(1).tolist(), float(samples.var(1).mean().sqrt())
        # One part in a hundred covers a rare event that the draws of one side never met.
        if abs(padded - bare) > _SPREADS * spread + 0.01 * abs(bare) + REORDERED:
            raise Violation(f"the sum of {name} averages {padded:.4g} instead of {bare:.4g}")
