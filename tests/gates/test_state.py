"""The loss-free bias and its counts. A sign update hides doubled counts, so the counts themselves are asserted."""

import copy

import pytest
import torch
import torch.distributed as dist
from processes import launch
from torch import nn
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import gates


@pytest.fixture
def gate(device):
    return gates.create("deepseek_v3", 4, 4, 1).to(device)


def asking(gate, counts):
    """The routing of tokens of which `counts[e]` ask for expert e."""
    logits = (8 * torch.eye(4) - 4).repeat_interleave(torch.tensor(counts), 0)
    return gate.route(logits.to(gate.balance_bias.device).requires_grad_())


def test_the_bias_moves_once_a_step_in_place_and_against_the_load(gate):
    bias = gate.balance_bias
    for counts in ([5, 0, 1, 0], [0, 2, 0, 0]):
        asking(gate, counts).weights.sum().backward()
    assert gate.pending_demand.tolist() == [5, 2, 1, 0]
    assert not bias.any()
    for _ in range(2):
        moelab.update_gates(nn.Sequential(nn.Linear(1, 1), nn.Sequential(gate), gates.create("topk", 4, 4)))
        assert bias.tolist() == pytest.approx([-1e-3, 0, 1e-3, 1e-3])
        assert not gate.pending_demand.any()


def test_the_bias_alone_balances_a_skewed_router(device):
    gate = gates.create("topk", 4, 4, 1, balance_weight=0, bias_rate=0.01).to(device)
    logits = (torch.randn(400, 4) + torch.tensor([2.0, 0, 0, 0])).to(device)
    assert gate.route(logits).demand.max() > 300
    for _ in range(60):
        gate.route(logits).weights.sum().backward()
        moelab.update_gates(gate)
    assert gate.route(logits).demand.max() < 125


def test_forward_forward_backward_backward(gate):
    first, second = asking(gate, [1, 2, 0, 0]), asking(gate, [0, 4, 8, 0])
    first.weights.sum().backward()
    assert gate.pending_demand.tolist() == [1, 2, 0, 0]
    second.aux_loss.backward()
    assert gate.pending_demand.tolist() == [1, 6, 8, 0]


def test_two_backward_passes_through_one_graph_count_once(gate):
    routing = asking(gate, [1, 2, 0, 0])
    routing.aux_loss.backward(retain_graph=True)
    routing.weights.sum().backward()
    assert gate.pending_demand.tolist() == routing.demand.tolist() == [1, 2, 0, 0]


def test_only_training_tokens_count(gate):
    asking(gate, [1, 0, 0, 0])
    with torch.no_grad():
        asking(gate, [0, 1, 0, 0])
    asking(gate.eval(), [0, 0, 1, 0]).weights.sum().backward()
    assert not gate.pending_demand.any()


def test_dropped_routes_count_and_padding_does_not(device):
    gate = gates.create("deepseek_v3", 4, 4, 1, 1).to(device)
    gate.route(torch.zeros(8, 4, device=device), torch.arange(8, device=device) < 6).weights.sum().backward()
    assert gate.pending_demand.tolist() == [6, 0, 0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_counts_once(gate, device, reentrant):
    logits = torch.zeros(5, 4, device=device, requires_grad=True)
    for _ in range(2):
        checkpoint(lambda z: gate.route(z).weights.square(), logits, use_reentrant=reentrant).sum().backward()
    assert gate.pending_demand.tolist() == [10, 0, 0, 0]


@pytest.mark.parametrize(
    "cast",
    [nn.Module.bfloat16, nn.Module.half, nn.Module.double, lambda gate: gate.type(torch.bfloat16)],
    ids=["bfloat16", "half", "double", "type"],
)
def test_state_keeps_its_precision_under_a_cast(gate, cast):
    gate.balance_bias.fill_(0.5001)
    gate.pending_demand.copy_(2**40 + torch.tensor([-1, 0, 0, 1]))
    moelab.update_gates(cast(gate))
    assert (gate.balance_bias.dtype, gate.pending_demand.dtype) == (torch.float32, torch.int64)
    assert gate.balance_bias.tolist() == pytest.approx([0.5011, 0.5001, 0.5001, 0.4991], abs=1e-6)


@pytest.mark.parametrize("assign", [False, True])
def test_saved_state_loads_into_a_gate_built_on_meta(gate, device, assign):
    gate.balance_bias.fill_(0.25)
    asking(gate, [1, 2, 0, 3]).aux_loss.backward()
    with torch.device("meta"):
        loaded = gates.create("deepseek_v3", 4, 4, 1)
    (loaded if assign else loaded.to_empty(device=device)).load_state_dict(gate.state_dict(), assign=assign)
    asking(loaded, [1, 0, 0, 0]).aux_loss.backward()
    assert loaded.balance_bias.tolist() == [0.25] * 4
    assert loaded.pending_demand.tolist() == [2, 2, 0, 3]
    assert gate.pending_demand.tolist() == [1, 2, 0, 3]


def test_a_copy_counts_for_itself(gate):
    twin = copy.deepcopy(gate)
    asking(twin, [1, 2, 0, 0]).aux_loss.backward()
    assert (gate.pending_demand.sum(), twin.pending_demand.sum()) == (0, 3)


def accumulate(micro_batches):
    """One step on this rank's share of six sequences, without `no_sync`."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    torch.manual_seed(0)
    layer = moelab.MoE(8, 8, 8, "deepseek_v3", 2, balance_weight=1)
    model = nn.parallel.DistributedDataParallel(layer) if ranks > 1 else layer
    for x in torch.randn(6, 5, 8).chunk(ranks)[rank].chunk(micro_batches):
        y, aux_loss, _ = model(x)
        ((y.square().mean() + aux_loss) / micro_batches).backward()
    counts = layer.gate.pending_demand.clone()
    moelab.update_gates(model)
    return {"counts": counts, "bias": layer.gate.balance_bias, "grads": [p.grad for p in layer.parameters()]}


def test_two_ranks_with_micro_batches_equal_one_rank_with_the_whole_batch():
    whole, parts = accumulate(1), launch(accumulate, 2, 3)
    assert torch.equal(parts[0]["counts"] + parts[1]["counts"], whole["counts"])
    assert whole["bias"].any()
    for part in parts:
        assert torch.equal(part["bias"], whole["bias"])
        torch.testing.assert_close(part["grads"], whole["grads"], rtol=1e-4, atol=1e-7)
