"""The router's product against float64. Without a GPU, fp32 products of the same terms stand in for tensor cores."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from oracle import TOLERANCE, relative_error
from torch.autograd import forward_ad

from moelab import gates
from moelab.gates.score import Softmax
from moelab.ops import projection
from moelab.ops.projection import project

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
MANY, LONG = projection._MANY_TOKENS, projection._LONGEST_SUM
every_pair = pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, FP32), (BF16, FP16), (FP16, FP16), (FP16, FP32)])
pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture(autouse=True)
def products(device, monkeypatch):
    """The products that went to the tensor cores."""

    def emulated(left, right):
        assert left.dtype == right.dtype
        assert left.itemsize == 2
        return left.float() @ right.float()

    if device.type == "cpu":
        monkeypatch.setattr(projection, "_has_tensor_cores", lambda device: True)
    wide = Mock(wraps=emulated if device.type == "cpu" else projection._wide_product)
    monkeypatch.setattr(projection, "_wide_product", wide)
    return wide


def operands(device, dtypes=(BF16, BF16), tokens=MANY, dim=64, experts=8):
    x, weight = torch.randn(tokens, dim).to(device, dtypes[0]), torch.randn(experts, dim).to(device, dtypes[1])
    return x, weight, torch.randn(tokens, experts, device=device)


def step(x, weight, d_logits, function=project):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    logits = function(x, weight, None)
    return logits.detach(), *torch.autograd.grad(logits, (x, weight), d_logits)


def assert_as_in_fp32(x, weight, d_logits, function=project):
    """A 16-bit gradient must be the exact one, rounded, but for the few values that lie next to a tie."""
    actual, exact = step(x, weight, d_logits, function), step(x.double(), weight.double(), d_logits.double(), F.linear)
    assert [tensor.dtype for tensor in actual] == [FP32, x.dtype, weight.dtype]
    assert relative_error(actual[0], exact[0]) <= 1e-6
    for grad, expected in zip(actual[1:], exact[1:], strict=True):
        assert relative_error(grad, expected) <= TOLERANCE[grad.dtype]
        assert grad.dtype == FP32 or (grad != expected.to(grad.dtype)).float().mean() <= 0.02


@every_pair
@pytest.mark.parametrize("sizes", [(MANY, 64, 8), (LONG + 1, 67, 5), (2 * LONG, 64, 8), (7, 64, 60), (1, 1, 1)])
def test_logits_and_gradients_are_those_of_fp32(dtypes, sizes, device):
    assert_as_in_fp32(*operands(device, dtypes, *sizes))


@pytest.mark.parametrize(
    ("dtypes", "tokens", "expected"),
    [
        ((BF16, BF16), 1, 2),
        ((BF16, FP32), MANY, 2),
        ((BF16, FP32), 1, 1),
        ((FP16, FP16), 1, 1),
        ((FP16, FP32), MANY, 0),
    ],
)
def test_which_products_use_the_tensor_cores(dtypes, tokens, expected, products, device):
    step(*operands(device, dtypes, tokens))
    assert products.call_count == expected


def test_float16_avoids_tensor_cores_that_are_set_to_sum_in_float16(products, device, request):
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    assert_as_in_fp32(*operands(device, (FP16, FP16)))
    assert not products.called


@pytest.mark.parametrize("dim", [0, 1])
def test_three_terms_are_exact(dim, device):
    values = torch.randn(50, 41, device=device) * torch.logspace(-20, 20, 41, device=device)
    assert torch.equal(sum(projection._split(values, 3, dim).double().chunk(3, dim)), values.double())


def test_gradients_of_logits_beyond_the_range_of_float16(device):
    x, weight, d_logits = operands(device, (FP16, FP16))
    assert_as_in_fp32(x * 2**-10, weight * 2**-10, d_logits * 2**17)


@every_pair
def test_no_tokens(dtypes, device):
    logits, d_x, d_weight = step(*operands(device, dtypes, tokens=0))
    assert (logits.shape, d_x.shape, d_weight.count_nonzero()) == ((0, 8), (0, 64), 0)


def test_strided_operands(device):
    x, weight, d_logits = operands(device)
    assert_as_in_fp32(x.repeat_interleave(2, 1)[:, 1::2], weight.T.contiguous().T, d_logits[:1].expand_as(d_logits))


@pytest.mark.parametrize("trained", range(3), ids=["x", "weight", "bias"])
def test_each_operand_trains_alone(trained, device):
    x, weight, d_logits = operands(device)
    given = [x, weight, weight[:, 0].clone()]
    exact = [tensor.double() for tensor in given]
    given[trained].requires_grad_(), exact[trained].requires_grad_()
    logits, expected = project(*given), F.linear(*exact)
    torch.autograd.backward([logits, expected], [d_logits, d_logits.double()])
    assert relative_error(logits, expected) <= 1e-6
    assert relative_error(given[trained].grad, exact[trained].grad) <= TOLERANCE[BF16]


@every_pair
def test_results_repeat_whatever_autocast_and_the_grad_mode_are(dtypes, device):
    given = operands(device, dtypes)
    expected = step(*given)
    with torch.autocast(device.type, FP16):
        assert all(map(torch.equal, step(*given), expected))
    assert torch.equal(project(*given[:2], None), expected[0])


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("fresh_compiler")
def test_one_graph_gives_the_same_bits_for_any_number_of_tokens(compiler, device):
    compiled = torch.compile(project, fullgraph=True, dynamic=True, backend=compiler)
    for tokens, stance in ((9, "default"), (MANY, "fail_on_recompile")):
        given = operands(device, (BF16, FP32), tokens)
        with torch.compiler.set_stance(stance):
            assert all(map(torch.equal, step(*given, compiled), step(*given)))


@every_pair
def test_the_operators_are_well_formed(dtypes, device):
    x, weight, d_logits = operands(device, dtypes)
    results = [torch.library.opcheck(projection._backward, (d_logits, x, weight, True, True))]
    results.append(torch.library.opcheck(projection._forward, (x.requires_grad_(), weight.requires_grad_())))
    assert {verdict for result in results for verdict in result.values()} == {"SUCCESS"}


def second(function, x):
    (slope,) = torch.autograd.grad(function(x.requires_grad_()).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def mapped_backward(function, x):
    logits = function(x.requires_grad_())
    return torch.vmap(lambda d: torch.autograd.grad(logits, x, d))(torch.stack([logits, -logits]).detach())[0]


@pytest.mark.parametrize(
    "derivative",
    [
        second,
        tangent,
        mapped_backward,
        lambda function, x: torch.func.jacrev(function)(x),
        lambda function, x: torch.func.jacfwd(function)(x),
        lambda function, x: torch.autograd.functional.jacobian(function, x, vectorize=True),
    ],
    ids=["second", "forward mode", "mapped backward", "jacrev", "jacfwd", "batched gradients"],
)
def test_every_way_to_differentiate(derivative, device):
    x, weight, _ = operands(device, tokens=3)
    actual = derivative(lambda x: project(x, weight, None), x.clone())
    torch.testing.assert_close(actual, derivative(lambda x: F.linear(x.float(), weight.float()), x))


@pytest.mark.parametrize("name", ["topk", "gpt_oss", "deepseek_v3", "deepseek_v4", "remoe"])
def test_a_gate_keeps_no_fp32_tokens_and_ignores_nan_padding(name, device):
    gate, x = gates.create(name, 64, 16).to(device, BF16), operands(device, tokens=30)[0]
    mask, kept = torch.arange(30, device=device) % 3 > 0, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        routing = gate(x.masked_fill(~mask[:, None], torch.nan), mask)
    assert [tensor.dtype for tensor in kept if tensor.shape == x.shape] == [BF16]
    expected = gate(x.float(), mask)
    assert torch.equal(routing.experts, expected.experts)
    torch.testing.assert_close((routing.weights, routing.losses), (expected.weights, expected.losses))
    grads = [torch.autograd.grad(r.weights.square().sum() + r.aux_loss, gate.score.weight) for r in (routing, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("how", ["subclass", "method", "hook", "jitter"])
def test_whatever_else_reads_the_tokens_gets_them_in_fp32(how, device):
    gate = gates.create("topk", 64, 8, jitter=0.1 if how == "jitter" else 0.0).to(device, BF16)
    if how == "subclass":
        gate.score.__class__ = type("Tanh", (Softmax,), {"project": lambda self, x: Softmax.project(self, x.tanh())})
    elif how == "method":
        gate.score.project = lambda x: Softmax.project(gate.score, x.tanh())
    elif how == "hook":
        gate.score.register_forward_pre_hook(lambda module, inputs: inputs[0].tanh())

    def logits(x):
        torch.manual_seed(1)
        return gate(x).logits

    x = operands(device, tokens=9)[0]
    assert torch.equal(logits(x), logits(x.float()))


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_gate_has_the_logits_of_the_eager_one(compiler, device):
    gate, x = gates.create("deepseek_v3", 64, 16).to(device, BF16), operands(device, tokens=30)[0]
    actual, expected = torch.compile(gate, fullgraph=True, backend=compiler)(x), gate(x)
    assert torch.equal(actual.logits, expected.logits)
    grads = [torch.autograd.grad(r.weights.square().sum() + r.aux_loss, gate.score.weight) for r in (actual, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [BF16, FP32])
def test_long_sums_on_the_tensor_cores(stored, device):
    x, weight, d_logits = operands(device, (BF16, stored), 16384, 2048, 128)
    actual, exact = step(x, weight, d_logits), step(x.double(), weight.double(), d_logits.double(), F.linear)
    errors = [relative_error(*pair) / TOLERANCE[pair[0].dtype] for pair in zip(actual, exact, strict=True)]
    assert max(errors) <= 1, errors


@pytest.mark.gpu
@every_pair
def test_a_cuda_graph_follows_new_tokens(dtypes, device):
    given = operands(device, dtypes)
    step(*given)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step(*given)
    given[0].normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step(*given)))
