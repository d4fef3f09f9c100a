"""The layer. Nearly every test uses one shape, since each new one compiles kernels on a GPU."""

import copy
import gc
import math
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import TOLERANCE, activate, relative_error
from presets import accepted, every_preset, prepared
from torch import nn
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import gates

DIM, HIDDEN, EXPERTS, BATCH = 32, 48, 16, (2, 12)


def build(name, device, top_k=2, **options):
    layer = moelab.MoE(DIM, HIDDEN, EXPERTS, name, top_k, **accepted(name, **options))
    prepared(layer.gate, DIM**-0.5)
    return layer.to(device)


def tokens(device):
    return torch.randn(*BATCH, DIM).to(device)


def lengths_mask(device, lengths=(12, 7)):
    return (torch.arange(BATCH[1]) < torch.tensor(lengths)[:, None]).to(device)


def step(layer, x, mask=None, call=None):
    """Forward and backward from cleared gradients. Nothing returned keeps the autograd graph alive."""
    layer.zero_grad()
    x = x.detach().requires_grad_()
    y, aux_loss, routing = (layer if call is None else call)(x, mask)
    (y.float().square().sum() + aux_loss).backward()
    grads = {name: p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return {"y": y.detach(), "aux_loss": aux_loss.detach(), "experts": routing.experts, "x": x.grad} | grads


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-5):
    errors = {name: relative_error(actual[name], tensor.double()) for name, tensor in expected.items()}
    assert all(error <= tolerance for error in errors.values()), errors


def loop(layer, x, experts, activation="swiglu"):
    """`step` for a renormalised softmax gate with no losses, in float64, one route at a time."""
    p = {name: t.detach().cpu().double().requires_grad_() for name, t in [*layer.named_parameters(), ("x", x)]}
    rows = []
    for token, ids in zip(p["x"].flatten(0, -2), experts.tolist(), strict=True):
        row = 0
        for e, weight in zip(ids, (p["gate.score.weight"] @ token)[ids].softmax(0), strict=True):
            w1, w2, b1, b2 = (p[n][e] if (n := f"experts.{part}") in p else None for part in ("w1", "w2", "b1", "b2"))
            row = row + weight * F.linear(activate(F.linear(token, w1, b1), activation), w2, b2)
        if "shared.up.weight" in p:
            hidden = activate(F.linear(token, p["shared.up.weight"], p.get("shared.up.bias")), activation)
            row = row + F.linear(hidden, p["shared.down.weight"], p.get("shared.down.bias"))
        rows.append(row)
    y = torch.stack(rows).view(x.shape)
    y.square().sum().backward()
    return {"y": y.detach().to(x.device)} | {name: t.grad.to(x.device) for name, t in p.items()}


@pytest.mark.parametrize(
    ("activation", "bias", "shared", "backend"),
    [
        ("swiglu", False, 0, "auto"),
        ("swiglu", True, 2, "auto"),
        *[(activation, True, 1, "reference") for activation in ("geglu", "gelu", "relu", "relu2")],
    ],
)
def test_output_and_gradients_match_float64(device, activation, bias, shared, backend):
    options = {"activation": activation, "bias": bias, "shared_experts": shared, "backend": backend}
    layer, x = build("topk", device, balance_weight=0, **options), tokens(device)
    actual = step(layer, x)
    assert_near(actual, loop(layer, x, actual["experts"], activation))


def dense(layer, x, mask):
    """The layer's own gate, and then every expert on every route in float64."""
    routing, w1, w2 = layer.gate(x, mask), layer.experts.w1.double(), layer.experts.w2.double()
    rows, y = x.flatten(0, 1).double(), 0
    for ids, weights in zip(routing.experts.T, routing.weights.T[..., None], strict=True):
        inner, outer = (weights, ids[:, None] >= 0) if routing.weigh_inputs else (1, weights)
        hidden = activate(torch.einsum("tid,td->ti", w1[ids], inner * rows), "swiglu")
        y = y + outer * torch.einsum("tdi,ti->td", w2[ids], hidden)
    if routing.identity_weight is not None:
        y = y + routing.identity_weight[:, None] * rows
    return y.view(x.shape), routing.aux_loss, routing


@every_preset
def test_every_preset_trains_as_a_dense_computation_does(device, name):
    layer, x, mask = build(name, device), tokens(device), lengths_mask(device)
    twin = copy.deepcopy(layer)
    torch.manual_seed(1)
    expected = step(twin, x, mask, lambda *inputs: dense(twin, *inputs))
    torch.manual_seed(1)
    actual = step(layer, x, mask)
    assert actual.keys() == expected.keys()
    assert_near(actual, expected)


