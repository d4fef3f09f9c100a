"""Gates on the extension equal gates in torch. Without a GPU the same calls reach the operators' twins."""

import copy
import math
from types import MethodType

import pytest
import torch
from functorch.compile import make_boxed_func
from presets import accepted, every_preset, prepared
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import moelab
from moelab import gates
from moelab.gates.capacity import DropOverflow
from moelab.gates.score import Softmax
from moelab.gates.select import GroupLimitedTopK, TopK
from moelab.gates.weigh import ScoreWeights
from moelab.kernels.cuda import routing as extension
from moelab.ops import backends


@pytest.fixture(autouse=True)
def cuda_backend(device, monkeypatch, extension_loaded):
    if device.type == "cpu":
        monkeypatch.setattr(backends, "extension_obstacle", lambda device: None)
        gate = extension.gate  # autograd must not see through the twin, as it cannot through the kernel
        monkeypatch.setattr(extension, "gate", lambda logits, *rest: gate(logits.detach(), *rest))


class Launches(TorchDispatchMode):
    """The names of the extension's operators that run, apart from the histogram that every gate uses."""

    def __enter__(self):
        self.names = []
        super().__enter__()
        return self.names

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        namespace, _, name = operator.name().partition("::")
        if namespace == "moelab" and name in ("route", "gate", "gate_grad", "prune", "swipe", "prices", "auction"):
            self.names.append(name)
        return operator(*args, **kwargs or {})


def step(gate, x, mask=None):
    torch.manual_seed(1)
    x = x.clone().requires_grad_()
    routing = gate(x, mask)
    loss = (routing.weights * (routing.experts * 0.7).sin()).sum() + routing.aux_loss + 0 * x.nan_to_num().sum()
    return routing, torch.autograd.grad(loss, [x, *gate.parameters()], materialize_grads=True)


def assert_same_as_in_torch(gate, x, mask=None):
    plain = copy.deepcopy(gate)
    plain.backend = "reference"
    (actual, grads), (expected, plain_grads) = step(gate, x, mask), step(plain, x, mask)
    for name in ("experts", "chosen", "demand"):
        torch.testing.assert_close(getattr(actual, name), getattr(expected, name))
    assert actual.max_routes == expected.max_routes
    torch.testing.assert_close((actual.weights, actual.losses), (expected.weights, expected.losses))
    torch.testing.assert_close(grads, plain_grads, rtol=1e-5, atol=2e-5)


@every_preset
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"capacity_factor": 0.8},
        {"capacity_factor": 0.8, "renormalize": "after"},
        {"z_weight": 0.1, "balance_weight": 0.5, "balance_scope": "sequence"},
    ],
    ids=["default", "capacity", "after", "losses"],
)
def test_every_preset_routes_as_it_does_in_torch(name, options, device):
    gate = prepared(gates.create(name, 8, 32, backend="cuda", **accepted(name, **options)), 0.5).to(device)
    gate.balance_bias.normal_(std=0.02)
    mask = torch.rand(3, 20, device=device) > 0.2
    assert_same_as_in_torch(gate, torch.randn(3, 20, 8, device=device).where(mask[..., None], math.nan), mask)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("mixtral", {}, ["gate", "gate_grad"]),
        ("llama4", {}, ["gate", "gate_grad"]),
        ("deepseek_v3", {}, ["gate", "gate_grad"]),
        ("gshard", {}, ["gate", "prune", "gate_grad"]),
        ("swipe", {}, ["gate", "swipe", "swipe"]),
        ("noisy_topk", {}, ["route"]),
        ("base", {}, ["prices", "auction"]),
        ("mixtral", {"backend": "triton"}, []),
        ("swipe", {"backend": "reference", "capacity_factor": 1.0}, []),
    ],
)
def test_what_the_layers_gate_launches(name, options, expected, device):
    gate = moelab.MoE(8, 8, 32, name, **accepted(name, **options)).gate.to(device)
    with Launches() as names:
        step(gate, torch.randn(9, 8, device=device))
    assert names == expected


@pytest.mark.parametrize(
    ("num_experts", "select", "dtype"),
    [
        (1025, TopK(2), torch.float32),
        (16, TopK(2), torch.float64),
        (16, GroupLimitedTopK(16, 2, 4, 2, group_k=3), torch.float32),
    ],
)
def test_torch_serves_what_the_router_has_no_kernel_for(num_experts, select, dtype, device):
    gate = gates.Gate(score=Softmax(8, num_experts), select=select, weigh=ScoreWeights(), backend="cuda")
    with Launches() as names:
        assert_same_as_in_torch(gate.to(device, dtype), torch.randn(9, 8, device=device, dtype=dtype))
    assert names == []


@pytest.mark.parametrize("stage", ["score", "select", "weigh", "losses.balance", "losses.z"])
@pytest.mark.parametrize("how", ["subclass", "method", "hook"])
def test_a_changed_stage_is_not_fused_away(stage, how, device):
    gate = gates.create("mixtral", 8, 16, backend="cuda").to(device)
    module = gate.get_submodule(stage)

    def change(result):
        return (
            type(result)(result.logits, result.values.flip(1))
            if stage == "score"
            else result.flip(0)
            if result.dim()
            else 2 * result
        )

    if how == "hook":
        module.register_forward_hook(lambda module, inputs, result: change(result))
    elif how == "method":
        module.forward = MethodType(lambda self, *args: change(type(self).forward(self, *args)), module)
    else:
        base = type(module)
        module.__class__ = type("Changed", (base,), {"forward": lambda *args: change(base.forward(*args))})
    assert_same_as_in_torch(gate, torch.randn(9, 8, device=device))


