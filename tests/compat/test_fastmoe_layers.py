"""FastMoE's layers against a float64 reference that runs every expert on every token."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import TOLERANCE, relative_error
from torch import nn

from moelab.compat import fastmoe as fmoe
from moelab.compat.fastmoe import transformer
from moelab.compat.fastmoe.transformer import _Expert

T, D, H, E = 24, 16, 32, 4


@pytest.fixture
def x(device):
    return torch.randn(T, D).to(device).requires_grad_()


@pytest.fixture
def mlp(device):
    def build(**options):
        layer = fmoe.FMoETransformerMLP(E, D, H, **options)
        for parameter in layer.parameters():
            nn.init.normal_(parameter, std=0.3)
        return layer.to(device)

    return build


@pytest.fixture
def fused_calls(monkeypatch):
    """The activation of each call to the fused kernels."""
    calls, fused_moe = [], transformer.fused_moe

    def recorded(*args, **options):
        calls.append(options["activation"])
        return fused_moe(*args, **options)

    monkeypatch.setattr(transformer, "fused_moe", recorded)
    return calls


def two_layers(expert, j, x):
    hidden = expert.activation(x @ expert.htoh4.weight[j].T + expert.htoh4.bias[j])
    return hidden @ expert.h4toh.weight[j].T + expert.h4toh.bias[j]


def mlp_expert(layer, e, x):
    return two_layers(layer.experts[e], 0, x)


def dense(layer, x, ids, weights, expert=mlp_expert):
    ids, weights = ids.view(len(x), -1), weights.view(len(x), -1)
    return sum((weights * (ids == e)).sum(1, keepdim=True) * expert(layer, e, x) for e in range(layer.num_expert))


def assert_matches_dense(layer, x, expert=mlp_expert):
    """The output, and the gradients of the input and of all parameters. The reference gates in float64 too."""
    twin, x64 = copy.deepcopy(layer).double(), x.detach().double().requires_grad_()
    y, expected = layer(x), dense(twin, x64, *twin.gate(x64), expert)
    dy = torch.randn(y.shape).to(y)
    grads = torch.autograd.grad(y, [x, *layer.parameters()], dy, materialize_grads=True)
    expected_grads = torch.autograd.grad(expected, [x64, *twin.parameters()], dy.double(), materialize_grads=True)
    errors = [relative_error(*pair) for pair in zip([y, *grads], [expected, *expected_grads], strict=True)]
    assert all(error <= TOLERANCE[x.dtype] for error in errors), errors


@pytest.mark.parametrize(
    ("activation", "fused"),
    [
        (nn.GELU(), ["gelu"]),
        (F.gelu, ["gelu"]),
        (nn.ReLU(), ["relu"]),
        (F.relu, ["relu"]),
        (nn.GELU("tanh"), []),
        (nn.SiLU(), []),
        (nn.PReLU(), []),
        (nn.Sequential(nn.ReLU(), nn.Dropout(0)), []),
        (torch.tanh, []),
    ],
)
def test_any_activation_works_and_the_known_ones_are_fused(activation, fused, mlp, x, fused_calls):
    assert_matches_dense(mlp(activation=activation), x)
    assert fused_calls == fused


@pytest.mark.parametrize("activation", [F.gelu, F.silu])
@pytest.mark.parametrize(
    ("gate", "top_k"),
    [
        (fmoe.NoisyGate, 2),
        (partial(fmoe.GShardGate, capacity=(0.5, 0.5)), 2),
        (partial(fmoe.DCGate, capacity=(0.5, 0.5)), 2),
        (partial(fmoe.SwitchGate, capacity=(0.5, 0.5)), 1),
        (fmoe.ZeroGate, 2),
        (fmoe.SwipeGate, 2),
        (fmoe.FasterGate, 2),
        (fmoe.gen_faster_gate(0), 2),
    ],
)
def test_every_gate_serves_both_paths(gate, top_k, activation, mlp, x):
    assert_matches_dense(mlp(gate=gate, top_k=top_k, activation=activation).eval(), x)


def test_swipe_in_training_reaches_the_right_experts(mlp, x):
    assert_matches_dense(mlp(gate=fmoe.SwipeGate), x)


@pytest.mark.parametrize("activation", [F.gelu, F.silu])
def test_shapes_types_and_empty_batches(activation, mlp, x, device):
    layer = mlp(activation=activation)
    y = layer(x)
    assert torch.equal(layer(x.view(2, 3, 4, D)), y.view(2, 3, 4, D))
    with torch.autocast(device.type, torch.bfloat16):
        low = layer(x)
    assert low.dtype == torch.bfloat16
    assert relative_error(low, y.double()) <= TOLERANCE[torch.bfloat16]
    empty = layer(x[:0])
    empty.sum().backward()
    assert empty.shape == (0, D)
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_a_changed_expert_is_not_passed_over_by_the_kernels(mlp, x, fused_calls):
    class Doubled(fmoe.FMoETransformerMLP):
        def expert_fn(self, inp, fwd_expert_count):
            return 2 * super().expert_fn(inp, fwd_expert_count)

    mixed, hooked, doubled = mlp(), mlp(), Doubled(E, D, H).to(x.device)
    mixed.experts[1].activation = nn.ReLU()
    assert_matches_dense(mixed, x)
    hooked.experts[2].h4toh.register_forward_hook(lambda module, args, output: -output)
    assert_matches_dense(hooked, x, lambda layer, e, x: mlp_expert(layer, e, x) * (-1 if e == 2 else 1))
    assert_matches_dense(doubled, x, lambda layer, e, x: 2 * mlp_expert(layer, e, x))
    patched, single, watched, seen = mlp(), mlp(), mlp(), []
    for expert in patched.experts:
        expert.forward = lambda rows, count: 0 * rows
    single.expert_fn_single = lambda rows, count, j: 0 * rows
    assert not patched(x).any()
    assert not single(x).any()
    watched.experts[0].register_full_backward_hook(lambda *grads: seen.append(grads))
    watched(x.requires_grad_()).sum().backward()
    assert len(seen) == 1
    assert fused_calls == []


class Narrow(nn.Module):
    def __init__(self, d_model, hidden=5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(d_model, hidden), nn.Tanh(), nn.Linear(hidden, 3))

    def forward(self, rows, count):
        assert (count.tolist(), count.device.type) == ([len(rows)], "cpu")
        return self.net(rows)


@pytest.mark.parametrize(("expert", "count"), [(Narrow, E), ([Narrow, partial(Narrow, hidden=7), Narrow], 3)])
def test_experts_from_a_factory_or_a_list(expert, count, x):
    layer = fmoe.FMoE(E, D, expert=expert, top_k=3).to(x.device)
    assert layer.num_expert == layer.gate.tot_expert == count
    assert_matches_dense(layer, x, lambda layer, e, x: layer.experts[e].net(x))


def test_a_subclass_supplies_fused_experts(x):
    class Fused(fmoe.FMoE):
        def __init__(self):
            super().__init__(num_expert=E, d_model=D)
            self.experts = _Expert(E, D, H, nn.SiLU())
            nn.init.normal_(self.experts.htoh4.bias)

    assert_matches_dense(Fused().to(x.device), x, lambda layer, e, x: two_layers(layer.experts, e, x))


class FlatGate(fmoe.BaseGate):
    """In the form of early FastMoE."""

    def __init__(self, d_model, num_expert, world_size, k):
        super().__init__(num_expert, world_size)
        self.router, self.k = nn.Linear(d_model, self.tot_expert), k

    def forward(self, x):
        weights, ids = self.router(x).sigmoid().topk(self.k)
        return ids.flatten(), weights[:, None]


class LimitedGate(fmoe.NaiveGate):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

    def forward(self, x):
        ids, _, logits = super().forward(x, return_all_scores=True)
        return fmoe.limit_by_capacity(ids, self.num_expert, self.world_size, 7)[2], logits.softmax(1).gather(1, ids)


@pytest.mark.parametrize("gate", [FlatGate, LimitedGate])
@pytest.mark.parametrize("activation", [F.gelu, F.silu])
def test_a_gate_of_ones_own(gate, activation, mlp, x):
    assert_matches_dense(mlp(gate=gate, activation=activation), x)


@pytest.mark.parametrize(
    "gate", [fmoe.NaiveGate, fmoe.SwipeGate, LimitedGate, fmoe.FasterGate, fmoe.gen_faster_gate(0)]
)
def test_the_layers_options_reach_the_gate(gate):
    built = fmoe.FMoE(E, D, gate=gate, top_k=3, gate_bias=False).gate
    assert (built.top_k, built.gate.bias, getattr(built, "node_rank", 0)) == (3, None, 0)


@pytest.mark.parametrize("parent", [fmoe.FasterGate, fmoe.GShardGate])
def test_options_pass_through_a_subclass_and_a_partial(parent):
    class Child(parent):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    assert all(fmoe.FMoE(E, D, gate=gate, gate_bias=False).gate.gate.bias is None for gate in (Child, partial(Child)))


def test_a_partial_keeps_its_options():
    assert fmoe.FMoE(E, D, gate=partial(fmoe.SwitchGate, topk=1, gate_bias=False)).gate.gate.bias is None


@pytest.mark.parametrize("fused", [False, True])
def test_nested_tensors(fused, x):
    class FirstGate(fmoe.NaiveGate):
        def __init__(self, d_model, num_expert, world_size, top_k=2):
            super().__init__(d_model, num_expert, world_size, top_k)

        def forward(self, inp):
            return super().forward(inp["x"])

    class Pair(nn.Module):
        def __init__(self, d_model, count=1):
            super().__init__()
            self.linear = fmoe.FMoELinear(count, d_model, 3, bias=False)

        def forward(self, inp, count):
            return [self.linear(inp["x"], count), inp["rest"][0][:, None].float()]

    layer = fmoe.FMoE(E, D, gate=FirstGate, expert=None if fused else Pair)
    if fused:
        layer.experts = Pair(D, E)
    inp = {"x": x, "rest": (torch.arange(T, device=x.device),)}
    y, positions = layer.to(x.device)(inp)
    weight = torch.cat(list(layer.experts.parameters())).double()
    expected = dense(layer, x.double(), *layer.gate(inp), lambda layer, e, x: x @ weight[e].T)
    assert relative_error(y, expected) <= TOLERANCE[torch.float32]
    torch.testing.assert_close(positions[:, 0], inp["rest"][0].float())


@pytest.mark.parametrize("activation", [F.gelu, F.silu])
def test_masked_tokens_take_their_values_and_the_hook_sees_the_gate(activation, mlp, x):
    mask, value, seen = torch.arange(T) % 4, torch.randn(D, device=x.device, requires_grad=True), []
    layer = mlp(activation=activation, mask=mask.view(2, -1), mask_dict={1: value, 2: 0.5})
    layer.gate_hook = lambda *args: seen.append(args)
    y = layer(x)
    ((ids, weights, third),) = seen
    assert third is None
    assert torch.equal(ids, layer.gate(x)[0])
    expected = dense(layer, x, ids, weights).detach()
    expected[1::4], expected[2::4], expected[3::4] = value.detach(), 0.5, 0
    assert relative_error(y, expected.double()) <= TOLERANCE[torch.float32]
    torch.testing.assert_close(torch.autograd.grad(y.sum(), value)[0], torch.full_like(value, T / 4))
    layer.mask_dict = None
    with pytest.warns(UserWarning, match="mask is ignored"):
        assert layer(x)[3].any()


SHAPES = {"htoh4.weight": (H, D), "htoh4.bias": (H,), "h4toh.weight": (D, H), "h4toh.bias": (D,)}


@pytest.mark.parametrize("stacked", [False, True])
def test_fastmoes_checkpoints_load_strictly(stacked):
    experts = {name: torch.randn(E, *shape) for name, shape in SHAPES.items()}
    gate = {"0.gate.gate.weight": torch.randn(E, D), "0.gate.gate.bias": torch.randn(E)}
    current = {f"0.experts.{e}.{name}": value[e : e + 1] for e in range(E) for name, value in experts.items()} | gate
    given = {f"0.experts.{name}": value for name, value in experts.items()} | gate if stacked else current
    model, keys = nn.Sequential(fmoe.FMoETransformerMLP(E, D, H)), list(given)
    model.load_state_dict(given, strict=True)
    assert list(given) == keys
    assert list(model.state_dict()) == [name for name, _ in model.named_parameters()] == list(current)
    torch.testing.assert_close(dict(model.state_dict()), current, rtol=0, atol=0)


def test_parameters_are_tagged(mlp):
    for options, tag in (({}, "none"), ({"expert_dp_comm": "dp"}, "dp")):
        tags = {(name.split(".")[0], parameter.dp_comm) for name, parameter in mlp(**options).named_parameters()}
        assert tags == {("experts", tag), ("gate", "gate")}


def test_linear_starts_at_fastmoes_scale():
    linear = fmoe.FMoELinear(E, D, H)
    assert linear.weight.abs().max().item() == pytest.approx((D * H) ** -0.5, rel=0.01)
    assert not linear.bias.any()


class Lossy(nn.Module):
    def forward(self, rows, count):
        return rows[:0]


class ShortGate(fmoe.ZeroGate):
    def forward(self, x):
        return super().forward(x[1:])


X, Small = torch.zeros(3, D), partial(fmoe.FMoETransformerMLP, E, D, H)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Small(world_size=2)(X), RuntimeError, "world_size=2 needs a process group"),
        (lambda: Small(activation=nn.ReLU), TypeError, "activation must be a module or a function"),
        (lambda: Small(gate=fmoe.NaiveGate(D, E, 1)), TypeError, "gate must be a class or a function"),
        (lambda: Small()(X.T), ValueError, r"\[\.\.\., 16\], got \[16, 3\]"),
        (lambda: Small(mask=torch.zeros(4), mask_dict={})(X), ValueError, "each of 3 tokens"),
        (lambda: Small(gate=ShortGate)(X), ValueError, r"ids and weights \[3, K\], got \[2, 2\]"),
        (lambda: fmoe.FMoE(E, D)(X), ValueError, "no experts"),
        (lambda: fmoe.FMoE(E, D, expert=[]), ValueError, "num_expert"),
        (lambda: fmoe.FMoE(E, D, expert=Narrow(D)), TypeError, "expert must be a class or a function"),
        (lambda: fmoe.FMoE(E, D, expert=Narrow)([X, X[1:]]), ValueError, "as many rows"),
        (lambda: fmoe.FMoE(E, D, expert=lambda _: Lossy())(X), ValueError, "took 6 rows but returned 0"),
        (lambda: fmoe.FMoELinear(2, D, H)(X, torch.tensor([1, 1])), ValueError, r"got \[1, 1\] and \[3, 16\]"),
    ],
)
def test_bad_input_names_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_gate_gets_k_by_position_whatever_it_calls_it():
    class Short(fmoe.NaiveGate):
        def __init__(self, d_model, num_expert, world_size, k, **options):
            super().__init__(d_model, num_expert, world_size, top_k=k, **options)

    layer = fmoe.FMoETransformerMLP(num_expert=4, d_model=8, d_hidden=8, gate=Short, top_k=3)
    assert layer.gate(torch.randn(5, 8))[0].shape == (5, 3)


def test_the_smaller_names():
    weight = torch.tensor([[[2.0]], [[3.0]]])
    assert fmoe.linear.MOELinear.apply(torch.ones(3, 1), torch.tensor([1, 2]), weight).tolist() == [[2], [3], [3]]
    assert fmoe.NoisyGate(4, 2, 1).cv_squared(torch.tensor([1, 3])) == 0.5
    with pytest.raises(RuntimeError, match="not initialised"):
        fmoe.utils.get_torch_default_comm()