@pytest.mark.parametrize(
    ("name", "options", "rows"),
    [
        ("expert_choice", {}, 48),
        ("token_rounding", {}, 48 + 16),
        ("remoe", {"max_k": 3}, 72),
        ("remoe", {"capacity_factor": 2}, 96),
        ("expert_threshold", {"max_k": 3}, 72),
        ("topk", {"capacity_factor": 0.5}, 32),
    ],
)
def test_the_rows_kept_follow_the_routes(device, name, options, rows):
    layer, saved = build(name, device, **options), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        layer(tokens(device))
    assert [shape[0] for shape in saved if shape[1:] == (2 * HIDDEN,)] == [rows]


@pytest.mark.parametrize("backend", ["reference", pytest.param("triton", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_matches_float64(device, backend, dtype, autocast):
    stored = torch.float32 if autocast else dtype
    layer = build("topk", device, balance_weight=0, shared_experts=1, backend=backend).to(stored)
    x = tokens(device).to(stored)
    actual = step(layer, x, call=torch.autocast(device.type, dtype, enabled=autocast)(layer.forward))
    assert (actual["y"].dtype, actual["aux_loss"].dtype, actual["experts.w1"].dtype) == (dtype, torch.float32, stored)
    # The loss is y², so each gradient carries the output's rounding as well as its own.
    assert_near(actual, loop(layer, x, actual["experts"]), 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(("activation", "rows"), [("swiglu", 10), ("relu", 5)])
def test_parameter_layout(activation, rows):
    layer = moelab.MoE(3, 5, 4, activation=activation, bias=True, shared_experts=2)
    shapes = {name: tuple(p.shape) for name, p in layer.experts.named_parameters()}
    assert shapes == {"w1": (4, rows, 3), "w2": (4, 3, 5), "b1": (4, rows), "b2": (4, 3)}
    assert (layer.shared.up.weight.shape, layer.shared.down.weight.shape) == ((2 * rows, 3), (3, 10))


def test_one_seed_gives_the_same_experts_whatever_the_gate():
    plain = moelab.MoE(3, 5, 4, "topk")
    torch.manual_seed(0)
    assert_same(moelab.MoE(3, 5, 4, "noisy_topk").experts.state_dict(), plain.experts.state_dict())


@every_preset
def test_nan_padding_gets_zero_and_changes_nothing(device, name):
    layer = build(name, device, capacity_factor=1, bias=True, shared_experts=1).eval()
    x, mask = tokens(device), lengths_mask(device, (9, 0))
    padded, plain = step(layer, x.masked_fill(~mask[..., None], math.nan), mask), step(layer, x[mask])
    assert not padded["y"][~mask].any()
    assert not padded["x"][~mask].any()
    real = {"y": padded["y"][mask], "x": padded["x"][mask], "experts": padded["experts"][mask.flatten()]}
    assert_near(padded | real, plain)


@pytest.mark.parametrize("shape", [(0,), (2, 0), BATCH], ids=["no tokens", "empty sequences", "all padding"])
def test_no_real_tokens_give_zeros_for_every_gradient(device, shape):
    layer = build("deepseek_v3", device, bias=True, shared_experts=1)
    x = torch.full((*shape, DIM), math.nan, device=device)
    result = step(layer, x, lengths_mask(device, (0, 0)) if shape == BATCH else None)
    assert result["y"].shape == x.shape
    assert not any(result[name].any() for name in ["y", "aux_loss", "x", *dict(layer.named_parameters())])


def test_a_nan_token_shows_and_spares_the_others(device):
    layer, x = build("topk", device), tokens(device)
    clean = layer(x).output
    x[0, 3, 0] = math.nan
    y = layer(x).output
    assert y[0, 3].isnan().all()
    assert y.isnan().sum() == DIM
    torch.testing.assert_close(y[1], clean[1])


def test_a_dropped_token_gets_zero(device):
    layer = build("switch", device, 1, capacity_factor=1, bias=True, backend="reference").eval()
    y = layer(torch.ones(24, DIM, device=device)).output
    assert y.any(1).tolist() == [True] * 2 + [False] * 22


def test_strided_input_and_a_single_vector(device):
    layer = build("deepseek_v3", device)
    x = torch.randn(BATCH[1], BATCH[0], 2 * DIM, device=device).transpose(0, 1)[..., ::2]
    mask = lengths_mask(device).T.contiguous().T
    assert_near(step(layer, x, mask), step(layer, x.contiguous(), mask.contiguous()))
    assert_near(step(layer, x), step(layer, x.contiguous()))
    torch.testing.assert_close(layer(x[1, 2], mask[1, 2]).output, layer(x).output[1, 2])


def test_jitter_does_not_reach_the_experts(device):
    layer, x = build("switch", device, jitter=0.5), tokens(device).flatten(0, 1)
    before = x.clone()
    y, _, routing = layer(x)
    assert not torch.equal(routing.logits, layer(x).routing.logits)
    assert_same(y, moelab.ops.fused_moe(before, layer.experts.w1, layer.experts.w2, routing.experts, routing.weights))


def test_each_layer_has_its_own_loss(device):
    x = torch.ones(8, 4, device=device)
    for expert in range(4):
        layer = moelab.MoE(4, 4, 4, top_k=1, balance_weight=1, backend="reference").to(device)
        nn.init.zeros_(layer.gate.score.weight).data[expert] = 10
        assert layer(x).aux_loss.item() == pytest.approx(4)


@every_preset
def test_forward_and_backward_repeat_bit_for_bit(device, name):
    layer, x, mask = build(name, device, 4), tokens(device), lengths_mask(device)
    runs = []
    for _ in range(4):
        torch.manual_seed(1)
        runs.append(step(layer, x, mask))
    assert_same(runs[1:], runs[:-1])


@every_preset
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_loss_nor_gradients_nor_counts(device, name, reentrant):
    layer, x, mask = build(name, device), tokens(device), lengths_mask(device)
    twin = copy.deepcopy(layer)
    torch.manual_seed(1)
    expected = step(twin, x, mask)
    torch.manual_seed(1)
    assert_near(step(layer, x, mask, lambda *inputs: checkpoint(layer, *inputs, use_reentrant=reentrant)), expected)
    assert_same(layer.gate.state_dict(), twin.gate.state_dict())
    routes = (expected["experts"] >= 0).sum() if name in ("remoe", "expert_threshold") else 2 * 19
    assert layer.gate.pending_demand.sum() == (0 if layer.gate.update is None else routes)


@every_preset
def test_nothing_keeps_a_forward_pass_alive(device, name):
    layer, x = build(name, device), tokens(device).requires_grad_()
    layer(x.detach())  # compiling a kernel may hold on to its arguments
    gc.disable()  # a cycle would hold GPU memory until the collector happens to run
    try:
        y, aux_loss, routing = layer(x)
        watched = [weakref.ref(t) for t in (x, y, aux_loss, routing.weights, routing.logits, *routing.losses.values())]
        del x, y, aux_loss, routing
        assert all(ref() is None for ref in watched)
    finally:
        gc.enable()


def test_a_frozen_router_still_counts(device):
    layer = build("deepseek_v3", device)
    layer.gate.requires_grad_(False)
    y, aux_loss, routing = layer(tokens(device))
    (y.sum() + aux_loss).backward()
    assert layer.gate.score.weight.grad is None
    assert layer.experts.w1.grad.any()
    assert_same(layer.gate.pending_demand, routing.demand)


def test_resuming_equals_an_unbroken_run(device, tmp_path):
    def train(layer, batches):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for x in batches:
            step(layer, x)
            optimizer.step()
            moelab.update_gates(layer)

    batches = [tokens(device) for _ in range(4)]
    unbroken, resumed = (build("deepseek_v3", device, bias_rate=0.05) for _ in range(2))
    train(unbroken, batches[:2])
    torch.save(unbroken.state_dict(), tmp_path / "layer.pt")
    resumed.load_state_dict(torch.load(tmp_path / "layer.pt"))
    assert resumed.gate.balance_bias.any()
    train(unbroken, batches[2:])
    train(resumed, batches[2:])
    assert_same(resumed.state_dict(), unbroken.state_dict())


def test_replay_repeats_choices_and_drops(device):
    layer, x, other = build("topk", device, capacity_factor=1), tokens(device), tokens(device)
    y, _, first = layer(x)
    assert not torch.equal(first.experts, first.chosen)
    assert not torch.equal(layer(other).routing.experts, first.experts)
    assert_same(layer(other, replay=first).routing.experts, first.experts)
    assert_same(layer(x, replay=first).output, y)


class RoundRobin(nn.Module):
    def __init__(self, num_experts):
        super().__init__()
        self.width = num_experts

    def forward(self, x, mask=None):
        ids = torch.arange(len(x), device=x.device)[:, None] % self.width
        logits, demand = x.new_zeros(len(x), self.width), ids.flatten().bincount(minlength=self.width)
        losses = {"size": x.square().mean(), "logged": x.sum()}
        return moelab.Routing(ids, x.new_ones(len(x), 1), logits, demand, losses, coefficients={"size": 0.5})


def test_a_users_gate_module(device):
    layer = moelab.MoE(3, 5, 4, RoundRobin(4), activation="relu", backend="reference").to(device)
    x = torch.randn(6, 3, device=device)
    y, aux_loss, _ = layer(x)
    w1, w2 = layer.experts.w1, layer.experts.w2
    torch.testing.assert_close(y, torch.stack([w2[t % 4] @ (w1[t % 4] @ x[t]).relu() for t in range(6)]))
    torch.testing.assert_close(aux_loss, x.square().mean() / 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dim": 0}, ValueError, "dim must be at least 1, got 0"),
        ({"hidden_dim": 2.5}, TypeError, "hidden_dim must be an integer, got 2.5"),
        ({"shared_experts": -1}, ValueError, "shared_experts must be at least 0, got -1"),
        ({"shared_gate": True}, ValueError, "shared_gate weighs the shared experts, but shared_experts is 0"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'"),
        ({"backend": "fast"}, ValueError, "unknown backend 'fast'"),
        ({"topk": 2}, TypeError, "no option 'topk'"),
        ({"gate": RoundRobin}, TypeError, "preset's name or a module, got <class"),
        ({"gate": RoundRobin(4), "top_k": 1, "jitter": 0.1}, ValueError, "jitter, top_k cannot be applied"),
        ({"gate": gates.create("topk", 3, 8)}, ValueError, "gate has num_experts=8 but the layer has num_experts=4"),
        ({"gate": gates.create("topk", 7, 4)}, ValueError, "gate has dim=7 but the layer has dim=3"),
    ],
)
def test_bad_construction(options, error, message):
    with pytest.raises(error, match=message):
        moelab.MoE(**{"dim": 3, "hidden_dim": 5, "num_experts": 4} | options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [[0.0] * 3]}, TypeError, "x must be a tensor, got list"),
        ({"x": torch.zeros(3, 2)}, ValueError, r"x must be \[..., 3\], got \[3, 2\]"),
        ({"x": torch.zeros(2, 3).long()}, TypeError, "x must be floating point, got torch.int64"),
        ({"x": torch.zeros(2, 3).half()}, TypeError, "w1 is torch.float32 but x is torch.float16"),
        ({"x": torch.zeros(2, 3, device="meta")}, ValueError, "x is on meta but the module is on cpu"),
        ({"mask": [True, True]}, TypeError, "mask must be a tensor, got list"),
        ({"mask": torch.ones(2)}, TypeError, "mask must be bool.*got torch.float32"),
        ({"mask": torch.ones(1, 2).bool()}, ValueError, r"mask must be \[2\] on cpu, got \[1, 2\]"),
        ({"mask": torch.ones(2, device="meta").bool()}, ValueError, r"mask must be.*got \[2\] on meta"),
        ({"replay": torch.zeros(2, 2)}, TypeError, "replay must be int32 or int64, got torch.float32"),
        ({"replay": torch.zeros(3, 2).long()}, ValueError, r"replay must be \[2, K\] on cpu, got \[3, 2\]"),
        ({"token_ids": torch.zeros(2)}, TypeError, "token_ids must be int32 or int64, got torch.float32"),
        ({"token_ids": torch.zeros(3).long()}, ValueError, r"token_ids must be \[2\] on cpu, got \[3\]"),
    ],
)
def test_bad_calls(arguments, error, message):
    with pytest.raises(error, match=message):
        moelab.MoE(3, 5, 4)(**{"x": torch.zeros(2, 3)} | arguments)


def test_a_gate_module_that_does_not_fit():
    class Pair(nn.Module):
        def forward(self, x, mask):
            return x.topk(2).indices, x.topk(2).values

    x = torch.zeros(2, 3)
    with pytest.raises(ValueError, match="the gate routes to 8 experts but the layer has 4"):
        moelab.MoE(3, 5, 4, RoundRobin(8))(x)
    with pytest.raises(TypeError, match=r"must return a moelab\.Routing, got tuple"):
        moelab.MoE(3, 5, 4, Pair())(x)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *[(name, "aot_eager") for name in gates.names()],
        *[pytest.param(name, "inductor", marks=pytest.mark.gpu) for name in ("deepseek_v3", "expert_choice", "remoe")],
    ],
)
def test_compiled_equals_eager(device, name, backend):
    layer = build(name, device, capacity_factor=1.25)
    twin, compiled = copy.deepcopy(layer), torch.compile(layer, fullgraph=True, backend=backend)
    for seed in range(2):
        x, mask = tokens(device), None if name == "topk" else lengths_mask(device, (12, 3 + seed))
        torch.manual_seed(seed)
        expected = step(twin, x, mask)
        torch.manual_seed(seed)
        assert_near(step(layer, x, mask, compiled), expected)
        assert_same(layer.gate.pending_demand, twin.gate.pending_demand)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_frozen_router_counts_in_backward_at_any_length(device):
    layer = build("deepseek_v3", device)
    layer.gate.requires_grad_(False)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    first = compiled(tokens(device)).output
    with torch.compiler.set_stance("fail_on_recompile"):
        second = compiled(torch.randn(2, 9, DIM, device=device)).output
    assert layer.gate.pending_demand.sum() == 0
    first.sum().backward()
    assert layer.gate.pending_demand.sum() == 2 * 24
    second.sum().backward()
    assert layer.gate.pending_demand.sum() == 2 * (24 + 18)


