"""A loss that no backward pass needs is computed when it is read, and has the value that it would have had."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from moelab import gates
from moelab.gates.balance import BalanceLoss, ZLoss


@pytest.fixture
def computed(monkeypatch):
    """The names of the losses, as torch computes them."""
    names = []
    for kind in (BalanceLoss, ZLoss):
        monkeypatch.setattr(
            kind, "forward", lambda self, *given, own=kind.forward: names.append(self.name) or own(self, *given)
        )
    return names


def gate_with(weight, **options):
    torch.manual_seed(0)
    return gates.create("topk", 8, 4, backend="reference", z_weight=weight, balance_weight=weight, **options)


@pytest.mark.parametrize(("weight", "grad", "at_once"), [(1, True, True), (0, True, False), (1, False, False)])
def test_only_what_training_needs_is_computed_at_once(weight, grad, at_once, computed):
    with torch.set_grad_enabled(grad):
        routing = gate_with(weight)(torch.randn(9, 8))
    assert computed == ["balance", "z"] * at_once
    assert routing.losses["z"].requires_grad == grad
    assert computed[-1] == "z"


@pytest.mark.parametrize("scope", ["micro_batch", "sequence"])
def test_what_the_caller_does_meanwhile_changes_nothing(scope):
    x, mask, positions = torch.randn(2, 9, 8), torch.rand(2, 9) > 0.3, torch.arange(18).view(2, 9) % 4
    with torch.inference_mode():
        late = gate_with(0, balance_scope=scope)(x, mask, position_ids=positions)
    expected = gate_with(1, balance_scope=scope)(x, mask, position_ids=positions).losses
    with torch.inference_mode():
        late.demand[0] += 100
    mask.fill_(True), positions.zero_(), x.zero_()
    with torch.autocast("cpu"):
        torch.testing.assert_close(late.losses, expected, rtol=0, atol=0)
    for stored in (pickle.loads(pickle.dumps(late)), copy.deepcopy(late)):
        assert stored.losses == dict(expected)


def test_a_loss_read_in_only_the_first_pass_of_a_checkpoint_has_its_gradient():
    gate, x, read = gate_with(0), torch.randn(9, 8), []

    def run(x):
        routing = gate(x)
        read.extend([] if read else [routing.losses["z"]])
        return routing.weights.square().sum()

    (checkpoint(run, x, use_reentrant=False) + read[0]).backward()
    eager = gate_with(1)
    routing = eager(x)
    (routing.weights.square().sum() + routing.losses["z"]).backward()
    torch.testing.assert_close(gate.score.weight.grad, eager.score.weight.grad)


@pytest.mark.gpu
def test_each_replay_of_a_graph_gives_its_own_loss(device):
    gate, x, graph = gate_with(0).to(device), torch.randn(9, 8, device=device), torch.cuda.CUDAGraph()
    with torch.no_grad():
        gate(x)
        with torch.cuda.graph(graph):
            routing = gate(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            torch.testing.assert_close(routing.losses, gate(x).losses)


def test_torch_and_python_take_the_losses_for_a_dict_of_tensors():
    gate, logits = gate_with(0), torch.randn(9, 4)
    losses, expected = gate.route(logits).losses, gate_with(1).route(logits).losses
    logits.zero_()
    assert isinstance(losses, dict)
    for same in (losses, losses.copy(), {**losses}, losses | {}, {} | losses, tree_map(torch.clone, losses)):
        assert same == expected
    assert [losses.get("z"), losses.pop("z"), *losses.values()] == [expected["z"], expected["z"], expected["balance"]]


@pytest.mark.parametrize(
    "wrap", [torch.func.grad, partial(torch.compile, fullgraph=True, backend="eager")], ids=["func", "compile"]
)
def test_a_waiting_loss_can_be_read_under_a_transform(wrap):
    with torch.no_grad():
        routing = gate_with(1)(torch.randn(9, 8))
    assert wrap(lambda factor: factor * routing.aux_loss)(torch.tensor(1.0)) == routing.aux_loss
