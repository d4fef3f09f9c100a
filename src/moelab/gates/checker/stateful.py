"""Probes of a gate's state: eval, recomputation, accumulation, saving and casting."""

import io
from dataclasses import replace
from itertools import product

import torch
from torch import nn

from moelab.gates.checker.findings import MODES, NotApplicable, during, require
from moelab.gates.checker.records import (
    REORDERED,
    REPEATED,
    Record,
    difference,
    require_same,
    routes_of,
    state_of,
    totals_of,
)
from moelab.gates.checker.subject import Batch, Subject, copy_of


def evaluation(subject: Subject) -> str:
    gate, batch = subject.trained(), subject.padded(subject.batch(skew=0.5))
    for (mode, training), given in product(MODES.items(), (batch, subject.batch())):
        with during(mode), torch.no_grad():
            passed = given.clone()
            subject.call(copy_of(gate).train(training), passed)
            for name, tensor in vars(passed).items():
                require(tensor is None or torch.equal(tensor, getattr(given, name)), f"the gate overwrites its {name}")
    idle, before = copy_of(gate.eval()), state_of(gate)
    with during("after a call in eval"):
        first = subject.backward(gate, batch, seed=1)
        require_same(before, state_of(gate), 0)
        require_same(subject.finish_step(copy_of(idle)), subject.finish_step(gate), 0)
    with during("in eval, with another seed"):
        require_same(first, subject.backward(idle, batch, seed=2), REPEATED)
    return "repeats whatever the seed, and changes neither its state nor its input"


def recomputation(subject: Subject) -> str:
    start, batches = subject.trained(), [subject.batch(skew=0.5) for _ in range(2)]

    def step(reentrant: bool | None) -> Record:
        gate = copy_of(start)
        records = [subject.backward(gate, batch, seed, reentrant=reentrant) for seed, batch in enumerate(batches)]
        return subject.finish_step(gate) | records[-1]

    expected = step(None)
    for reentrant in (False, True):
        with during(f"under checkpoint(use_reentrant={reentrant})"):
            require_same(expected, step(reentrant), REPEATED)
    return "both checkpoint modes leave the same counts, state and gradients"


def accumulation(subject: Subject) -> str:
    start = subject.trained()
    first, second = subject.batch(4, skew=0.5), subject.batch(2, skew=0.7)  # unequal, to expose a mean of means

    def step(*batches: Batch) -> tuple[list[Record], Record]:
        """Each batch's routes, and the state. A batch draws the same noise wherever it comes."""
        gate = copy_of(start)
        records = [subject.backward(gate, batch, seed=len(batch.x)) for batch in batches]
        return [{name: record[name] for name in ("ids", "weights")} for record in records], subject.finish_step(gate)

    ([routes], whole), (parts, split), (_, idle) = step(first + second), step(first, second), step()
    if not difference(idle, whole, 0) and not difference(idle, split, 0):
        raise NotApplicable("training changes no state")
    [second_alone], after_second = step(second)
    with during("the first micro-batch changes the routing of the second"):
        require_same(second_alone, parts[1], REPEATED)
    with during("in two micro-batches"):
        together = {name: torch.cat([part[name] for part in parts]) for name in routes}
        if not difference(routes, together, REORDERED) or not difference(whole, split, REPEATED):
            require_same(whole, split, REPEATED)
            return "micro-batches leave the counts and state of the whole batch"
        (_, after_first), (_, one_call), (_, two_calls) = step(first), step(first + first), step(first, first)
        for name, initial in state_of(start).items():
            # A count of tokens moves about as far in one call as in two, and an update per call twice as far.
            once, twice = ((state[name].double() - initial.double()).abs().sum() for state in (one_call, two_calls))
            require(not twice > 1.5 * once, f"{name} moves with every call, not once a step")
            added = after_first[name].double() + after_second[name].double() - initial.double()
            require_same({name: added.to(split[name].dtype)}, {name: split[name]}, REPEATED)
    return "routing depends on the batch or on noise; the counts of micro-batches add up, and nothing moves per call"


def saving(subject: Subject) -> str:
    gate = subject.trained()
    with during("loaded between steps"):
        _require_resumes(subject, gate)
    subject.backward(gate, subject.batch(skew=0.5))
    with during("loaded in the middle of a step"):
        _require_resumes(subject, gate)
    return "a copy that loads its state_dict, also mid-step, routes and steps the same"


def _require_resumes(subject: Subject, gate: nn.Module) -> None:
    file, loaded, batch = io.BytesIO(), copy_of(subject.given), subject.batch(skew=0.5)
    torch.save(gate.state_dict(), file)
    file.seek(0)
    loaded.load_state_dict(torch.load(file, weights_only=True))

    def resume(copy: nn.Module) -> Record:
        copy.zero_grad()  # gradients are not the gate's to save
        record = subject.backward(copy.train(), batch)
        record = subject.finish_step(copy) | record
        return record | {f"{name} in eval": v for name, v in routes_of(subject.route(copy.eval(), batch)).items()}

    require_same(resume(copy_of(gate)), resume(loaded), REPEATED)


def casting(subject: Subject) -> str:
    gate, batch = subject.trained(), subject.batch(skew=0.5)
    subject.backward(gate, batch)
    before = state_of(gate, parameters=False)
    for dtype in (torch.bfloat16, torch.float16):
        with during(f"cast to {dtype}"):
            cast = copy_of(gate).to(dtype)
            after = state_of(cast, parameters=False)
            for name, old in before.items():
                require(after[name].dtype == old.dtype, f"{name} goes from {old.dtype} to {after[name].dtype}")
            require_same(before, after, 0)
            _require_fp32(subject, cast, replace(batch, x=batch.x.to(dtype)), autocast=False)
    with during("under autocast"):
        _require_fp32(subject, gate.float(), replace(batch, x=batch.x.float()), autocast=True)
    return "state keeps its precision and routing is in fp32: in bf16, in fp16 and under autocast"


def _require_fp32(subject: Subject, gate: nn.Module, batch: Batch, *, autocast: bool) -> None:
    """A result of type fp32 is not enough: it must be what the same values give in fp32."""
    for mode, training in MODES.items():
        with during(mode):
            exact = subject.route(copy_of(gate).float().train(training), replace(batch, x=batch.x.float()))
            with torch.autocast(subject.device.type, torch.bfloat16, enabled=autocast):
                routing = subject.route(copy_of(gate).train(training), batch)
            for name, tensor in (("logits", routing.logits), ("weights", routing.weights)):
                require(tensor.dtype.itemsize >= 4, f"the {name} are {tensor.dtype}")
            expected, actual = (
                {"logits": each.logits.detach().cpu()} | routes_of(each) | totals_of(each) for each in (exact, routing)
            )
            with during("against the same values in fp32"):
                require_same(expected, actual, REPEATED)
