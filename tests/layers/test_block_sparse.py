"""`Experts(block_size=...)` against the float64 loop and the fused path."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import GATED, PLAIN, TOLERANCE, Case, relative_error
from presets import accepted, every_preset, prepared

from moelab import MoE, Routing
from moelab.layers.experts import Experts
from moelab.ops import fused_moe
from moelab.ops.sparse.experts import sparse_moe

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def case(device):
    return Case.random(9, 32, 16, 4, 2, bias=True, device=device)


def layer(x, experts, weights, activation, backend, block_size=64, max_routes=None, weigh_inputs=False, **parameters):
    """The module, called as `fused_moe` is."""
    with torch.device("meta"):
        module = Experts(
            1, 1, 1, activation=activation, bias="b1" in parameters, backend=backend, block_size=block_size
        )
    routing = Routing(experts, weights, None, None, {}, max_routes=max_routes, weigh_inputs=weigh_inputs)
    return torch.func.functional_call(module, parameters, (x, routing))


@pytest.mark.parametrize("activation", [*GATED, *PLAIN])
def test_activations(backend, activation, device):
    Case.random(9, 32, 16, 4, 2, out=48, activation=activation, bias=True, device=device).check(backend, function=layer)


@pytest.mark.parametrize("block_size", [64, 128])
def test_the_block_size_picks_the_path(block_size, case):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape[1:]) or t, lambda t: t):
        case.check("auto", function=partial(layer, block_size=block_size))
    assert (block_size, block_size) in saved
    assert f"block_size={block_size}" in repr(Experts(8, 8, 2, block_size=block_size))


@given(
    sizes=st.tuples(st.integers(1, 200), st.integers(1, 20), st.integers(1, 200), st.integers(3, 9), st.integers(1, 3)),
    activation=st.sampled_from([*GATED, *PLAIN]),
    bias=st.booleans(),
    block_size=st.sampled_from([64, 128]),
)
def test_any_sizes_in_the_reference(sizes, activation, bias, block_size):
    case = Case.random(*sizes, activation=activation, bias=bias, dtype=torch.float64)
    case.check("reference", function=partial(layer, block_size=block_size))


@pytest.mark.parametrize("sizes", [(3, 1, 1, 1, 1), (33, 32, 192, 2, 1)], ids=str)
def test_awkward_sizes(backend, sizes, device):
    case = Case.random(*sizes, dtype=torch.float16, device=device)
    case.check(backend, function=partial(layer, block_size=128))


def test_bfloat16_adds_the_bias_before_it_rounds(device):
    """Or ReLU would open for other values than in the fused path."""
    case = Case.random(300, 64, 128, 4, 2, activation="relu", bias=True, dtype=torch.bfloat16, device=device)
    case.check("auto", function=layer)


@pytest.mark.parametrize("options", [{"weigh_inputs": True}, {"max_routes": 7}, {"max_routes": 0}], ids=str)
def test_options_act_as_in_the_fused_path(backend, options, case):
    case.experts[0], case.experts[1, 0] = -1, -1
    case.inputs["x"][0] = case.inputs["weights"][1, 0] = torch.nan
    actual, expected = (case.run(backend, function=partial(function, **options)) for function in (layer, fused_moe))
    assert all(relative_error(actual[name], tensor) <= 1e-5 for name, tensor in expected.items())


def test_repeated_ids_empty_slots_and_idle_experts(backend, case):
    case.experts[case.experts == 1] = 0
    case.experts[:3] = torch.tensor([[-1, -1], [2, 2], [-1, 3]])
    case.inputs["weights"][[0, 0, 2], [0, 1, 0]] = case.inputs["x"][0] = case.dy[0] = torch.nan
    case.inputs["w1"][1] = case.inputs["b2"][1] = torch.nan
    results = case.check(backend, function=layer)
    assert results["y"][0].count_nonzero() == 0
    assert all(results[name][1].count_nonzero() == 0 for name in ("w1", "w2", "b1", "b2"))


def test_nan_in_a_token_stays_visible_and_in_its_row(backend, case):
    case.inputs["x"][3, 0] = torch.nan
    assert case.run(backend, function=layer)["y"].isnan().sum(1).tolist() == [0, 0, 0, 32, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (5, 0), (5, 2)])
def test_no_routes(backend, tokens, k, device):
    case = Case.random(tokens, 32, 16, 4, k, bias=True, device=device)
    case.experts.fill_(-1)
    results = case.run(backend, function=layer)
    assert results["y"].shape == (tokens, 32)
    assert all(tensor.count_nonzero() == 0 for tensor in results.values())


def test_strided_inputs(backend, case):
    case.inputs = {name: tensor.repeat_interleave(2, -1)[..., 1::2] for name, tensor in case.inputs.items()}
    case.experts, case.dy = case.experts.int().mT.contiguous().mT, case.dy[:1].expand_as(case.dy)
    case.check(backend, function=layer)


@pytest.mark.parametrize("trained", ["x", "w1", "b1", "w2", "b2", "weights"])
def test_one_input_is_trained(trained, case):
    assert set(case.check("auto", frozen=set(case.inputs) - {trained}, function=layer)) == {"y", trained}


def test_autocast(backend, case, device):
    case.dy = case.dy.half()
    with torch.autocast(device.type, torch.float16):
        results = case.check(backend, TOLERANCE[torch.float16], function=layer)
    assert (results["y"].dtype, results["w1"].dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_to_one_graph_for_any_token_count(compiler, device):
    module = Experts(32, 16, 4, bias=True, block_size=64).to(device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)

    def function(x, experts, weights, activation, backend, **parameters):
        return torch.func.functional_call(
            compiled,
            {f"_orig_mod.{name}": t for name, t in parameters.items()},
            (x, Routing(experts, weights, x, x, {})),
        )

    for tokens, stance in ((9, "default"), (150, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            Case.random(tokens, 32, 16, 4, 2, bias=True, device=device).check("auto", function=function)


@every_preset
def test_a_layer_agrees_with_the_fused_path_under_every_gate(name):
    def results(block_size):
        torch.manual_seed(0)
        moe = MoE(16, 24, 16, name, bias=True, block_size=block_size, **accepted(name))
        prepared(moe.gate, 0.3)
        x = torch.randn(2, 20, 16, requires_grad=True)
        y = moe(x, torch.rand(2, 20) > 0.2).output
        y.square().sum().backward()
        return [y, x.grad, *(parameter.grad for parameter in moe.parameters() if parameter.grad is not None)]

    assert all(relative_error(*pair) <= 1e-5 for pair in zip(results(64), results(None), strict=True))


def test_bad_arguments_are_named(case):
    with pytest.raises(ValueError, match="block_size must be one of 64, 128, got 100"):
        Experts(8, 8, 2, block_size=100)
    case.inputs["x"] = case.inputs["x"].half()
    with pytest.raises(TypeError, match=r"w1 is torch\.float32 but x is torch\.float16"):
        case.run("auto", function=layer)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "block_size"), [(4, 64), (2048, 128)])
def test_a_cuda_graph_replays_with_changed_routing(tokens, block_size, device):
    case = Case.random(tokens, 256, 128, 8, 2, bias=True, dtype=torch.bfloat16, device=device)
    function = partial(layer, block_size=block_size)
    case.run("auto", function=function)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run("auto", function=function)
    case.experts.copy_(torch.randint_like(case.experts, -1, 3))
    graph.replay()
    assert all(torch.equal(replayed[name], tensor) for name, tensor in case.check("auto", function=function).items())


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize(
    ("tokens", "dim", "hidden", "experts", "block_size"),
    [
        (530000, 4096, 64, 11, 64),
        (530000, 64, 4096, 11, 128),
        (530000, 64, 4096, 11, 64),
        (530000, 4097, 17, 11, 128),
        (530000, 17, 4097, 11, 64),
        (600, 4096, 4096, 130, 128),
        (600, 4097, 4097, 130, 128),
    ],
    ids=["rows", "blocks-128", "blocks-64", "rows-by-pointers", "blocks-by-pointers", "weights", "weights-by-pointers"],
)
def test_past_two_to_the_31(tokens, dim, hidden, experts, block_size, device):
    """The last tokens go to the last expert, so their offsets are the largest. They must not feel the others."""
    if torch.cuda.get_device_properties(device).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    case = Case.random(tokens, dim, hidden, experts, 1, activation="gelu", dtype=torch.bfloat16, device=device)
    case.experts.clamp_(max=experts - 2)[-300:] = experts - 1
    actual = case.run("auto", function=partial(sparse_moe, block_size=block_size))
    inputs = {name: t[-1:] if name in ("w1", "w2") else t[-300:] for name, t in case.inputs.items()}
    for name, expected in Case(inputs, case.experts[-300:] * 0, case.dy[-300:], "gelu").expected().items():
        assert relative_error(actual[name][-len(expected) :], expected) <= 1e-2, name
    del case, actual, inputs
    torch.cuda.empty_cache()
