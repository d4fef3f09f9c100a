from dataclasses import replace

import pytest
import torch
from oracle import relative_error

from moelab.lab.config import Config
from moelab.lab.devices import autocast
from moelab.lab.profiles import PROFILES
from moelab.lab.study import tables
from moelab.lab.sweep import sweep
from moelab.lab.train import train
from moelab.lab.train.model import Block

CONFIG = replace(PROFILES["smoke"].config, init="uniform")  # from zero, four steps leave the experts next to no effect


def test_a_run_is_scored_before_and_after(corpus, tmp_path, device):
    def runs(*schemes):
        return sweep(
            {"model": CONFIG}, [0, 1], corpus, tmp_path, device=device, jobs=1, progress=False, schemes=schemes
        )

    plain, scored = runs(), runs("int8")
    losses, errors = tables.quantized(scored), tables.layer_errors(scored)
    assert "quantized" not in plain["model"][0]
    assert losses["before"].tolist() == [run["held_out"]["loss"] for run in plain["model"]]
    assert losses["rise"].abs().between(0, 20, inclusive="neither").all()
    assert errors.shape == (CONFIG.layers, 1)
    assert errors["int8"].between(0.003, 0.03).all()


def test_fp8_training_is_another_run_on_the_same_batches(corpus, tmp_path, device):
    plain = replace(CONFIG, hidden_dim=128, accumulation=2)
    arms = {"plain": plain, "fp8": replace(plain, precision="fp8"), "reused": replace(plain, precision="fp8_reuse")}
    runs = sweep(arms, [0], corpus, tmp_path, device=device, jobs=1, progress=False)
    losses = tables.history(runs).set_index(["arm", "seed", "step"])["loss"].sort_index()
    assert len(list(tmp_path.glob("*.json"))) == 3
    assert 0 < tables.percent_over(losses, "fp8", "plain").abs().max() < 1
    assert losses["fp8"].equals(losses["reused"])
    for arm, (run,) in runs.items():
        assert Config.from_json(run["config"]) == arms[arm]
        assert any(line.startswith("weight_grad") and "float8" in line for line in run["kernels"]) == (arm != "plain")


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("tokens", "dim", "hidden_dim"), [(32, 32, 64), (21, 24, 35)])
def test_a_dense_block_in_fp8_differs_by_its_rounding(tokens, dim, hidden_dim, compiled, device):
    """Factors have three bits of fraction, and gradients two."""
    config = replace(CONFIG, dim=dim, hidden_dim=hidden_dim, dense=True, init="uniform")
    (x, dy), found = torch.randn(2, 2, tokens, dim, device=device), []
    for precision in ("fp8", None):
        layer = Block(replace(config, precision=precision), 0).feed_forward.to(device)
        with autocast(device):
            y = torch.compile(layer, fullgraph=True, disable=not compiled)(x.requires_grad_())
        found.append([y, *torch.autograd.grad(y, [x, *layer.parameters()], 1e-6 * dy.to(y.dtype))])
    assert all(0.03 < relative_error(*pair) < 0.12 for pair in zip(*found, strict=True))


def test_a_record_without_a_precision_opens_as_unquantised():
    assert Config.from_json({name: value for name, value in CONFIG.to_json().items() if name != "precision"}) == CONFIG


@pytest.mark.parametrize(
    ("config", "scheme", "message"), [(CONFIG, "int4", "got 'int4'"), (replace(CONFIG, dense=True), "int8", "dense")]
)
def test_what_cannot_be_quantised_fails_before_training(config, scheme, message, corpus, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(config, corpus, checkpoint=tmp_path / "checkpoint.pt", schemes=[scheme], progress=False)
    assert list(tmp_path.iterdir()) == []