@pytest.mark.slow
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("name", ["switch", "expert_choice", "token_rounding", "swipe", "faster", "llama4"])
def test_a_bound_on_the_routes_compiles_for_any_length(device, name):
    layer = build(name, device, **{"jitter": 0} if name == "switch" else {})
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, length in (("default", 12), ("fail_on_recompile", 21)):
        x = torch.randn(2, length, DIM, device=device)
        with torch.compiler.set_stance(stance):
            assert_near(step(layer, x, None, compiled), step(layer, x))


@every_preset
@pytest.mark.usefixtures("poisoned")
def test_a_layer_built_on_meta_starts_as_any_other(device, name):
    with torch.device("meta"):
        layer = moelab.MoE(DIM, HIDDEN, EXPERTS, name, 2)
    expected = moelab.MoE(DIM, HIDDEN, EXPERTS, name, 2).to(device)
    for module in layer.to_empty(device=device).modules():
        getattr(module, "reset_parameters", lambda: None)()
    learned = dict(layer.named_parameters())
    assert all(parameter.abs().max() <= 1 for parameter in learned.values())
    assert_same(layer.state_dict() | learned, expected.state_dict() | learned)


def train_step(layer, x, mask):
    result = step(layer, x, mask)
    result["counts"] = layer.gate.pending_demand.clone()
    moelab.update_gates(layer)
    return result | {"bias": layer.gate.balance_bias.clone()}


