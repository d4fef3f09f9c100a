"""Every tile of the block-sparse products gives the float64 loop's result."""

from functools import partial

import pytest
import torch
from oracle import TOLERANCE, Case, relative_error

from moelab.kernels.interface import card_family
from moelab.kernels.reference import sparse as reference
from moelab.kernels.reference.indices import topology
from moelab.ops.sparse.experts import sparse_moe

kernels = pytest.importorskip("moelab.kernels.triton.sparse")
TABLE = kernels.tiles.TABLE


@pytest.fixture(params=list(TABLE), ids=lambda entry: "-".join(map(str, entry)))
def entry(request, monkeypatch, device):
    """Force one row of the table."""
    family, _ = request.param
    if family == "hopper" and device.type == "cuda" and card_family(device) != "hopper":
        pytest.skip("needs a Hopper card")
    monkeypatch.setattr(kernels.tiles, "card_family", lambda device: family)
    return request.param


def check_products(module, block, dtype, device, width, other, flipped):
    """Experts of 3, 0, 1 and 2 block rows, then a spare one. All that no product may read is NaN."""

    def normal(*shape):
        tensor = torch.randn(shape, device=device).to(dtype)
        return tensor.mT.contiguous().mT if flipped else tensor

    owners, span = [0, 0, 0, 2, 3, 3], -(-width // block)
    listed = topology(torch.tensor([3, 3, 4, 6], dtype=torch.int32, device=device) * block, block, 7, span)
    x, values, up, down = (
        normal(7 * block, other),
        normal(7 * block, width),
        normal(4, other, width),
        normal(4, width, other),
    )
    up_bias, down_bias = (normal(4, n).contiguous() if flipped else None for n in (width, other))
    x[-block:] = values[-block:] = up[1] = down[1] = torch.nan

    def blocked(matrix, filler):
        padded = torch.nn.functional.pad(matrix, (0, span * block - width), value=filler)
        return torch.stack([piece for strip in padded.split(block) for piece in strip.split(block, 1)]).contiguous()

    sdd, dsd, sums = (torch.zeros_like(like, dtype=torch.float64) for like in (values, x, down))
    for index, expert in enumerate(owners):
        rows = slice(index * block, (index + 1) * block)
        sdd[rows] = x[rows].double() @ up[expert].double() + (up_bias[expert] if flipped else 0)
        dsd[rows] = values[rows].double() @ down[expert].double() + (down_bias[expert] if flipped else 0)
        sums[expert] += values[rows].double().T @ x[rows].double()

    data = blocked(values, torch.nan)
    results = {
        "sdd": (module.sdd(x, up, up_bias, listed, block), blocked(sdd, 0)),
        "dsd": (module.dsd(data, down, down_bias, listed), dsd),
        "dsd_transposed": (module.dsd_transposed(data, x, listed, width), sums),
        "dds": (module.dds(x.T, data, listed, width), sums.mT),
    }
    for name, (actual, expected) in results.items():
        assert relative_error(actual, expected) <= TOLERANCE[dtype], name
        assert actual.is_contiguous(), name
        assert actual[expected == 0].count_nonzero() == 0, name


@pytest.mark.usefixtures("poisoned")
def test_products(entry, device):
    """Hopper's tiles take only aligned sizes. For the others, no size is a multiple of anything."""
    family, block = entry
    sizes = {"hopper": (320, 80), "portable": (137, 17), "fp32": (67, 17)}[family]
    dtype = torch.float32 if family == "fp32" else torch.float16
    check_products(kernels, block, dtype, device, *sizes, flipped=family == "portable")


@pytest.mark.parametrize("entry", [("hopper", 64), ("hopper", 128)], indirect=True, ids=["64", "128"])
@pytest.mark.parametrize(("width", "other", "flipped"), [(64, 272, True), (80, 48, False)], ids=["transposed", "edge"])
@pytest.mark.usefixtures("poisoned")
def test_hoppers_other_layouts(entry, width, other, flipped, device):
    check_products(kernels, entry[1], torch.float16, device, width, other, flipped)


@pytest.mark.parametrize(("block", "width", "flipped"), [(64, 137, True), (128, 137, False), (128, 256, True)])
@pytest.mark.usefixtures("poisoned")
def test_the_twins(block, width, flipped, device):
    check_products(reference, block, torch.float64, device, width, 17, flipped)


@pytest.mark.parametrize(
    ("stack", "suits"),
    [
        (torch.empty(2, 32, 40).half(), True),
        (torch.empty(2, 40, 32).half().mT, True),
        (torch.empty(2, 64, 40).half()[:, 32:], True),
        (torch.empty(2, 32, 36).half(), False),
        (torch.empty(2, 32, 64).half()[..., 1:41], False),
        (torch.empty(2, 32, 80).half()[..., ::2], False),
        (torch.empty(1, 32, 40).half().expand(2, -1, -1), False),
    ],
)
def test_hoppers_tiles_take_only_what_tma_can_address(stack, suits, monkeypatch):
    monkeypatch.setattr(kernels.tiles, "card_family", lambda device: "hopper")
    assert kernels.tiles.choose("sdd", 128, 40, torch.empty(128, 32).half(), stack).tma == suits


@pytest.mark.gpu
@pytest.mark.usefixtures("poisoned")
def test_many_tiles_per_program_repeat_bit_for_bit(entry, device):
    """Large enough that persistent programs loop, which is where a missing barrier would show."""
    case = Case.random(
        4099, 1040, 576, 24, 3, dtype=torch.float32 if entry[0] == "fp32" else torch.bfloat16, device=device
    )
    case.experts[case.experts % 5 == 2] = 0
    function = partial(sparse_moe, block_size=entry[1])
    first = case.check("triton", function=function)
    for _ in range(30):
        assert all(torch.equal(tensor, first[name]) for name, tensor in case.run("triton", function=function).items())
