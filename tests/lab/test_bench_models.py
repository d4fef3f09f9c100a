"""The benchmark of whole transformers models."""

from dataclasses import replace

import pytest
import torch

from moelab.hf import experts
from moelab.lab.bench import benchmark
from moelab.lab.bench.model_cases import model_cases
from moelab.lab.bench.models import decoding_rows, training_rows
from moelab.lab.study.plots import models as plots


def small_cases(shape):
    training, decoding = model_cases("cpu", [shape])
    return [replace(case, layers=1, context=8, seconds=0.001) for case in (training[0], decoding[0])]


@pytest.mark.parametrize(("shape", "layers", "billions"), [("olmoe", 16, 6.9), ("qwen3", 48, 30.5)])
def test_all_layers_make_the_published_model(shape, layers, billions):
    cut, whole, _ = model_cases("gpu", [shape])[0]
    model, _ = replace(whole, layers=1).build(torch.device("meta"))
    total = model.num_parameters() + (layers - 1) * sum(p.numel() for p in model.model.layers.parameters())
    assert round(total / 1e9, 1) == billions
    assert cut.vocab_size / whole.vocab_size == pytest.approx(cut.layers / layers, rel=0.01)


@pytest.mark.parametrize("shape", ["olmoe", "qwen3"])
def test_rows_are_checked_and_timed(shape, device):
    modes = ["eager", "graph"] if device.type == "cuda" else ["eager"]
    for case, measure, expected in zip(
        small_cases(shape), (training_rows, decoding_rows), (["eager"], modes), strict=True
    ):
        rows = plots.measured(benchmark([case], measure, device=device, progress=False))
        assert list(rows[rows["contender"] == "moelab"].index.unique("mode")) == expected
        assert rows.loc["eager", "default"].sum() == 1
        assert ((rows["ms_p10"] > 0) & (rows["ms_p10"] <= rows["ms"]) & (rows["ms"] <= rows["ms_p90"])).all()
        table = plots.against_default(rows)
        assert (table["speed_up"] == table["default_ms"] / table["moelab_ms"]).all()
        assert table["error"].notna().all()
        assert ("moelab_gib" in table) == (device.type == "cuda" and measure is training_rows)


def test_wrong_experts_are_not_timed(device, monkeypatch):
    right = experts.fused_moe
    monkeypatch.setattr(experts, "fused_moe", lambda *tensors, **options: 1.5 * right(*tensors, **options))
    with pytest.raises(ArithmeticError, match="moelab in qwen3 is wrong"):
        list(training_rows(small_cases("qwen3")[0], device))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((["mixtral"],), "shape must be one of 'olmoe', 'qwen3', got 'mixtral'"), ((["olmoe"], 17), "1 to 16, got 17")],
)
def test_bad_cases_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        model_cases("smoke", *arguments)
