import math

import pytest
import torch

from moelab import gates
from moelab.gates import Gate
from moelab.gates.capacity import DropOverflow
from moelab.gates.score import Softmax
from moelab.gates.select import TopK
from moelab.gates.weigh import ScoreWeights
from moelab.lab import metrics
from moelab.lab.counts import Routes, count


@pytest.mark.parametrize(
    ("demand", "expected"),
    [
        ([5, 5, 5, 5], [0, 0, 0, math.log(4)]),
        ([0, 0, 0, 0], [0, 0, 0, math.log(4)]),
        ([8, 0, 0, 0], [3, math.sqrt(3), 0.75, 0]),
        ([4, 2, 2, 0], [1, math.sqrt(0.5), 0.25, 1.5 * math.log(2)]),
    ],
)
def test_worked_examples(demand, expected):
    found = metrics.summary([demand], [[0] * 4])
    assert [found[name] for name in ("max_violation", "cv", "dead_share", "entropy")] == pytest.approx(expected)


def test_layers_that_collapse_onto_different_experts_do_not_cancel():
    assert metrics.summary(torch.eye(4).tolist(), [[0] * 4] * 4)["max_violation"] == 3


def test_drops_and_padding_of_a_gate_with_capacity():
    logits = torch.eye(4)[[0, 0, 0, 0, 0, 1, 1, 2]]
    record = count([[Routes.of(gates.create("switch", 8, 4, capacity_factor=1).eval().route(logits))]])
    assert record == {"tokens": 8, "demand": [[5, 2, 1, 0]], "dropped": [[3, 0, 0, 0]]}
    assert metrics.of_record(record)["drop_rate"] == 3 / 8
    assert metrics.padding(metrics.served(record), 2) == 3 / 8
    assert metrics.padding(record["demand"], None) == pytest.approx(12 / 20)


def test_a_dense_model_has_no_metrics():
    assert metrics.of_record(count([[]])) == {}


def test_moved_added_and_dropped_routes_are_told_apart(device):
    # Kept, moved onto the token's other expert, moved and dropped, added beside an identity expert.
    chosen = torch.tensor([[0, 1], [0, 1], [0, 1], [0, 5]], device=device)
    served = torch.tensor([[1, 0], [1, 1], [3, -1], [0, 2]], device=device, dtype=torch.int32)
    routes = Routes(chosen, served, torch.tensor([4, 3, 0, 0], device=device))
    record = count([[routes]], ranks=2)
    assert record == {
        "tokens": 4,
        "demand": [[4, 3, 0, 0]],
        "served": [[2, 3, 1, 1]],
        "dropped": [[0, 1, 0, 0]],
        "rerouted": [3],
        "traffic": [[[4, 0], [1, 2]]],
    }
    found = metrics.of_record(record)
    names = ("drop_rate", "rerouted_share", "experts_per_token", "served_violation", "rank_violation")
    assert [found[name] for name in names] == pytest.approx([1 / 7, 3 / 4, 7 / 4, 5 / 7, 3 / 7])
    assert metrics.leaving_node(record["traffic"], 1).tolist() == [[0, 1]]
    assert count([[routes], [routes]], ranks=2)["traffic"] == [[[8, 0], [2, 4]]]
    assert count([[routes._replace(chosen=None)]])["dropped"] == [[2, 0, 0, 0]]


@pytest.mark.parametrize(
    ("name", "options", "drops", "reroutes"),
    [
        ("swipe", {}, False, True),
        ("faster", {}, False, True),
        ("token_rounding", {"tile": 8, "rounding": "up"}, False, True),
        ("token_rounding", {"tile": 8, "rounding": "down"}, True, False),
        ("remoe", {"max_k": 3}, True, False),
        ("longcat", {}, False, False),
    ],
)
def test_only_a_route_that_nothing_replaces_is_a_drop(name, options, drops, reroutes, device):
    routing = gates.create(name, 8, 8, 2, **options).to(device)(torch.randn(4, 16, 8, device=device))
    record = count([[Routes.of(routing)]])
    found = metrics.of_record(record)
    assert min(record["dropped"][0]) >= 0
    assert (found["drop_rate"] > 0, found["rerouted_share"] > 0) == (drops, reroutes)
    assert found["experts_per_token"] == (routing.experts >= 0).sum().item() / 64


def test_routes_that_a_token_skips_are_not_drops():
    class Second(torch.nn.Module):
        def forward(self, scores, ids):
            return ids.index_fill(1, torch.tensor([1]), -1)

    def counted(*stages):
        gate = Gate(score=Softmax(4, 4), select=TopK(2), capacity=stages, weigh=ScoreWeights())
        return count([[Routes.of(gate.route(torch.tensor([[2.0, 1, 0, 0]] * 8)))]])

    assert (counted(Second())["dropped"], counted(Second())["served"]) == ([[0, 0, 0, 0]], [[8, 0, 0, 0]])
    assert counted(Second(), DropOverflow(1.0, top_k=2))["dropped"] == [[4, 0, 0, 0]]
    assert counted(DropOverflow(1.0, top_k=2), Second())["dropped"] == [[4, 4, 0, 0]]
    Second.drops = True
    assert counted(Second())["dropped"] == [[0, 8, 0, 0]]