@pytest.mark.parametrize("scale", [0.0, torch.nn.Parameter(torch.tensor(2.0))], ids=["zero", "learned"])
def test_a_scale_set_afterwards(scale, device):
    gate = gates.create("mixtral", 8, 16, backend="cuda")
    gate.weigh.scale = copy.deepcopy(scale)
    assert_same_as_in_torch(gate.to(device), torch.randn(9, 8, device=device))


def test_a_subclass_may_give_a_fixed_limit(device):
    gate = gates.create("mixtral", 8, 4, backend="cuda").to(device)
    gate.capacity.append(type("Fixed", (DropOverflow,), {"limit": lambda *_: 3})(1.0, top_k=2))
    routing = gate.route(torch.zeros(9, 4, device=device), torch.arange(9, device=device) > 0)
    assert routing.experts.tolist() == [[-1, -1]] + [[0, 1]] * 3 + [[-1, -1]] * 5


class Weights(torch.nn.Module):
    def __init__(self, backend):
        super().__init__()
        self.gate = gates.create("mixtral", 8, 16, backend=backend)

    def forward(self, logits):
        return self.gate.route(logits).weights[:, 0].sum()


def backward(function, logits):
    leaf = logits.clone().requires_grad_()
    return torch.autograd.grad(function(leaf).sum(), leaf)


def tangent(module, logits):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(logits, logits))).tangent


def edited(module, logits):
    routing = module.gate.route(logits)
    routing.experts[0] = -1
    return routing.weights.mul_(2)[:, 0]


@pytest.mark.parametrize(
    "derivative",
    [
        lambda module, logits: torch.func.grad(module)(logits),
        lambda module, logits: torch.func.jvp(module, (logits,), (logits,))[1],
        lambda module, logits: backward(torch.func.vmap(module), logits[:, None]),
        lambda module, logits: backward(torch.export.export(module, (logits,)).module(), logits),
        lambda module, logits: backward(lambda leaf: edited(module, leaf), logits),
        tangent,
    ],
    ids=["grad", "jvp", "vmap", "export", "edited in place", "forward mode"],
)
def test_every_way_to_differentiate(derivative, device):
    logits = torch.randn(9, 16, device=device)
    actual, expected = (derivative(Weights(backend).to(device), logits) for backend in ("cuda", "reference"))
    assert expected is not None
    torch.testing.assert_close(actual, expected)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_gate_is_still_fused(device):
    graphs = []
    compiled = torch.compile(Weights("cuda").to(device), fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    compiled(torch.randn(9, 16, device=device))
    assert "moelab.gate" in graphs[0].code


@pytest.mark.parametrize("name", ["mixtral", "olmoe", "deepseek_v3", "deepseek_v4"])
def test_second_derivatives(name, device):
    logits, results = torch.randn(9, 16, device=device, requires_grad=True), []
    for backend in ("cuda", "reference"):
        routing = gates.create(name, 8, 16, backend=backend, balance_weight=5, z_weight=1).to(device).route(logits)
        (slope,) = torch.autograd.grad(routing.weights.square().sum() + routing.aux_loss, logits, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), logits))
    torch.testing.assert_close(*results)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("deepseek_v3", {}), ("switch", {"jitter": 0.0}), ("swipe", {})])
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_serves_any_number_of_tokens(name, options, device):
    gate = gates.create(name, 8, 32, backend="cuda", **options).to(device)
    compiled = torch.compile(gate, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (11, 23):
        x = torch.randn(tokens, 8, device=device)
        with torch._dynamo.config.patch(error_on_recompile=True):
            (actual, grads), (expected, eager_grads) = step(compiled, x), step(gate, x)
        torch.testing.assert_close(
            (actual.experts, actual.weights, grads), (expected.experts, expected.weights, eager_grads)
        )


def test_a_layers_named_backend_reaches_a_built_gate():
    assert moelab.MoE(8, 8, 4, gates.create("topk", 8, 4), backend="reference").gate.backend == "reference"
    assert moelab.MoE(8, 8, 4, gates.create("topk", 8, 4, backend="reference")).gate.backend == "reference"
    with pytest.raises(ValueError, match="unknown backend 'cude'"):
        gates.create("topk", 8, 4, backend="cude")


@pytest.mark.parametrize("name", ["gshard", "remoe", "noisy_topk"])
@pytest.mark.usefixtures("fresh_compiler", "poisoned")  # the latter is deterministic mode
def test_in_deterministic_mode_a_compiled_gate_adds_by_no_scatter(name, device):
    """The compiler would leave each to a sort."""
    gate, x, graphs = gates.create(name, 8, 16, backend="cuda").to(device).eval(), torch.randn(11, 8, device=device), []
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph))
    (actual, grads), (expected, eager_grads) = step(torch.compile(gate, backend=backend), x), step(gate, x)
    torch.testing.assert_close((actual.weights, actual.losses, grads), (expected.weights, expected.losses, eager_grads))
    assert ["scatter_add" in graph.code for graph in graphs] == [False, False]
