"""`place_experts` against brute force, its promises, and EPLB's example."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from moelab.parallel import placement
from moelab.parallel.matching import best_matching
from moelab.parallel.placement import place_experts

# From the README of deepseek-ai/EPLB: two layers' loads, and the experts that it puts in the two slots of eight GPUs.
EPLB = [
    ([90, 132, 40, 61, 104, 165, 39, 4, 73, 56, 183, 86], [5, 6, 5, 7, 8, 4, 3, 4, 10, 9, 10, 2, 0, 1, 11, 1]),
    ([20, 107, 104, 64, 19, 197, 187, 157, 172, 86, 16, 27], [7, 10, 6, 8, 6, 11, 8, 9, 2, 4, 5, 1, 5, 0, 3, 1]),
]


def peak(load, table):
    return (table.double() / table.sum(-2, keepdim=True) @ load.double()).amax(-1)


def plain(ranks, experts):
    return torch.eye(ranks, dtype=torch.bool).repeat_interleave(experts // ranks, 1)


def every_table(ranks, experts, spare, move):
    rows = torch.tensor(list(itertools.product([False, True], repeat=experts)))
    rows = rows[rows.sum(1) <= experts // ranks + spare]
    choices = [rows if move else rows[rows[:, own].all(1)] for own in plain(ranks, experts)]
    picks = torch.cartesian_prod(*(torch.arange(len(own)) for own in choices))
    tables = torch.stack([own[pick] for own, pick in zip(choices, picks.T, strict=True)], 1)
    return tables[tables.any(1).all(1)]


@st.composite
def problems(draw):
    nodes, groups = draw(st.sampled_from([(1, 1), (2, 2), (2, 4), (2, 1), (3, 6)]))
    ranks = nodes * draw(st.integers(1, 3))
    experts = ranks * draw(st.sampled_from([each for each in (1, 2, 3, 4) if ranks * each % groups == 0]))
    loads = st.one_of(st.integers(0, 3), st.integers(0, 1000))
    load = torch.tensor(draw(st.lists(loads, min_size=experts, max_size=experts)))
    options = {"spare": draw(st.sampled_from([0, 1, 2, 50])), "num_groups": groups, "num_nodes": nodes}
    return load, ranks, options


@pytest.mark.parametrize("move", [True, False])
@given(problems())
def test_a_placement_keeps_its_promises(move, problem):
    load, ranks, options = problem
    table, home = place_experts(load, ranks, move=move, **options), plain(ranks, len(load))
    assert (table.dtype, table.shape) == (torch.bool, home.shape)
    assert table.any(0).all()
    assert table.any(1).all()
    assert table.sum(1).max() <= len(load) // ranks + options["spare"]
    assert peak(load, table) < peak(load, home) or torch.equal(table, home)
    assert move or table[home].all()
    nodes = 1 if options["num_groups"] % options["num_nodes"] else options["num_nodes"]
    groups = table.view(nodes, ranks // nodes, options["num_groups"], -1).any(3).any(1)
    assert (groups.sum(0) == 1).all()
    for own, homes in zip(table.chunk(nodes), home.chunk(nodes), strict=True):
        at_home = own.long() @ homes.long().T
        assert at_home.trace() == at_home[linear_sum_assignment(at_home, maximize=True)].sum()


@pytest.mark.parametrize(
    ("ranks", "experts", "spare", "move"),
    [(3, 6, 0, True), (2, 6, 1, True), (4, 4, 1, True), (3, 6, 1, False), (4, 8, 1, False), (3, 6, 2, False)],
)
def test_the_peak_is_near_the_lowest_of_all(ranks, experts, spare, move):
    tables = every_table(ranks, experts, spare, move)
    loads = torch.randn(15, experts).exp()
    found = [peak(load, place_experts(load, ranks, spare=spare, move=move)) for load in loads]
    ratios = torch.stack(found) / torch.stack([peak(load, tables).min() for load in loads])
    assert ratios.min() == pytest.approx(1)
    assert ratios.mean() < 1.03
    assert ratios.max() < 1.15


@pytest.mark.parametrize(("load", "slots"), EPLB)
def test_eplbs_example_is_balanced_at_least_as_well(load, slots):
    load, theirs = torch.tensor(load), torch.nn.functional.one_hot(torch.tensor(slots)).view(8, 2, 12).sum(1)
    # Eight ranks cannot own twelve experts, so the public call gets four ranks, each as large as two of its GPUs.
    table = place_experts(load, 4, spare=1, num_groups=4, num_nodes=2)
    assert peak(load, table) <= peak(load, theirs.view(4, 2, 12).sum(1))
    for node in theirs.chunk(2):
        own = node.any(0)
        table = placement._place(placement._whole(load[own]), torch.zeros(4, 6, dtype=torch.bool), 2, True)
        assert table.sum(1).max() == 2
        assert peak(load[own], table) <= peak(load[own], node[:, own])


@pytest.mark.parametrize("move", [True, False])
@pytest.mark.parametrize("load", [[0] * 8, [7] * 8, [1, 9, 5, 5, 10, 0, 4, 6]])
def test_even_ranks_fetch_nothing(load, move):
    assert torch.equal(place_experts(torch.tensor(load), 4, spare=2, move=move), plain(4, 8))


def test_one_swap_moves_two_experts():
    load = torch.tensor([5, 5, 9, 9, 4, 6, 1, 1])
    table = place_experts(load, 4)
    assert (peak(load, table), (table & ~plain(4, 8)).sum()) == (10, 2)


def test_replicas_are_added_where_one_alone_would_raise_the_peak():
    load = torch.tensor([10, 6, 6, 6])
    assert peak(load, place_experts(load, 4, spare=1, move=False)) <= 8.5


def test_groups_change_nodes_to_even_them():
    load = torch.tensor([9, 9, 8, 8, 2, 2, 1, 1])
    assert peak(load, place_experts(load, 4, num_groups=4, num_nodes=2)) == 10


@pytest.mark.parametrize("move", [True, False])
def test_many_ranks_come_near_an_even_load(move):
    load = torch.randn(256).exp()
    assert peak(load, place_experts(load, 64, spare=1, move=move)) < 1.2 * load.sum() / 64


def test_only_the_proportions_of_the_load_matter(device):
    load = torch.randint(100, (16,))
    expected = place_experts(load, 4, spare=1)
    for same in (load.to(device), load.bfloat16().requires_grad_(), load * 2**50, load.double() * 2.0**-1000):
        with torch.device("meta"):
            assert torch.equal(place_experts(same, 4, spare=1), expected)


@given(st.integers(1, 12), st.integers(1, 9), st.integers(0, 1000))
def test_the_matching_is_the_best(size, high, seed):
    gains = torch.randint(high, (size, size), generator=torch.Generator().manual_seed(seed))
    rows = best_matching(gains.tolist())
    assert sorted(rows) == list(range(size))
    assert gains[rows].trace() == gains[linear_sum_assignment(gains, maximize=True)].sum()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"load": [1, 2]}, TypeError, "load must be a tensor, got list"),
        ({"load": torch.ones(2, 4)}, ValueError, r"for one layer, got \[2, 4\]"),
        ({"load": torch.ones(4, dtype=torch.bool)}, TypeError, "got torch.bool"),
        ({"load": torch.tensor([1, -2, 3, 4])}, ValueError, "got -2 for expert 1"),
        ({"load": torch.tensor([1, 2, torch.nan, 4])}, ValueError, "got nan for expert 2"),
        ({"num_ranks": 3}, ValueError, "num_ranks=3 does not divide the 4 experts"),
        ({"num_ranks": 0}, ValueError, "num_ranks must be at least 1, got 0"),
        ({"num_groups": 3}, ValueError, "num_groups=3 does not divide the 4 experts"),
        ({"num_nodes": 4}, ValueError, "num_nodes=4 does not divide num_ranks=2"),
        ({"spare": -1}, ValueError, "spare must be at least 0, got -1"),
        ({"move": "no"}, ValueError, "move must be one of True, False, got 'no'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        place_experts(**{"load": torch.ones(4), "num_ranks": 2} | change)
