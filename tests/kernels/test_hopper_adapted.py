"""The extension's kernels for 4-bit weights and for adapters give the float64 loop's result on merged weights."""

import pytest
import torch
from four_bit import Adapted, real_numbers
from oracle import CLAMPED, Case, case_with

from moelab.kernels.cuda import routing, tiles
from moelab.kernels.schemes import FOUR_BIT
from moelab.kernels.weight import Weight
from moelab.ops.experts import routed_experts

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_triton", "poisoned")]
HEIGHTS = [0, *range(1, 300, 16), *[0] * 50, 16, 144, 145, 289, 900, 0]
BUSY = [1, 8, 9, 16, 17, 0, 70, *[0] * 30]


@pytest.fixture(params=list(tiles.TABLE))
def tile(request, monkeypatch):
    monkeypatch.setattr(tiles, "TABLE", {2**30: tiles.TABLE[request.param]})


@pytest.fixture
def bf16(device):
    return {"dtype": torch.bfloat16, "device": device}


@pytest.mark.parametrize(
    ("scheme", "widths"),
    [
        *[(scheme, (384, 640, 272)) for scheme in FOUR_BIT],
        *[(scheme, widths) for scheme in ("mxfp4", "int4") for widths in ((32, 32, 16), (608, 160, 784))],
    ],
    ids=str,
)
def test_every_height_in_4_bits(tile, scheme, widths, bf16):
    Adapted(case_with(HEIGHTS, *widths, **bf16), scheme).check("cuda")


@pytest.mark.parametrize("scheme", [None, "mxfp4", "int4"])
@pytest.mark.parametrize(("rank", "adapted"), [(16, ("w1", "w2")), (5, ("w1",)), (80, ("w2",)), (130, ("w1", "w2"))])
def test_every_height_with_adapters(tile, scheme, rank, adapted, bf16):
    Adapted(case_with(HEIGHTS, 352, 160, 272, **bf16), scheme, rank, adapted).check("cuda")


@pytest.mark.parametrize("scheme", ["mxfp4", "int4_g64"])
@pytest.mark.parametrize("activation", ["geglu", "gelu", list(CLAMPED)[1]])
def test_biases_and_activations_in_4_bits(tile, scheme, activation, bf16):
    case = case_with([300, 0, 1, 40], 192, 320, 272, activation=activation, bias=True, **bf16)
    Adapted(case, scheme, 16).check("cuda", trains=activation not in CLAMPED)  # rounding would tip a clamp's gradient


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ["swiglu", "gelu", "swiglu(interleaved=1)"])
@pytest.mark.parametrize("transposed", [False, True])
def test_adapters_in_every_layout(tile, transposed, activation, dtype, device):
    case = case_with([300, 0, 1, 40], 136, 328, 264, activation=activation, bias=True, dtype=dtype, device=device)
    case.inputs["w1"] = torch.randn_like(case.inputs["w1"]) / 12
    Adapted(case.transposed() if transposed else case, rank=24).check("cuda")


@pytest.mark.parametrize("scheme", [None, "mxfp4", "int4_g128"])
def test_many_tiles_for_each_block_repeat_bit_for_bit(tile, scheme, bf16):
    adapted = Adapted(Case.random(8195, 1152, 640, 12, 3, **bf16), scheme, 32)
    first = adapted.check("cuda")
    for _ in range(30):
        assert all(torch.equal(tensor, first[name]) for name, tensor in adapted.run("cuda").items())


@pytest.mark.parametrize("loads", [BUSY, [0, 1], [0] * 70 + [3, 0, 2] * 8], ids=["busy", "one", "many"])
@pytest.mark.parametrize(
    ("scheme", "widths", "activation"),
    [
        ("mxfp4", (32, 32, 32), "swiglu"),
        ("mxfp4", (2880, 352, 160), list(CLAMPED)[1]),
        ("int4", (1568, 672, 288), "gelu"),
        ("int4_g64", (320, 1216, 96), "swiglu"),
        ("int4_g128", (2048, 768, 512), "relu2"),
    ],
    ids=str,
)
def test_streaming_4_bits(loads, scheme, widths, activation, monkeypatch, bf16):
    monkeypatch.setattr(routing, "make_plan", None)
    adapted = Adapted(case_with(loads, *widths, activation=activation, bias=activation != "swiglu", **bf16), scheme)
    y = adapted.check("cuda", trains=False)["y"]
    assert all(torch.equal(adapted.forward("cuda"), y) for _ in range(10))


@pytest.mark.parametrize("scheme", ["mxfp4", "int4"])
def test_streaming_many_jobs_for_each_block_keeps_a_nan_to_its_token(scheme, monkeypatch, bf16):
    monkeypatch.setattr(routing, "make_plan", None)
    adapted = Adapted(Case.random(61, 1120, 608, 64, 4, **bf16), scheme)
    y = adapted.check("cuda", trains=False)["y"]
    adapted.case.inputs["x"][::2] = torch.nan
    for spoilt in [adapted.forward("cuda") for _ in range(30)]:
        assert torch.equal(spoilt[1::2], y[1::2])
        assert spoilt[::2].isnan().all()


@pytest.mark.parametrize("scheme", ["mxfp4", "int4"])
@pytest.mark.parametrize("num_experts", [1, 64], ids=["planned", "streamed"])
def test_every_code_and_scale_decodes_exactly(scheme, num_experts, bf16, device):
    """Token t is the t-th unit vector, and w1 the identity, so the output is w2's column t."""
    identity, shape = torch.eye(64, **bf16).expand(num_experts, -1, -1), (num_experts, 2, 256)
    w1 = Adapted(Case({"w1": identity, "w2": identity}, None, None, "relu"), scheme).weights["w1"][0]
    if scheme == "mxfp4":
        scales = torch.randint(8, 250, shape, dtype=torch.uint8, device=device)
    else:
        scales = (torch.randn(shape, device=device) * 2.0 ** torch.randint(-60, 60, shape, device=device)).bfloat16()
    w2 = Weight(torch.randint(256, (num_experts, 256, 32), dtype=torch.uint8, device=device), None, scales, w1.scheme)
    ids = torch.arange(64, device=device)[:, None] % num_experts
    x = torch.diag(1 / real_numbers(w1.values, w1.scales)[ids[:, 0], torch.arange(64), torch.arange(64)]).bfloat16()
    y = routed_experts(x, w1, w2, ids, torch.ones(64, 1, device=device), "relu", "cuda")
    assert torch.equal(y, real_numbers(w2.values, scales)[ids[:, 0], :, torch.arange(64)].bfloat16())
