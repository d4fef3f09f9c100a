"""Each gate here has one of the faults that real gates ship with, and the row for that fault must fail."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from plain_gate import Plain
from torch import nn

from moelab import check_gate, gates
from moelab.gates.capacity import DropOverflow
from moelab.gates.counting import Counter
from moelab.gates.ids import places
from moelab.gates.properties import PROPERTIES

FAULTS = []


def caught_by(row, evidence, **options):
    def register(build):
        FAULTS.append(pytest.param(build, row, evidence, options, id=f"{row}-{build.__name__}"))
        return build

    return register


@caught_by("ids", "huge values: a finite token has a NaN or inf weight")
class UnshiftedSoftmax(Plain):
    def score(self, logits):
        return logits.exp() / logits.exp().sum(-1, keepdim=True)


@caught_by("ids", "ids [8] are outside [-1, 8)")
class SentinelOnNaN(Plain):
    def select(self, scores):
        is_best = scores == scores.amax(1, keepdim=True)
        return torch.where(is_best, torch.arange(8, device=scores.device), 8).amin(1, keepdim=True)


@caught_by("ids", "demand must be int64 [8]")
class FloatDemand(Plain):
    def forward(self, x, mask=None):
        routing = super().forward(x, mask)
        return replace(routing, demand=routing.demand.float())


@caught_by("ids", "an empty slot has a weight")
class DropsIdsOnly(Plain):
    def forward(self, x, mask=None):
        routing = super().forward(x, mask)
        return replace(routing, experts=routing.experts.masked_fill(routing.weights < 0.2, -1))


@caught_by("ids", "exceed max_routes")
class BoundForgetsK(Plain):
    def forward(self, x, mask=None):
        routing = super().forward(x, mask)
        return replace(routing, max_routes=len(routing.experts))


@caught_by("distinct", "huge values")
class ZeroesTheFirstChoice(Plain):
    def select(self, scores):
        first = scores.argmax(1, keepdim=True)
        return torch.cat([first, scores.scatter(1, first, 0).nan_to_num(1).argmax(1, keepdim=True)], 1)


class Capped(Plain):
    def __init__(self):
        super().__init__(top_k=1)

    def expert_capacity(self, num_tokens):
        return math.ceil(num_tokens / 8)

    def serve(self, chosen, real):
        return chosen.where(places(chosen.flatten())[:, None] < self.limit(real), -1)


@caught_by("capacity", "expert_capacity allows 25")
class OffByOne(Capped):
    def limit(self, real):
        return self.expert_capacity(int(real.sum())) + 1


@caught_by("capacity", "with padding")
class CapacityCountsPadding(Capped):
    def limit(self, real):
        return self.expert_capacity(len(real))


@caught_by("capacity", "capacity_factor=1 with top_k=1 allows 25", capacity_factor=1)
class CapacityNotDivided(Capped):
    expert_capacity = None

    def limit(self, real):
        return real.sum()


@caught_by("capacity", "its stage DropOverflow allows")
def refills_after_drops():
    class Refill(nn.Module):
        def forward(self, scores, ids):
            return ids.where(ids >= 0, scores.values.argmin(1, keepdim=True))

    gate = gates.create("topk", 8, 8, top_k=1)
    gate.capacity.extend([DropOverflow(1.0, top_k=1), Refill()])
    return gate


@caught_by("gradient", "rounding noise")
class RenormalisedTop1(Plain):
    def __init__(self):
        super().__init__(top_k=1)

    def weigh(self, picked):
        return picked / (picked.sum(1, keepdim=True) + 1e-6)


@caught_by("gradient", "gradient of weight is rounding noise")
class OnlyTheScaleLearns(Plain):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def weigh(self, picked):
        return self.scale * picked.detach()


@caught_by("padding", "a masked token has an id")
class IgnoresMask(Plain):
    def forward(self, x, mask=None):
        return super().forward(x)


@caught_by("padding", "with NaN in the padding")
class MasksByProduct(Plain):
    def clean(self, x, real):
        return x * real[..., None]


@caught_by("padding", "with padding added: loss 'balance'")
class MeanOverPadding(Plain):
    def mean(self, scores, real):
        return (scores * real).mean(0)


@caught_by("padding", "on all padding: loss 'balance' is not finite")
class DividesByZero(Plain):
    def mean(self, scores, real):
        return (scores * real).sum(0) / real.sum()


class Noisy(Plain):
    def score(self, logits):
        return (logits + self.training * torch.randn_like(logits)).softmax(-1)


@caught_by("padding", "in training, with padding added: the sum of loss 'balance' averages")
class NoisyMeanOverPadding(Noisy):
    def mean(self, scores, real):
        return (scores * real).mean(0) if self.training else super().mean(scores, real)


@caught_by("padding", "with padding added: state seen")
@caught_by("saving", "loaded between steps: state seen")
class CountsPadding(Plain):
    def __init__(self):
        super().__init__()
        self.seen = 0

    def count(self, demand, real):
        self.seen += self.training * len(real)


@caught_by("eval", "with another seed")
class NoiseInEval(Plain):
    def score(self, logits):
        return (logits + 0.01 * torch.randn_like(logits)).softmax(-1)


@caught_by("eval", "in training: the gate overwrites its x")
class JitterInPlace(Plain):
    def forward(self, x, mask=None):
        if self.training:
            x *= torch.empty_like(x).uniform_(0.99, 1.01)
        return super().forward(x, mask)


@caught_by("eval", "after a call in eval: state load")
@caught_by("recomputation", "use_reentrant=False): state load")
class CountsInForward(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(8, dtype=torch.int64))

    def count(self, demand, real):
        self.load += demand


@caught_by("recomputation", "use_reentrant=False): state counter.total has")
def doubling_that_a_sign_update_hides():
    gate = gates.create("topk", 8, 8, bias_rate=0.01)

    def count(gate, inputs, routing):
        gate.counter.total += gate.training * routing.demand

    gate.register_forward_hook(count)
    return gate


@caught_by("recomputation", "use_reentrant=True): state load")
class CountsOutsideAutograd(CountsInForward):
    def count(self, demand, real):
        self.load += demand * (self.training and not torch.is_grad_enabled())


@caught_by("accumulation", "in two micro-batches: state bias")
@caught_by("casting", "state bias goes from torch.float32 to torch.bfloat16")
class UpdatesEveryCall(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(8))

    def select(self, scores):
        return super().select(scores + self.bias)

    def count(self, demand, real):
        self.bias += self.training * 1e-6 * (demand.sum() - 8 * demand).sign()


@caught_by("accumulation", "state bias moves with every call")
class NoisyUpdatesEveryCall(UpdatesEveryCall, Noisy):
    pass


@caught_by("accumulation", "the first micro-batch changes the routing of the second")
class AnnealsByCall(Noisy):
    def __init__(self):
        super().__init__()
        self.temperature = 1.0

    def score(self, logits):
        self.temperature *= 0.999 if self.training else 1
        return super().score(logits / self.temperature)


@caught_by("accumulation", "in two micro-batches: state load")
class NoisyKeepsLastCount(CountsInForward, Noisy):
    def count(self, demand, real):
        self.load.copy_(demand)


@caught_by("saving", "loaded between steps")
def bias_not_persistent():
    gate = gates.create("topk", 8, 8, bias_rate=0.01)
    gate.register_buffer("balance_bias", gate.balance_bias, persistent=False)
    return gate


@caught_by("saving", "loaded in the middle of a step: state counter.total")
def counts_not_saved():
    class Forgetful(Counter):
        def set_extra_state(self, state):
            pass

    gate = gates.create("topk", 8, 8, bias_rate=0.01)
    gate.counter = Forgetful(8)
    return gate


@caught_by("casting", "the logits are torch.bfloat16")
class RoutesInItsOwnDtype(Plain):
    def project(self, x):
        return F.linear(x, self.weight)


@caught_by("casting", "against the same values in fp32: logits")
class UpcastsTooLate(Plain):
    def project(self, x):
        return F.linear(x, self.weight).float()


@caught_by("casting", "under autocast")
class ProjectsUnderAutocast(Plain):
    def forward(self, x, mask=None):
        real = x if mask is None else self.clean(x, mask)
        return super().forward(F.linear(real.float(), self.weight.float()).float(), mask)


@caught_by("causality", "in training: after a change to later tokens")
class SequenceContext(Plain):
    """The context starts switched off, so only perturbed parameters show it."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.zeros(()))

    def project(self, x):
        return super().project(x + self.mix * x.mean(1, keepdim=True))


