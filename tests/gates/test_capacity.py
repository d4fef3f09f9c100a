import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moelab import gates
from moelab.gates.capacity import DropOverflow


def repeated(probabilities, tokens, device):
    return torch.tensor(probabilities, device=device).log().expand(tokens, -1)


def test_switch_keeps_two_of_eight_and_its_loss_sees_all_eight(device):
    gate = gates.create("switch", 4, 4, capacity_factor=1).to(device)
    routing = gate.route(repeated([0.1, 0.1, 0.7, 0.1], 8, device))
    assert routing.experts[:, 0].tolist() == [2, 2] + [-1] * 6
    assert routing.weights[:, 0].tolist() == pytest.approx([0.7, 0.7] + [0] * 6)
    assert routing.chosen[:, 0].tolist() == [2] * 8
    assert routing.demand.tolist() == [0, 0, 8, 0]
    assert routing.losses["balance"].item() == pytest.approx(4 * 0.7)


@pytest.mark.parametrize(("name", "kept"), [("switch", 25), ("gshard", 48), ("topk", 80), ("noisy_topk", 80)])
def test_default_capacity(device, name, kept):
    routing = gates.create(name, 4, 4).to(device).eval().route(repeated([0.7, 0.1, 0.1, 0.1], 80, device))
    assert (routing.experts == 0).sum() == kept


@given(
    seed=st.integers(0, 999),
    tokens=st.integers(0, 20),
    top_k=st.integers(1, 3),
    factor=st.sampled_from(["0.1", "0.5", "1", "1.1", "1.25"]),
    masked=st.booleans(),
)
def test_first_choices_are_served_first_in_token_order(device, seed, tokens, top_k, factor, masked):
    torch.manual_seed(seed)
    logits = torch.randn(tokens, 5) + torch.arange(5) / 2
    mask = torch.rand(tokens) < (0.6 if masked else 1)
    real = [t for t in range(tokens) if mask[t]]
    room = [math.ceil(Fraction(factor) * top_k * len(real) / 5)] * 5
    expected = [[-1] * top_k for _ in range(tokens)]
    for slot in range(top_k):
        for t in real:
            expert = sorted(range(5), key=logits[t].tolist().__getitem__, reverse=True)[slot]
            if room[expert]:
                expected[t][slot], room[expert] = expert, room[expert] - 1

    gate = gates.create("topk", 4, 5, top_k, float(factor)).to(device)
    routing = gate.route(logits.to(device), mask.to(device) if masked else None)

    assert routing.experts.tolist() == expected
    assert routing.experts.is_contiguous()
    assert torch.equal(routing.weights == 0, routing.experts == -1)


@pytest.mark.parametrize(("factor", "routes", "limit"), [(1.1, 200, 55), (1, 9, 3), (1e-9, 8, 1), (1, 0, 0)])
def test_limit_is_the_exact_ceiling(device, factor, routes, limit):
    assert DropOverflow(factor, top_k=1).limit(routes, 4) == limit
    assert DropOverflow(factor, top_k=1).limit(torch.tensor(routes, device=device), 4) == limit


def test_a_huge_factor_drops_nothing(device):
    gate = gates.create("switch", 4, 2, capacity_factor=1e30).to(device)
    mask = torch.ones(8, dtype=torch.bool, device=device)
    assert gate.route(repeated([0.9, 0.1], 8, device), mask).experts.tolist() == [[0]] * 8


def test_a_dropped_weight_is_not_handed_on(device):
    logits = torch.tensor([[0.6, 0.2, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1]], device=device).log()
    routing = gates.create("topk", 4, 4, 2, 1).to(device).route(logits)
    assert routing.experts.tolist() == [[0, -1], [1, 2]]
    assert routing.weights.flatten().tolist() == pytest.approx([0.75, 0, 0.75, 0.25])


def test_gshard_keeps_a_second_choice_with_twice_its_weight(device):
    logits = repeated([0.64, 0.16, 0.1, 0.1], 10_000, device)
    gate = gates.create("gshard", 4, 4, capacity_factor=math.inf).to(device)
    first, second = gate.route(logits).experts.T
    assert (first == 0).all()
    assert (second == 1).float().mean().item() == pytest.approx(0.4, abs=0.025)
    assert (gate.eval().route(logits).experts >= 0).all()
    steady = gates.create("gshard", 4, 4, capacity_factor=math.inf, random_routing=False).to(device)
    assert (steady.route(logits).experts >= 0).all()


def test_a_skipped_choice_takes_no_capacity(device):
    gate = gates.create("gshard", 4, 4, capacity_factor=0.2).to(device)
    assert (gate.route(repeated([0.64, 0.16, 0.1, 0.1], 1000, device)).experts == 1).sum() == 100
