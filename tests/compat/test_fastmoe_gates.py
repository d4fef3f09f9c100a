"""FastMoE's gates and helpers in one process. Where FastMoE is wrong, these tests hold the right value."""

import copy
import importlib
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from moelab.compat import fastmoe as fmoe
from moelab.compat.fastmoe import fmoe_cuda
from moelab.compat.fastmoe.functions import prepare_forward

LINEAR = [fmoe.NaiveGate, fmoe.GShardGate, fmoe.SwitchGate, fmoe.DCGate, fmoe.SwipeGate, fmoe.FasterGate]
GATES = [*LINEAR, fmoe.NoisyGate, fmoe.ZeroGate]


@pytest.fixture(autouse=True)
def default_topology(monkeypatch):
    for name in ("FMOE_TOPO_GPUS_PER_NODE", "FMOE_TOPO_OUTGOING_FRACTION"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def direct(device):
    """Builds a gate whose input is its logits."""

    def build(kind, each, world_size=1, *args, **options):
        gate = kind(each * world_size, each, world_size, *args, **options)
        nn.init.eye_(gate.gate.weight)
        nn.init.zeros_(gate.gate.bias)
        return gate.to(device)

    return build


def first_choice_loss(logits):
    tokens, experts = logits.shape
    return experts * (F.one_hot(logits.argmax(1), experts).sum(0) / tokens * logits.softmax(1).mean(0)).sum()


@pytest.mark.parametrize(
    ("module", "names"),
    {
        "gates": "BaseGate NaiveGate NoisyGate GShardGate SwitchGate DCGate ZeroGate SwipeGate",
        "gates.base_gate": "BaseGate",
        "gates.naive_gate": "NaiveGate",
        "gates.noisy_gate": "NoisyGate",
        "gates.gshard_gate": "GShardGate",
        "gates.switch_gate": "SwitchGate",
        "gates.dc_gate": "DCGate",
        "gates.zero_gate": "ZeroGate",
        "gates.swipe_gate": "SwipeGate",
        "gates.faster_gate": "FasterGate gen_faster_gate",
        "gates.utils": "limit_by_capacity",
        "functions": "count_by_gate ensure_comm",
        "fmoe_cuda": "prune_gate_by_capacity swipe_once",
        "layers": "FMoE FMoELinear",
        "linear": "FMoELinear",
        "transformer": "FMoETransformerMLP",
    }.items(),
)
def test_names_are_at_fastmoes_paths_and_at_the_top(module, names):
    found = importlib.import_module(f"moelab.compat.fastmoe.{module}")
    assert all(getattr(found, name) is getattr(fmoe, name) for name in names.split())


@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("tokens", "dtype"), [(9, torch.float32), (9, torch.bfloat16), (0, torch.float64)])
def test_results_are_contiguous_and_by_token(kind, training, tokens, dtype, device):
    gate = kind(6, 4, 1).to(device, dtype).train(training)
    ids, weights = gate(torch.randn(tokens, 6, device=device, dtype=dtype))
    assert ids.shape == weights.shape == (tokens, gate.top_k)
    assert (ids.dtype, weights.dtype, ids.device, weights.device) == (torch.int64, dtype, device, device)
    assert ids.is_contiguous()
    assert weights.is_contiguous()
    assert gate.has_loss == (kind not in (fmoe.SwipeGate, fmoe.ZeroGate))
    assert not gate.has_loss or gate.get_loss().isfinite().all()


@pytest.mark.parametrize("kind", GATES)
def test_state_has_fastmoes_keys_and_shapes(kind):
    others = {fmoe.NoisyGate: {"w_gate": (6, 8), "w_noise": (6, 8)}, fmoe.ZeroGate: {}}
    expected = others.get(kind, {"gate.weight": (8, 6), "gate.bias": (8,)})
    assert {name: value.shape for name, value in kind(6, 4, 2).state_dict().items()} == expected
    assert kind in others or list(kind(6, 4, 2, gate_bias=False).state_dict()) == ["gate.weight"]