@pytest.mark.gpu
@every_preset
@pytest.mark.parametrize("masked", [False, True])
def test_a_cuda_graph_follows_changed_routing(device, name, masked):
    layer, x, mask = build(name, device), tokens(device), lengths_mask(device) if masked else None
    twin, graph, side = copy.deepcopy(layer), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            train_step(layer, x, mask)
    torch.cuda.current_stream().wait_stream(side)
    layer.zero_grad()
    with torch.cuda.graph(graph, stream=side):
        captured = train_step(layer, x, mask)
    twin.load_state_dict(layer.state_dict())

    routings = []
    for seed, lengths in enumerate([(12, 12), (2, 9), (5, 0)]):
        x.copy_(tokens(device))
        if masked:
            mask.copy_(lengths_mask(device, lengths))
        torch.manual_seed(seed + 1)
        graph.replay()
        torch.manual_seed(seed + 1)
        assert_near(captured, train_step(twin, x, mask))
        routings.append(captured["experts"].tolist())
    assert routings[0] != routings[1] != routings[2] or name == "zero"


@pytest.mark.gpu
@every_preset
@pytest.mark.parametrize("masked", [False, True])
def test_a_step_never_waits_for_the_gpu(device, name, masked):
    layer = build(name, device, capacity_factor=1.25, bias=True, shared_experts=1)
    x, mask = tokens(device), lengths_mask(device) if masked else None
    train_step(layer, x, mask)  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = train_step(layer, x, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result["y"].isfinite().all()


def test_a_gate_with_a_slot_for_every_expert_keeps_rows_for_its_routes_alone(device):
    layer, x = moelab.MoE(16, 16, 64, "remoe").to(device), torch.randn(4200, 16, device=device)
    layer.gate.score.bias = torch.nn.Parameter(torch.full((64,), -1.0, device=device))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: kept.append(saved.shape) or saved, lambda saved: saved):
        y, _, routing = layer(x)
    assert [shape[0] for shape in kept if shape[1:] == (32,)] == [routing.demand.sum()]
    assert 0 < routing.demand.sum() < 0.1 * routing.experts.numel()
    assert torch.equal(y, layer.experts(x, routing))