@caught_by("causality", "in eval: causal")
class CentresInTraining(Plain):
    def select(self, scores):
        return super().select(scores - self.training * scores.mean(0))


@caught_by("causality", "in eval: after a change to later tokens")
class HashesTheNextToken(Plain):
    def forward(self, x, mask=None, *, token_ids):
        return super().forward(F.one_hot(token_ids.roll(-1, 1) % 8, 8).to(x.dtype), mask)


@caught_by("causality", "in training: after a change to later tokens")
def undeclared_second_choice_drops():
    gate = gates.create("topk", 8, 8, capacity_factor=2.0)
    gate.capacity[0].lacks = {}
    return gate


@pytest.mark.parametrize(("build", "row", "evidence", "options"), FAULTS)
def test_the_fault_is_caught(build, row, evidence, options, device):
    report = check_gate(build().to(device), dim=8, only=row, **options)
    assert (report[row].verdict, report[row].observed) == ("FAILED", True), report
    assert evidence in report[row].evidence
    assert not report.ok


class ExactlyCapped(Capped):
    def limit(self, real):
        return self.expert_capacity(int(real.sum()))


@pytest.mark.parametrize("build", [Noisy, ExactlyCapped])
def test_the_same_gates_pass_without_the_fault(build, device):
    report = check_gate(build().to(device), dim=8)
    assert report.ok, report


def test_every_property_has_a_planted_fault():
    assert {fault.values[1] for fault in FAULTS} == set(PROPERTIES)
