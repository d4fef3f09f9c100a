"""`fused_moe` against the float64 loop, on every back end."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import CLAMPED, GATED, GPT_OSS, PLAIN, TOLERANCE, Case, activate, relative_error

from moelab.kernels.reference import gemm
from moelab.ops import fused_moe
from moelab.ops.select import listening

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture(params=["reference", "triton", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "triton" and not find_spec("triton"):
        pytest.skip("needs Triton")
    if request.param == "cuda":
        request.getfixturevalue("extension_loaded")
    return request.param


@pytest.fixture
def case(device):
    return Case.random(9, 32, 16, 4, 2, bias=True, device=device)


@pytest.mark.parametrize("activation", [*GATED, *PLAIN, *CLAMPED])
def test_activations(backend, activation, device):
    Case.random(9, 32, 16, 4, 2, out=48, activation=activation, bias=True, device=device).check(backend)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("widened", [False, True])
def test_dtypes_of_the_reference(dtype, widened, device, monkeypatch):
    monkeypatch.setattr(gemm, "_is_emulated", lambda dtype: widened and dtype.itemsize == 2)
    assert Case.random(40, 64, 32, 4, 2, bias=True, dtype=dtype, device=device).check("reference")["y"].dtype == dtype


@given(
    sizes=st.tuples(st.integers(1, 30), st.integers(1, 20), st.integers(1, 20), st.integers(3, 9), st.integers(1, 3)),
    activation=st.sampled_from([*GATED, *PLAIN, *CLAMPED]),
    bias=st.booleans(),
)
def test_any_sizes_in_the_reference(sizes, activation, bias):
    Case.random(*sizes, activation=activation, bias=bias, dtype=torch.float64).check("reference")


@pytest.mark.parametrize(("dim", "hidden", "experts", "k"), [(1025, 17, 2, 1), (1, 1, 1, 1), (32, 192, 17, 16)])
def test_awkward_sizes(backend, dim, hidden, experts, k, device):
    Case.random(3, dim, hidden, experts, k, dtype=torch.float16, device=device).check(backend)


@pytest.mark.parametrize("spare", [0, 5, 1000])
def test_a_bound_on_the_routes_sizes_the_buffers(backend, spare, device):
    case = Case.random(9, 32, 16, 4, 4, bias=True, device=device)
    case.experts[torch.arange(9)[:, None] % 5 <= torch.arange(4)] = -1
    bound = int((case.experts >= 0).sum()) + spare
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        case.check(backend, function=partial(fused_moe, max_routes=bound))
    assert saved[0] == (min(bound, 36), 32)


@pytest.mark.parametrize("bound", [0, 7])
def test_routes_over_the_bound_are_empty_slots(backend, bound, case):
    actual = case.run(backend, function=partial(fused_moe, max_routes=bound))
    case.experts.view(-1)[case.experts.flatten().argsort(stable=True)[bound:]] = -1
    assert all(relative_error(actual[name], tensor) <= 1e-5 for name, tensor in case.expected().items())


def test_weighing_the_inputs(backend, case):
    case.experts[0], case.experts[1, 0] = -1, -1
    case.inputs["x"][0] = case.inputs["weights"][1, 0] = torch.nan
    actual = case.run(backend, function=partial(fused_moe, weigh_inputs=True))
    p = {name: t.double().requires_grad_() for name, t in case.inputs.items()}
    y = torch.zeros_like(case.dy, dtype=torch.float64)
    for t, k in (case.experts >= 0).nonzero().tolist():
        e = case.experts[t, k]
        y[t] += p["w2"][e] @ activate(p["w1"][e] @ (p["weights"][t, k] * p["x"][t]) + p["b1"][e], "swiglu") + p["b2"][e]
    y.backward(case.dy.double())
    expected = {"y": y.detach()} | {name: t.grad for name, t in p.items()}
    assert all(relative_error(actual[name], tensor) <= 1e-5 for name, tensor in expected.items())


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_tanh_gelu_far_from_zero(backend, dtype, device):
    case = Case.random(6, 16, 16, 2, 1, activation="gelu_tanh", dtype=dtype, device=device)
    case.inputs["x"] *= 1000
    case.check(backend)


def test_idle_experts_get_exactly_zero(backend, device):
    sizes = torch.tensor([162, 0, 2577, 446, 0, 83])
    case = Case.random(int(sizes.sum()), 16, 16, 6, 1, bias=True, device=device)
    case.experts = torch.repeat_interleave(sizes)[:, None].to(device)
    grads = case.check(backend)
    assert all(grads[name][[1, 4]].count_nonzero() == 0 for name in ("w1", "w2", "b1", "b2"))


def test_ids_may_repeat_and_slots_be_empty(backend, case):
    case.experts[:3] = torch.tensor([[2, 2], [-1, -1], [-1, 1]])
    case.check(backend)


def test_nan_in_an_empty_slot_or_an_unrouted_token_goes_nowhere(backend, case):
    case.experts[0], case.experts[4, 1], case.experts[-1] = -1, -1, -1
    case.inputs["weights"][case.experts < 0] = torch.nan
    case.inputs["x"][[0, -1]] = case.dy[[0, -1]] = torch.nan
    assert case.check(backend)["y"][0].count_nonzero() == 0


@pytest.mark.parametrize("activation", ["swiglu", "relu", GPT_OSS])
def test_nan_in_a_token_stays_visible_and_in_its_row(backend, activation, device):
    case = Case.random(9, 32, 16, 4, 2, activation=activation, device=device)
    case.inputs["x"][3, 0] = torch.nan
    assert case.forward(backend).isnan().sum(1).tolist() == [0, 0, 0, 32, 0, 0, 0, 0, 0]


def test_all_slots_empty(backend, case):
    case.experts.fill_(-1)
    assert all(tensor.count_nonzero() == 0 for tensor in case.run(backend).values())


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (5, 0)])
def test_no_routes(backend, tokens, k, device):
    results = Case.random(tokens, 32, 16, 4, k, bias=True, device=device).run(backend)
    assert results["y"].shape == (tokens, 32)
    assert all(tensor.count_nonzero() == 0 for tensor in results.values())


def test_strided_inputs(backend, case):
    def spread(tensor):
        return tensor.repeat_interleave(2, -1)[..., 1::2]

    case.inputs = {name: spread(tensor) for name, tensor in case.inputs.items()}
    case.inputs["w2"] = case.inputs["w2"].mT.contiguous().mT
    case.experts, case.dy = spread(case.experts.int()), case.dy[:1].expand_as(case.dy)
    case.check(backend)


def test_unaligned_and_transposed_tensors_at_the_largest_tile(backend, device):
    case = Case.random(130, 64, 32, 2, 1, dtype=torch.float16, device=device)
    for name in ("x", "w2"):
        tensor = case.inputs[name]
        case.inputs[name] = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
    case.inputs["w1"] = case.inputs["w1"].mT.contiguous().mT
    case.check(backend)


@pytest.mark.parametrize(
    ("trained", "skipped"),
    [("x", "weight_grad"), ("weights", "weight_grad"), ("w1", "combine"), ("w2", "matmul"), ("b2", "activation_grad")],
)
def test_frozen_inputs_skip_their_kernels(backend, case, trained, skipped):
    assert set(case.check(backend, frozen=set(case.inputs) - {trained})) == {"y", trained}
    case.inputs[trained].requires_grad_()
    y = case.forward(backend)
    with listening() as heard:
        y.backward(case.dy)
    assert heard
    assert skipped not in [choice.step for choice in heard]


def test_backward_keeps_only_the_inputs_the_pre_activation_and_a_few_indices(backend, case):
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        case.run(backend)
    given = {tensor.data_ptr() for tensor in [*case.inputs.values(), case.experts]}
    pre, *plan = (tensor for tensor in kept if tensor.data_ptr() not in given)
    assert (pre.shape, {tensor.dtype for tensor in plan}) == ((9 * 2, 2 * 16), {torch.int32})
    assert sum(tensor.numel() for tensor in plan) < 5 * 9 * 2


@pytest.mark.parametrize("names", [("w1",), ("w2",), ("w1", "w2")], ids=" ".join)
@pytest.mark.parametrize(("tokens", "compiled"), [(0, False), (9, False), (9, True)])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_transposed_weight_gets_a_transposed_gradient(backend, names, tokens, compiled, device):
    """Or autograd would copy it."""
    case = Case.random(tokens, 32, 16, 4, 2, activation=GPT_OSS, bias=True, device=device).transposed(*names)
    function = torch.compile(fused_moe, fullgraph=True, backend="aot_eager") if compiled else fused_moe
    case.check(backend, function=function)
    weights = [case.inputs[name].requires_grad_() for name in ("w1", "w2")]
    grads = torch.autograd.grad(case.forward(backend), weights, case.dy)
    assert [grad.stride() for grad in grads] == [weight.stride() for weight in weights]


def test_autocast(backend, case, device):
    with torch.autocast(device.type, torch.float16):
        y = fused_moe(**case.inputs | {"w1": case.inputs["w1"].requires_grad_()}, experts=case.experts, backend=backend)
    y.backward(case.dy.half())
    expected, grad = case.expected(), case.inputs["w1"].grad
    assert (y.dtype, grad.dtype) == (torch.float16, torch.float32)
    assert max(relative_error(y, expected["y"]), relative_error(grad, expected["w1"])) < TOLERANCE[torch.float16]


def test_compiles_to_one_graph_for_any_token_count(device):
    compiled = torch.compile(fused_moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 14):
        Case.random(tokens, 32, 16, 4, 2, bias=True, device=device).check("auto", function=compiled)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(3, 3, 32)}, ValueError, r"x must have 2 dimensions, got shape \[3, 3, 32\]"),
        ({"x": torch.ones(9, 31)}, ValueError, r"w1 must be \[E, 2I, D\] = \[4, 32, 31\], got \[4, 32, 32\]"),
        ({"activation": "relu"}, ValueError, r"w1 must be \[E, I, D\]"),
        ({"b2": torch.ones(4, 5)}, ValueError, r"b2 must be .* got \[4, 5\]"),
        ({"weights": torch.ones(9, 3)}, ValueError, r"weights must be .* got \[9, 3\]"),
        ({"w2": torch.ones(0, 32, 16)}, ValueError, "must not be empty"),
        ({"experts": torch.ones(9, 2)}, TypeError, "experts must be .* got torch.float32"),
        ({"experts": [[0, 1]]}, TypeError, "experts must be a tensor, got list"),
        ({"x": torch.ones(9, 32).half()}, TypeError, "w1 is torch.float32 but x is torch.float16"),
        ({"b1": torch.ones(4, 32, device="meta")}, ValueError, "b1 is on meta but x is on cpu"),
        ({"activation": "tanh"}, ValueError, "unknown activation 'tanh'; choose from swiglu"),
        ({"activation": "swiglu(limt=7)"}, ValueError, "any of alpha, limit, shift, interleaved, got 'limt=7'"),
        ({"activation": "swiglu(limit=nan)"}, ValueError, "takes a number .* got 'limit=nan'"),
        ({"activation": "swiglu(alpha=0)"}, ValueError, "a positive and finite alpha"),
        ({"activation": "geglu(limit=7)"}, ValueError, "unknown activation"),
        ({"max_routes": -1}, ValueError, "max_routes must be at least 0, got -1"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens must be at least 1, got 0"),
        ({"chunk_tokens": 2.5}, TypeError, "chunk_tokens must be an integer, got 2.5"),
        ({"backend": "fast"}, ValueError, "unknown backend 'fast'; choose from auto"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    case = Case.random(9, 32, 16, 4, 2)
    with pytest.raises(error, match=message):
        fused_moe(**case.inputs | {"experts": case.experts} | change)


@pytest.mark.parametrize("tokens", [1, 128, 129, 700])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_cpu_few_tokens_and_many_give_the_bits_of_training(tokens, dtype):
    """Up to 256 routes need no plan, and more go in bands. Experts 0 and 7 are idle."""
    case = Case.random(tokens, 32, 16, 8, 2, bias=True, dtype=dtype)
    case.experts[case.experts % 7 == 0] = -1
    case.inputs["weights"][case.experts < 0] = torch.nan
    with listening() as heard:
        y = case.forward("auto")
    assert (heard[0].step, heard[0].backend) == ("decode", "reference" if tokens <= 128 else "none")
    assert torch.equal(y, case.check("auto")["y"])


@pytest.mark.parametrize("tokens", [2, 200])
def test_torchs_default_device_changes_nothing(tokens):
    case = Case.random(tokens, 32, 16, 8, 2, bias=True)
    y, grads = case.forward("auto"), case.run("auto")
    with torch.device("meta"):
        assert torch.equal(case.forward("auto"), y)
        assert all(torch.equal(tensor, grads[name]) for name, tensor in case.run("auto").items())
