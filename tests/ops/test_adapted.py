"""Quantised weights and adapters through the passes: every gradient, and the promises that plain weights have."""

from functools import partial

import pytest
import torch
from four_bit import Adapted, real_numbers
from oracle import TOLERANCE, Case, activate, case_with, relative_error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from moelab.kernels import nibbles
from moelab.kernels.schemes import EIGHT_BIT, FOUR_BIT
from moelab.kernels.weight import Adapter, Weight, dequantize, quantize_weight
from moelab.ops.experts import routed_experts, unfused_experts

LOADS = [3, 0, 40, 7]
ROUNDED_ROWS = 0.1  # 8-bit experts also quantise their rows, which the loop does not


@pytest.fixture
def case(device):
    return case_with(LOADS, 128, 128, 48, bias=True, device=device)


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_the_twin_decodes_as_the_format_says(scheme, device):
    made = quantize_weight(torch.randn(2, 5, 256, device=device), FOUR_BIT[scheme])
    made.values.random_(256)
    assert torch.equal(dequantize(made, torch.float64), real_numbers(made.values, made.scales))
    assert torch.equal(nibbles.pack(nibbles.unpack(made.values)), made.values)


@pytest.mark.parametrize("scheme", EIGHT_BIT)
@pytest.mark.parametrize("depth", [7, 256, 598])
def test_an_8_bit_weight_widens_to_what_it_was(scheme, depth, device):
    weight = torch.randn(2, 2 * 136, depth, device=device) * torch.rand(2, 2 * 136, 1, device=device)
    widened = dequantize(quantize_weight(weight, EIGHT_BIT[scheme], 2), torch.float32, 2)
    assert relative_error(widened, weight.double()) <= (0.01 if "int8" in scheme else 0.03)


@pytest.mark.parametrize("scheme", [None, *FOUR_BIT])
@pytest.mark.parametrize(("rank", "adapted"), [(0, ()), (5, ("w1",)), (16, ("w2",)), (20, ("w1", "w2"))])
@pytest.mark.usefixtures("poisoned")
def test_every_gradient(scheme, rank, adapted, case):
    adapted = Adapted(case, scheme, rank, adapted)
    grads = adapted.check("reference")
    assert relative_error(adapted.check("reference", trains=False)["y"], grads["y"].double()) <= 1e-6
    assert all(grads[name][1].count_nonzero() == 0 for name in adapted.factors)


@pytest.mark.parametrize("scheme", EIGHT_BIT)
@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.parametrize("loads", [LOADS, [300, 200]], ids=["few", "many"])
def test_8_bits_pass_gradients_straight_through(scheme, rank, loads, device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    adapted = Adapted(case_with(loads, 384, 128, 48, dtype=dtype, device=device), scheme, rank)
    trained, inferred = (adapted.check("auto", ROUNDED_ROWS, trains=trains)["y"] for trains in (True, False))
    assert device.type == "cuda" or relative_error(trained, inferred.double()) <= 1e-6


def apart(x, w1, w2, experts, weights, activation, backend):
    return unfused_experts(x, w1, w2, experts, weights, partial(activate, activation=activation), None, backend)


def recomputed(*arguments):
    return checkpoint(routed_experts, *arguments, use_reentrant=False)


@pytest.mark.parametrize("scheme", [None, "mxfp4", "int8"])
@pytest.mark.parametrize("way", ["apart", "recomputed", "compiled"])
@pytest.mark.usefixtures("fresh_compiler")
def test_other_ways_to_call(scheme, way, case):
    compiled = torch.compile(routed_experts, fullgraph=True, backend="aot_eager")
    function = {"apart": apart, "recomputed": recomputed, "compiled": compiled}[way]
    Adapted(case, scheme, 8).check("auto", ROUNDED_ROWS if scheme == "int8" else None, function=function)


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_chunks_and_no_tokens(scheme, case):
    adapted = Adapted(case, scheme, 8)
    adapted.check("auto", trains=False, chunk_tokens=7)
    adapted.check("auto", chunk_tokens=7)
    case.inputs |= {name: case.inputs[name][:0] for name in ("x", "weights")}
    case.experts, case.dy = case.experts[:0], case.dy[:0]
    assert all(grad.count_nonzero() == 0 for grad in adapted.run("auto").values())


def test_float32_adapters_follow_autocast(case, device):
    with torch.autocast(device.type, torch.bfloat16):
        grads = Adapted(case, "mxfp4", 8).check("auto", 2 * TOLERANCE[torch.bfloat16])  # the inputs are rounded too
    assert (grads["y"].dtype, grads["w1_a"].dtype) == (torch.bfloat16, torch.float32)


def test_fp8_training_merges_an_adapter(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    Adapted(case_with(LOADS, 128, 128, 48, dtype=dtype, device=device), rank=8).check("auto", 0.15, precision="fp8")


def test_nothing_of_a_weights_size_is_made(device):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            given = {id(each.untyped_storage()) for each in tree_leaves(args) if isinstance(each, torch.Tensor)}
            tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
            sizes.extend(each.numel() for each in tensors if id(each.untyped_storage()) not in given)
            return result

    sizes, adapted = [], Adapted(case_with(LOADS, 256, 256, 256, device=device), rank=16)
    with Sizes():
        adapted.run("auto")
    assert 0 < max(sizes) <= adapted.factors["w1_b"].numel()


def test_second_derivatives_see_an_adapter_and_refuse_a_scheme(device):
    case = Case.random(3, 32, 32, 2, 1, dtype=torch.float64, device=device)
    plain, packed = Adapted(case, None, 1, ("w2",)), Adapted(case, "int4", 1)
    a = plain.factors["w2_a"].requires_grad_()
    assert torch.autograd.gradgradcheck(lambda a: plain.forward("auto", {"w2_a": a}).square(), a, fast_mode=True)
    expected = torch.autograd.grad(plain.forward("auto").sum(), a)[0]
    assert torch.allclose(torch.func.grad(lambda a: plain.forward("auto", {"w2_a": a}).sum())(a), expected)
    a = packed.factors["w2_a"].requires_grad_()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(packed.forward("auto").sum(), a, create_graph=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"adapter": Adapter(torch.ones(2, 4, 32), torch.ones(2, 32, 4))}, r"a \[2, r, 64\] and b \[2, 32, r\], got"),
        ({"adapter": Adapter(torch.ones(2, 4, 64).int(), torch.ones(2, 32, 4))}, "must be floating .* torch.int32"),
        ({"scales": torch.ones(2, 32, 2)}, r"w2_scales must be \[2, 2, 32\], got \[2, 32, 2\]"),
        ({"scales": torch.ones(2, 2, 32).byte()}, "w2_scales must be .* got torch.uint8"),
        ({"scheme": FOUR_BIT["int4_g64"]}, "both weights must have one scheme"),
        (Weight(torch.ones(2, 32, 64))._asdict(), "both weights must have one scheme"),
    ],
)
def test_bad_operands_are_named(change, message):
    w1, w2 = (quantize_weight(torch.ones(shape), FOUR_BIT["int4"]) for shape in ((2, 128, 32), (2, 32, 64)))
    with pytest.raises((TypeError, ValueError), match=message):
        routed_experts(torch.ones(3, 32), w1, w2._replace(**change), torch.zeros(3, 1).long(), torch.ones(3, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, "mxfp4"])
def test_adapters_on_a_long_batch(scheme, device):
    Adapted(Case.random(8200, 512, 256, 12, 4, dtype=torch.bfloat16, device=device), scheme, 16).check("auto")
