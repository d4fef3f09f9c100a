"""The block-sparse notebook's measurements."""

from dataclasses import replace

import pytest
import torch
from oracle import Case as Oracle

from moelab.lab.bench import block_products, skew
from moelab.lab.bench.cases import Inputs
from moelab.lab.bench.records import benchmark
from moelab.ops import fused_moe


def test_padding_equals_the_float64_loop():
    Oracle.random(40, 32, 16, 12, 2).check(
        None, function=lambda activation, backend, **inputs: skew.padded(**inputs, capacity=40)
    )


def test_skew_rows_count_the_rows_that_are_multiplied(device, monkeypatch):
    (case,) = skew.skew_cases("smoke", [(4, 9.0)])
    monkeypatch.setattr(skew, "skewed_experts", lambda *sizes: torch.tensor([[0, 1]] * 6 + [[0, 2]] * 2))
    rows = benchmark([case], skew.skew_rows, device=device, progress=False)["rows"]
    found = {row["contender"]: row["rows_per_route"] for row in rows}
    assert found == {"padded": 4 * 8 / 16, "blocks of 128": 3 * 128 / 16, "blocks of 64": 3 * 64 / 16, "fused": 1}


def test_the_memory_kept_leaves_out_the_inputs():
    case = Oracle.random(64, 32, 16, 4, 2)
    leaves = Inputs(experts=case.experts, **{name: tensor.requires_grad_() for name, tensor in case.inputs.items()})
    assert skew.kept_mib(fused_moe, leaves) * 2**20 == (64 * 2 * (32 + 3) + 5) * 4  # the pre-activation and the plan


def test_skew_raises_the_largest_load():
    even, skewed = (skew.skewed_experts(4096, 16, 2, value).flatten().bincount().max() for value in (0, 1))
    assert even < 1.2 * 512 < 3 * 512 < skewed


def test_every_product_is_checked_and_counts_the_same_flops(device):
    case = replace(block_products.product_cases("smoke", ["mixtral"])[0], dim=32, hidden_dim=64, num_experts=8)
    rows = benchmark([case], block_products.product_rows, device=device, progress=False)["rows"]
    assert len({(row["pass"], row["contender"]) for row in rows}) == 4 * 3
    assert [row["tflops"] * row["ms"] * 1e9 for row in rows] == pytest.approx([2 * 8 * 128 * 32 * 64] * 12)


def test_wrong_results_are_refused(monkeypatch):
    padded = skew.padded
    monkeypatch.setattr(skew, "padded", lambda *inputs, capacity: padded(*inputs, capacity) * 1.001)
    with pytest.raises(ArithmeticError, match="padded on 4 experts, skew 0 is wrong"):
        benchmark(skew.skew_cases("smoke", [(4, 0)]), skew.skew_rows, progress=False)
    dds = block_products.sparse.dds
    monkeypatch.setattr(block_products.sparse, "dds", lambda *factors: dds(*factors) * 1.001)
    with pytest.raises(ArithmeticError, match="dds by blocks of 128 on mixtral is wrong"):
        benchmark(block_products.product_cases("smoke", ["mixtral"]), block_products.product_rows, progress=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: skew.skew_cases("cpu", [(1, 0)]), "num_experts must be at least 2, got 1"),
        (lambda: skew.skew_cases("cpu", [(8, -1)]), "skew must be in .* got -1"),
        (lambda: block_products.product_cases("cpu", ["gpt"]), "shape must be one of .* got 'gpt'"),
    ],
)
def test_bad_cases_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