def test_the_loss_is_the_last_calls_until_it_is_taken(direct, device):
    gate, logits = direct(fmoe.GShardGate, 4), torch.randn(2, 9, 4, device=device)
    assert gate.get_loss() is None
    gate(logits[0])
    gate(logits[1])
    assert not copy.deepcopy(gate).has_loss
    torch.testing.assert_close(gate.get_loss(clear=False), first_choice_loss(logits[1]))
    assert gate.get_loss().requires_grad
    assert not gate.has_loss


def test_naive_is_sorted_top_k_with_a_zero_loss(direct, device):
    gate, logits = direct(fmoe.NaiveGate, 2, 2, 3), torch.tensor([[0.0, 2, 1, 2], [3, 0, 4, 5]], device=device)
    ids, weights, all_scores = gate(logits, return_all_scores=True)
    assert ids.tolist() == [[1, 3, 2], [3, 2, 0]]
    torch.testing.assert_close(weights, logits.gather(1, ids).softmax(1))
    assert torch.equal(all_scores, logits)
    assert gate.get_loss(clear=False).tolist() == [0]
    assert gate.get_loss().requires_grad


@pytest.mark.parametrize("autocast", [False, True])
def test_routing_is_in_fp32(autocast, device):
    """In bf16, 256 + 1 is 256, and the tie would go to expert 0."""
    dtype = torch.float32 if autocast else torch.bfloat16
    gate = fmoe.NaiveGate(2, 2, 1, gate_bias=False).to(device, dtype)
    gate.load_state_dict({"gate.weight": torch.tensor([[256.0, 0], [256, 1]])})
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        ids, weights = gate(torch.ones(1, 2, device=device, dtype=dtype))
    weights[0, 0].backward()
    assert ids.tolist() == [[1, 0]]
    assert gate.gate.weight.grad.all()


def test_a_replaced_router_is_used(device):
    gate, x = fmoe.NaiveGate(6, 4, 1), torch.randn(9, 3, device=device)
    gate.gate = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 4)).to(device)
    assert torch.equal(gate(x)[0], gate.gate(x).topk(2).indices)


@pytest.mark.parametrize("kind", [fmoe.NaiveGate, fmoe.NoisyGate, fmoe.SwipeGate, fmoe.FasterGate])
def test_top_1_warns_that_its_weight_is_constant(kind):
    with pytest.warns(UserWarning, match="never reaches the router"):
        assert kind(6, 4, 1, top_k=1)(torch.randn(3, 6))[1].tolist() == [[1]] * 3


def test_zero_sends_everything_to_expert_0(device):
    ids, weights = fmoe.ZeroGate(6, 4, 2, 4)(torch.randn(3, 6, device=device))
    assert (ids.tolist(), weights.tolist()) == ([[0] * 4] * 3, [[0.25] * 4] * 3)


def cv_squared(totals):
    return totals.var() / (totals.mean() ** 2 + 1e-10)


@pytest.mark.parametrize(("training", "top_k"), [(True, 2), (True, 4), (False, 2)])
def test_noisy_follows_the_paper(training, top_k, device):
    gate = fmoe.NoisyGate(6, 2, 2, top_k).to(device, torch.float64).train(training)
    assert not any(parameter.any() for parameter in gate.parameters())
    x = torch.randn(12, 6, device=device, dtype=torch.float64)
    for parameter in gate.parameters():
        nn.init.normal_(parameter)
    torch.manual_seed(1)
    ids, weights = gate(x)

    torch.manual_seed(1)
    clean, spread = x @ gate.w_gate, F.softplus(x @ gate.w_noise) + 0.01
    noisy = clean + spread * torch.randn_like(clean) * training
    top = noisy.topk(top_k)
    importance = torch.zeros_like(clean).scatter(1, top.indices, top.values.softmax(1)).sum(0)
    load = F.one_hot(top.indices, 4).sum((0, 1)).double()
    if training and top_k < 4:
        rivals = torch.stack([noisy[:, [o for o in range(4) if o != e]].topk(top_k).values[:, -1] for e in range(4)], 1)
        load = (0.5 + 0.5 * torch.erf((clean - rivals) / spread / math.sqrt(2))).sum(0)
    assert torch.equal(ids, top.indices)
    torch.testing.assert_close(weights, top.values.softmax(1))
    torch.testing.assert_close(gate.get_loss(), cv_squared(importance) + cv_squared(load))


