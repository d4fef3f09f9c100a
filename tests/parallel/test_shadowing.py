"""`Shadowing.choose` against its cost, written out and minimised by brute force."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moelab.parallel.shadowing import Shadowing

MODEL, DIM, SIZE, BYTES = Shadowing(bandwidth=1e9, flops=6e11), 25, 10_000, 2
ROUTE, SHADOW = 3e-7, 4e-5  # 6·SIZE/flops + 4·DIM·BYTES/bandwidth, and 2·SIZE·BYTES/bandwidth


def choose(demand):
    return MODEL.choose(torch.as_tensor(demand), DIM, SIZE, BYTES)


def cost(demand, shadows):
    loads = [0] * len(demand)
    for source, row in enumerate(demand):
        for expert, routes in enumerate(row):
            loads[source if expert in shadows else expert * len(demand) // len(row)] += routes
    return ROUTE * max(loads) + SHADOW * len(shadows)


def lowest(demand):
    experts = range(len(demand[0]))
    sets = (chosen for size in range(len(experts) + 1) for chosen in itertools.combinations(experts, size))
    return min(cost(demand, chosen) for chosen in sets)


def test_an_even_load_has_no_shadows():
    assert choose(torch.full((4, 8), 10_000)) == choose(torch.zeros(4, 8, dtype=torch.int64)) == []


def test_a_shadow_must_repay_its_weights():
    # It halves the load of rank 1, and costs as much as 133.3 routes.
    assert choose([[0, 133], [0, 133]]) == []
    assert choose([[0, 134], [0, 134]]) == [1]


def test_wider_elements_make_weights_dearer_than_computation():
    demand = torch.tensor([[0, 150], [0, 150]])
    assert [MODEL.choose(demand, DIM, SIZE, size) for size in (2, 4)] == [[1], []]


def test_ranks_that_tie_are_relieved_together():
    demand = [[1000, 1000, 0, 0, 0, 0, 0, 0]] * 8
    assert cost(demand, [0]) > cost(demand, [])
    assert choose(demand) == [0, 1]


def test_the_busiest_rank_counts_and_not_the_busiest_expert():
    assert choose([[100, 0, 90, 90, 0, 0, 0, 0]] * 4) in ([2], [3])


def test_an_expert_that_serves_only_its_own_rank_is_left_alone():
    assert choose([[5000, 0, 0, 0], [0, 900, 0, 0]]) == [1]


@given(st.sampled_from([(1, 3), (2, 6), (4, 4), (4, 8)]), st.integers(0, 1000))
def test_shadows_never_raise_the_cost(shape, seed):
    demand = (torch.randn(shape, generator=torch.Generator().manual_seed(seed)).mul(2).exp() * 100).long()
    before, shadows = demand.clone(), choose(demand)
    assert torch.equal(demand, before)
    assert shadows == sorted(set(shadows))
    assert shadows == [] or cost(demand.tolist(), shadows) < cost(demand.tolist(), [])


@pytest.mark.parametrize("shape", [(4, 4), (4, 8), (8, 8)])
def test_the_cost_is_near_the_lowest_when_ranks_route_alike(shape):
    demands = [torch.poisson(200 * torch.randn(shape[1]).exp().expand(shape)).long().tolist() for _ in range(20)]
    ratios = torch.tensor([cost(demand, choose(demand)) / lowest(demand) for demand in demands])
    assert ratios.median() == pytest.approx(1)
    assert ratios.max() < 1.1


def test_the_default_device_does_not_matter():
    demand = torch.full((256, 256), 10).index_fill(1, torch.tensor([7, 200]), 100)
    with torch.device("meta"):
        assert MODEL.choose(demand, DIM, SIZE, BYTES) == [7, 200]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Shadowing(0, 1e12), ValueError, r"bandwidth must be in \(0, inf\), got 0"),
        (lambda: Shadowing(1e9, float("nan")), ValueError, "flops must be in .* got nan"),
        (lambda: Shadowing("fast", 1e12), TypeError, "bandwidth must be a number, got 'fast'"),
        (lambda: choose([[1.0, 2.0]]), TypeError, "demand must be int32 or int64, got torch.float32"),
        (lambda: choose([1, 2]), ValueError, r"demand must be \[ranks, experts\] .* got \[2\]"),
        (lambda: choose([[1, 2, 3]] * 2), ValueError, r"as many experts on each rank, got \[2, 3\]"),
        (lambda: choose([[1, -2]]), ValueError, "must not be negative, got -2"),
        (lambda: choose(torch.ones(1, 2, dtype=torch.int64, device="meta")), ValueError, "on the CPU, got meta"),
        (lambda: MODEL.choose(torch.tensor([[1]]), DIM, 0, BYTES), ValueError, "expert_size must be at least 1"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