@pytest.mark.parametrize("kind", [fmoe.GShardGate, fmoe.FasterGate])
@pytest.mark.parametrize("world_size", [1, 4, 16])
def test_the_balance_loss_does_not_shrink_with_the_ranks(kind, world_size, direct, device):
    gate = direct(kind, 16 // world_size, world_size, **({"node_rank": 0} if kind is fmoe.FasterGate else {}))
    gate(torch.eye(16, device=device))
    assert gate.get_loss().item() == pytest.approx(1)
    logits = torch.randn(40, 16, device=device)
    gate(logits)
    torch.testing.assert_close(gate.get_loss(), first_choice_loss(logits))


@pytest.mark.parametrize("kind", [fmoe.GShardGate, fmoe.DCGate])
@pytest.mark.parametrize(("tokens", "training", "capacity"), [(1, True, 1), (20, True, 6), (20, False, 12)])
def test_capacity_is_rounded_up_and_drops_do_not_renormalise(kind, tokens, training, capacity, direct, device):
    gate = direct(kind, 8, random_routing=False).train(training)
    logits = torch.arange(8.0, device=device).expand(tokens, 8)
    ids, weights = gate(logits)
    assert ids.tolist() == [[7, 6]] * capacity + [[-1, -1]] * (tokens - capacity)
    torch.testing.assert_close(weights, logits[:, [7, 6]].softmax(1))


def test_gshard_serves_first_choices_first_and_follows_a_changed_capacity(direct, device):
    gate, logits = direct(fmoe.GShardGate, 2, random_routing=False), torch.eye(2, device=device)
    gate.capacity = (0.5, 0.5)
    assert gate(logits)[0].tolist() == [[0, -1], [1, -1]]


@pytest.mark.parametrize("kind", [fmoe.GShardGate, fmoe.DCGate])
def test_random_routing_is_for_training_and_spends_no_capacity(kind, direct, device):
    logits = torch.tensor([0.8, 0.2], device=device).log().expand(4000, 2)
    ample = direct(kind, 2)
    assert (ample(logits)[0][:, 1] == 1).float().mean().item() == pytest.approx(0.4, abs=0.04)
    assert (ample.eval()(logits)[0] >= 0).all()
    assert (direct(kind, 2, capacity=(0.25, 1))(logits)[0][:, 1] == 1).sum() == 1000


def test_switch_weighs_by_probability_and_its_loss_sees_overload(direct, device):
    gate, logits = direct(fmoe.SwitchGate, 4).eval(), torch.tensor([9.0, 0, 0, 0], device=device).expand(10, 4)
    ids, weights = gate(logits)
    assert ids.flatten().tolist() == [0] * 6 + [-1] * 4
    torch.testing.assert_close(weights, logits.softmax(1)[:, :1])
    torch.testing.assert_close(gate.get_loss(), 4 * logits.softmax(1)[0, 0])
    assert torch.autograd.grad(weights.sum(), gate.gate.weight)[0].any()


def test_switch_multiplies_a_copy_of_its_input_by_noise(direct, device):
    x = torch.tensor([2.0, 0], device=device).repeat(2000, 1)
    factors = direct(fmoe.SwitchGate, 2, switch_eps=0.2)(x)[1].logit() / 2
    assert (factors.min().item(), factors.max().item()) == pytest.approx((0.8, 1.2), abs=0.005)
    assert (x[:, 0] == 2).all()


@pytest.mark.parametrize(("fraction", "budget"), [(None, 14), ("0", 0), ("0.29", 29), ("0.6", 60)])
def test_fasters_budget_holds_over_all_slots(fraction, budget, direct, device, monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "2")
    if fraction:
        monkeypatch.setenv("FMOE_TOPO_OUTGOING_FRACTION", fraction)
    gate, logits = direct(fmoe.FasterGate, 2, 4, 1), torch.randn(100, 8, device=device)
    before = logits.clone()
    ids, weights = gate(logits)
    assert gate.mask.tolist() == [True] * 4 + [False] * 4
    assert (ids >= 0).all()
    assert (ids < 4).sum() == budget
    leaving = logits.argmax(1) < 4
    assert (ids[leaving, 0] == logits.argmax(1)[leaving]).sum() == min(budget, leaving.sum())
    assert torch.equal(logits, before)
    torch.testing.assert_close(weights, logits.gather(1, ids).softmax(1))


def test_fasters_budget_holds_when_only_second_choices_leave(direct, device):
    logits = torch.zeros(100, 16, device=device)
    logits[:, 0], logits[:, 15] = 2, 1
    assert direct(fmoe.FasterGate, 1, 16, 0)(logits)[0].tolist() == [[0, 15]] * 14 + [[0, 1]] * 86


def test_faster_with_one_local_expert_leaves_a_slot_empty(direct, device, monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "1")
    ids, weights = direct(fmoe.FasterGate, 1, 4, 0)(torch.arange(4.0, device=device).expand(50, 4))
    assert ids.tolist() == [[3, 0]] * 7 + [[0, -1]] * 43
    assert weights[7:].tolist() == [[1, 0]] * 43


@pytest.mark.parametrize(("rank_by", "winner"), [("probability", 0), ("logit", 1)])
def test_faster_ranks_by_probability_unless_told(rank_by, winner, direct, device, monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "1")
    gate = direct(fmoe.FasterGate, 2, 2, 0, rank_by=rank_by)
    gate.ogn_ratio = 0.5
    ids, _ = gate(torch.tensor([[1.0, 0, 5, -1], [11, 10, 12, 9]], device=device))
    assert (ids == 2).any(1).nonzero().tolist() == [[winner]]


@pytest.mark.parametrize("shadowed", [[False, False, False, True], [False, True]])
def test_shadowed_experts_count_as_local(shadowed, direct, device, monkeypatch):
    monkeypatch.setenv("FMOE_TOPO_GPUS_PER_NODE", "1")
    gate, logits = direct(fmoe.FasterGate, 2, 2, 0), torch.tensor([[1.0, 0, -1, 5]], device=device)
    assert gate(logits)[0].tolist() == [[0, 1]]
    gate.shadow_mask = torch.tensor(shadowed)
    assert gate(logits)[0].tolist() == [[3, 0]]


@pytest.mark.parametrize(("rank", "node"), [(0, 0), (7, 0), (8, 1), (19, 2)])
def test_the_factory_finds_the_ranks_node(rank, node):
    gate = fmoe.gen_faster_gate(rank)(6, 2, 20, top_k=2)
    assert (gate.node_rank, gate.ne_per_node, gate.top_k) == (node, 16, 2)


def test_counts_and_positions_are_stable_and_skip_empty_slots(device):
    ids = torch.tensor([[2, 0], [-1, 2], [0, 2]], device=device)
    pos, local, incoming = fmoe.count_by_gate(ids, 4, 1)
    assert (pos.tolist(), local.tolist(), incoming.tolist()) == ([1, 4, 0, 3, 5], [2, 0, 3, 0], [2, 0, 3, 0])
    assert pos.device == local.device == incoming.device == device
    assert fmoe.count_by_gate(ids, 4, 1, require_pos=False)[0] is None
    *_, rows, total = prepare_forward(ids, 4, 1)
    assert (rows.tolist(), rows.device.type, total) == ([2, 0, 3, 0], "cpu", 5)


def test_pruning_keeps_the_first_and_changes_no_argument(device):
    ids = torch.randint(-1, 6, (50, 2), device=device)
    quota = torch.tensor([3, 0, 99, 5, 1, 7], device=device, dtype=torch.int32)
    before, seen, expected = (ids.tolist(), quota.tolist()), Counter(), []
    for expert in ids.flatten().tolist():
        seen[expert] += 1
        expected.append(expert if expert >= 0 and seen[expert] <= before[1][expert] else -1)
    pruned = fmoe.prune_gate_by_capacity(ids, quota, 3, 2)
    assert (pruned.shape, pruned.flatten().tolist()) == (ids.shape, expected)
    assert (ids.tolist(), quota.tolist()) == before


def test_capacity_goes_to_lower_ranks_and_earlier_slots(device):
    asked, capacity = torch.tensor([3, 1, 4, 0, 2, 9], device=device), torch.tensor([5, 4], device=device)
    assert fmoe_cuda.limit_by_capacity(asked, capacity, 2, 3).tolist() == [3, 1, 2, 0, 0, 3]
    assert capacity.tolist() == [5, 4]
    results = fmoe.limit_by_capacity(torch.tensor([[0, 1], [0, -1], [0, 1]], device=device), 3, 1, 2)
    assert [part.tolist() for part in results] == [[2, 2, 0], [2, 2, 0], [[0, 1], [0, -1], [-1, 1]]]


def test_swipe_on_one_rank_changes_nothing(device):
    ids, left = fmoe.swipe_once(torch.tensor([1, 1, -1, 0], device=device), torch.tensor(5), 2, 1, 0)
    assert (ids.tolist(), left.tolist()) == ([1, 1, -1, 0], 2)


IDS, X = torch.tensor([0, 1, 1]), torch.zeros(3, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fmoe.BaseGate(4, 1)(X), NotImplementedError, "must define forward"),
        (lambda: fmoe.NaiveGate(6, 0, 1), ValueError, "num_expert must be at least 1, got 0"),
        (lambda: fmoe.NaiveGate(6, 1, 1), ValueError, "top_k with 1 experts"),
        (lambda: fmoe.NaiveGate(5, 4, 1)(X), ValueError, r"\[\.\.\., 5\], got \[3, 6\]"),
        (lambda: fmoe.NoisyGate(6, 4, 1)(X.long()), TypeError, "floating point"),
        (lambda: fmoe.NaiveGate(6, 4, 1)([X]), TypeError, "must be a tensor, got list"),
        (lambda: fmoe.SwitchGate(6, 4, 1, 2), ValueError, "SwitchGate's topk"),
        (lambda: fmoe.DCGate(6, 4, 1, 3), ValueError, "DCGate's topk"),
        (lambda: fmoe.GShardGate(6, 4, 1, capacity=1.2), TypeError, "two factors"),
        (lambda: fmoe.SwitchGate(6, 4, 1, capacity=(1, 0)), ValueError, "capacity factor"),
        (lambda: fmoe.SwipeGate(6, 4, 2)(X), RuntimeError, "not initialised"),
        (lambda: fmoe.FasterGate(6, 1, 16), ValueError, "give node_rank"),
        (lambda: fmoe.FasterGate(6, 1, 16, 2), ValueError, "node_rank.*from 0 to 1, got 2"),
        (lambda: fmoe.FasterGate(6, 4, 1, shadow_mask=torch.ones(4))(X), ValueError, "shadow_mask must be bool"),
        (lambda: fmoe.FasterGate(6, 4, 1, policy_fn=lambda *_: None)(X), TypeError, "result of policy_fn"),
        (lambda: fmoe.ensure_comm(X, "world"), TypeError, "process group"),
        (lambda: fmoe.count_by_gate(IDS, 1, 1), ValueError, "from -1 to 0, got 1"),
        (lambda: fmoe.count_by_gate(X, 2, 1), TypeError, "int32 or int64"),
        (lambda: fmoe.prune_gate_by_capacity(IDS, IDS, 2, 1), ValueError, "2 entries, got 3"),
        (lambda: fmoe.limit_by_capacity(IDS, 2, 1, -1), ValueError, "negative"),
        (lambda: fmoe.limit_by_capacity(IDS, 2, 1, 1.5), TypeError, "capacity must be an integer"),
        (lambda: fmoe.swipe_once(IDS, 2, 2, 1, 0), ValueError, r"\[2\] cannot hold their 3 routes"),
        (lambda: fmoe.swipe_once(IDS, 3, 2, 1, 2), ValueError, "bias.*from 0 to 1, got 2"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["FMOE_TOPO_GPUS_PER_NODE", "FMOE_TOPO_OUTGOING_FRACTION"])
@pytest.mark.parametrize("text", ["many", "-1"])
def test_a_bad_variable_is_named(name, text, monkeypatch):
    monkeypatch.setenv(name, text)
    with pytest.raises(ValueError, match=name):
        fmoe.FasterGate(6, 4, 1)
