import math
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import relative_error

from moelab import gates
from moelab.lab.config import RECIPES, Config
from moelab.lab.corpus import load_corpus
from moelab.lab.counts import count
from moelab.lab.profiles import PROFILES, RACES
from moelab.lab.sweep import run_key
from moelab.lab.train import checkpoint, train
from moelab.lab.train.evaluate import evaluate, pick_windows
from moelab.lab.train.model import Block, LanguageModel
from moelab.lab.train.speed import speed
from moelab.lab.train.step import Stepper, rate_factor

SMALL = Config(dim=32, hidden_dim=32, context=16, batch=8, steps=8, eval_windows=20, compile=False)


def outcome(run):
    return run["history"], run["held_out"], run["kernels"]


def interrupt_at(step, patch):
    take = Stepper.__call__

    def failing(self, number):
        if number == step:
            raise KeyboardInterrupt
        return take(self, number)

    patch.setattr(Stepper, "__call__", failing)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dense": True}, *({"gate": name, "top_k": 2} for name in gates.names())], ids=str)
def test_every_model_learns(options, corpus, device, best_backend):
    config = replace(SMALL, steps=50, **options)
    if config.gate == "token_rounding":
        config = config.with_options(tile=8)
    run = train(config, corpus, device=device, progress=False)
    assert run["history"][0]["loss"] == pytest.approx(math.log(256), abs=0.7)
    assert run["held_out"]["loss"] < 2
    assert run["environment"]["backend"] == best_backend


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("gate", ["noisy_topk", "gshard", "deepseek_v3"])
def test_resuming_gives_the_unbroken_result(gate, recipe, corpus, device, tmp_path, monkeypatch):
    config = replace(SMALL, gate=gate, top_k=2, accumulation=2).with_recipe(recipe)
    paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
    unbroken = train(config, corpus, device=device, checkpoint=paths[0], progress=False)
    with monkeypatch.context() as patch:
        interrupt_at(5, patch)
        with pytest.raises(KeyboardInterrupt):
            train(config, corpus, device=device, checkpoint=paths[1], checkpoint_seconds=0, progress=False)
    assert checkpoint.load(paths[1])["step"] == 5
    interrupt_at(4, monkeypatch)  # so that starting again cannot pass
    for _ in ("resumed", "already finished"):
        assert outcome(train(config, corpus, device=device, checkpoint=paths[1], progress=False)) == outcome(unbroken)
    torch.testing.assert_close(*(checkpoint.load(path)["model"] for path in paths), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("gate", gates.names())
def test_the_cuda_graph_equals_eager_steps(gate, corpus, device):
    config = replace(SMALL, gate=gate, top_k=2, context=64, batch=64, traffic_ranks=4, compile=True)
    replayed = train(config, corpus, device=device, progress=False)
    assert outcome(train(replace(config, cuda_graph=False), corpus, device=device, progress=False)) == outcome(replayed)
    assert not torch.are_deterministic_algorithms_enabled()


COMPILED = {  # Inductor fuses by size, so these include the profiles' own
    "dense": replace(SMALL, dense=True, context=64, batch=64),
    "deepseek_v3": replace(SMALL, gate="deepseek_v3", top_k=2, context=64, batch=64),
    "llama4 at gpu": replace(PROFILES["gpu"].config, gate="llama4", top_k=2),
    "the race's MoE": replace(RACES["paper"].start, dense_layers=(), deterministic=False),
    "the race's dense model": replace(RACES["paper"].start, dense_layers=(), deterministic=False, dense=True),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", COMPILED)
def test_compiling_changes_the_gradients_only_by_rounding(name, corpus, device):
    config, grads = replace(COMPILED[name], init="uniform", layers=1, cuda_graph=False, replacement=True), []
    for compile in (False, True):
        (stepper := Stepper(replace(config, compile=compile), corpus, device))(0)
        grads.append([parameter.grad for parameter in stepper.model.parameters()])
    assert 0 < max(relative_error(compiled, eager) for eager, compiled in zip(*grads, strict=True)) < 0.05


@pytest.mark.parametrize("dense", [False, True])
def test_half_weights_train_as_cast_ones_do_and_resume(dense, corpus, device, tmp_path, monkeypatch):
    monkeypatch.setattr("moelab.lab.devices.compute_dtype", lambda device: torch.bfloat16)
    config, path = replace(SMALL, dense=dense, half_weights=True), tmp_path / "checkpoint.pt"
    half, cast = (
        train(replace(config, half_weights=on), corpus, device=device, progress=False) for on in (True, False)
    )
    assert half["held_out"]["loss"] == pytest.approx(cast["held_out"]["loss"], rel=2e-3)
    with monkeypatch.context() as patch:
        interrupt_at(5, patch)
        with pytest.raises(KeyboardInterrupt):
            train(config, corpus, device=device, checkpoint=path, checkpoint_seconds=0, progress=False)
    for name, weight in checkpoint.load(path)["model"].items():
        assert (weight.dtype == torch.bfloat16) == (name.startswith("blocks") and ".gate." not in name), name
    assert outcome(train(config, corpus, device=device, checkpoint=path, progress=False)) == outcome(half)


def test_a_run_records_its_kernels(corpus, device, best_backend):
    kernels = train(replace(SMALL, steps=2), corpus, device=device, progress=False)["kernels"]
    assert {line.split()[0] for line in kernels} >= {"gate", "matmul", "activation_grad", "weight_grad"}
    assert all(f": {best_backend}" in line for line in kernels if line.startswith("make_plan of 256 rows"))


def test_accumulation_gives_the_whole_batchs_step(corpus):
    config = replace(SMALL, gate="deepseek_v3", top_k=2, gate_options={"balance_weight": 0.1}, init="uniform")
    steps = []
    for accumulation in (1, 4):
        stepper = Stepper(replace(config, accumulation=accumulation), corpus, torch.device("cpu"))
        model, (loss, aux_loss, routes) = stepper.model, stepper(0)
        steps.append(
            [loss, aux_loss, count(routes), [parameter.grad for parameter in model.parameters()], list(model.buffers())]
        )
    torch.testing.assert_close(*steps)
    assert model.blocks[0].feed_forward.gate.balance_bias.abs().max() == pytest.approx(1e-3)


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("modern", {0: 1 / 30, 29: 1, 400: 1, 700: 0.5, 999: 1 / 600}),
        ("classic", {0: 0.02, 49: 0.9947, 250: 0.8682, 500: 0.55, 999: 0.1}),
    ],
)
def test_the_schedule(recipe, expected):
    config = Config(steps=1000).with_recipe(recipe)
    assert {step: rate_factor(config, step) for step in expected} == pytest.approx(expected, abs=1e-4)


def test_each_part_gets_its_rate(corpus):
    """A first step of Adam moves every weight by the rate, and one of Muon has about the rate for its norm."""
    rates = {"muon_rate": 0.5, "learning_rate": 0.01, "embedding_rate": 0.02, "router_rate": 0.03}
    stepper = Stepper(replace(SMALL, init="uniform", warm_up=0, **rates), corpus, torch.device("cpu"))
    before = deepcopy(dict(stepper.model.named_parameters()))
    stepper(0)
    moved = {name: (weight - before[name]).detach() for name, weight in stepper.model.named_parameters()}
    names = "head.weight", "embedding.weight", "blocks.0.feed_forward.gate.score.weight"
    assert [moved[name].abs().max().item() for name in names] == pytest.approx([0.01, 0.02, 0.03], rel=1e-3)
    for name in ("blocks.0.attention.project.weight", "blocks.1.feed_forward.experts.w1"):
        norms = torch.linalg.matrix_norm(moved[name].view(-1, 32, 32), 2)
        assert 0.33 < norms[norms > 0].min() <= norms.max() < 0.61


def test_a_slow_first_step_counts_as_setup_and_in_no_steps_time(corpus, monkeypatch):
    now, step = [0.0], Stepper.__call__

    def timed(stepper, number):
        now[0] += 0.25 if number else 30
        return step(stepper, number)

    monkeypatch.setattr(Stepper, "__call__", timed)
    monkeypatch.setattr("moelab.lab.train.loop.time", SimpleNamespace(perf_counter=lambda: now[0]))
    run = train(SMALL, corpus, progress=False)
    assert (run["setup_seconds"], run["step_ms"]) == (30, [250] * 7)


def test_a_run_reports_its_speed_and_how_often_it_saw_the_corpus(corpus, device):
    run = train(SMALL, corpus, device=device, progress=False)
    assert run["epochs"] == pytest.approx(8 * 8 * 16 / len(corpus.train), rel=1e-3)
    model, two_cards = LanguageModel(SMALL, 256), {"device": "NVIDIA H100 80GB HBM3", "ranks": 2}
    assert run["speed"] == speed(model, run)
    flops = 6 * (2 * (4 * 32 + 8 + 2 * 3 * 32) + 256) * 32 + 12 * 2 * 32 * 16
    assert speed(model, run | {"step_ms": [1, 2, 90], "environment": two_cards}) == pytest.approx(
        {"tokens_per_second": 64_000, "flops_per_token": flops, "mfu": 64_000 * flops / 1978e12}
    )
    assert speed(model, run | {"environment": {"device": "CPU"}})["mfu"] is None


class Linear(torch.nn.Module):
    """Experts of one layer."""

    def __init__(self, dim, hidden_dim, num_experts):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(num_experts, dim, dim))

    def forward(self, x, routing):
        shares = torch.nn.functional.one_hot(routing.experts.long(), len(self.weight)) * routing.weights[..., None]
        return torch.einsum("te,eoi,ti->to", shares.sum(1).type_as(x), self.weight, x)


def first_block_dense(config, vocab_size):
    model = LanguageModel(config, vocab_size)
    model.blocks[0] = Block(replace(config, dense=True), 0)
    return model


@pytest.mark.parametrize(
    ("own", "layers"), [({"experts": Linear}, 2), ({"model": first_block_dense}, 1)], ids=["experts", "model"]
)
def test_the_users_experts_and_model_train(own, layers, corpus, device, tmp_path):
    config, path = replace(SMALL, steps=50, compile=True, **own), tmp_path / "run.pt"
    run = train(config, corpus, device=device, checkpoint=path, progress=False)
    assert run["held_out"]["causal_loss"] == run["held_out"]["loss"] < 2
    assert len(run["held_out"]["demand"]) == layers
    saved = checkpoint.load(path)["model"]
    assert saved[f"blocks.1.feed_forward.experts.{'weight' if 'experts' in own else 'w2'}"].any()
    assert Config.from_json(run["config"]).factories() == config.factories() != {}
    with pytest.raises(ValueError, match="belongs to another run"):
        train(replace(config, experts=None, model=None), corpus, device=device, checkpoint=path)


def test_a_model_of_another_kind_is_refused(corpus):
    with pytest.raises(TypeError, match="must return a LanguageModel, got Identity"):
        train(replace(SMALL, model=torch.nn.Identity), corpus)


def test_evaluation_weighs_tokens_equally_and_lifts_the_capacity(corpus):
    windows = corpus.windows("held_out", 16)[:11]
    loose = replace(SMALL, init="uniform")
    tight = loose.with_options(capacity_factor=0.5)
    model = LanguageModel(tight, 256)
    result = evaluate(model, windows, tight)
    dropless = LanguageModel(loose, 256).loss(torch.from_numpy(windows.astype(np.int64)))[0].item()
    assert result["dropless_loss"] == pytest.approx(dropless, abs=1e-5)
    assert result["loss"] != pytest.approx(dropless, abs=1e-5)
    assert np.sum(result["demand"], 1).tolist() == [11 * 16 * 2] * 2
    assert np.sum(result["dropped"]) >= 11 * 16 * 2
    assert model.training
    assert evaluate(model, windows, tight) == result


@pytest.mark.parametrize("count", [2, 3, 63, 64, 1000])
def test_validation_and_test_are_halves_that_share_no_window(count):
    windows = np.arange(count)[:, None].repeat(17, 1)
    validation, test = (
        pick_windows(windows, replace(SMALL, eval_windows=count, eval_split=split), "cpu")[:, 0].tolist()
        for split in ("validation", "test")
    )
    assert sorted(validation + test) == list(range(count))
    assert abs(len(validation) - len(test)) <= 1 + count // 50
    assert sum(row + 1 in test for row in validation) == min(count, 64) // 2
    with pytest.raises(ValueError, match="one window"):
        pick_windows(windows[:1], replace(SMALL, eval_split="test"), "cpu")


def test_evaluation_mixes_its_batches_as_training_does():
    """In order, each batch would hold one kind of text."""
    windows, config = np.repeat(np.arange(4), 64)[:, None].repeat(17, 1), replace(SMALL, batch=64, eval_windows=256)
    model, seen = LanguageModel(config, 256), []
    model.embedding.register_forward_pre_hook(lambda module, tokens: seen.append(tokens[0][:, 0]))
    evaluate(model, windows, config)
    assert [len(batch.unique()) for batch in seen] == [4] * 4
    assert torch.cat(seen).bincount().tolist() == [64] * 4


def test_training_shows_progress_and_leaves_the_callers_random_state(corpus, capsys):
    state = torch.get_rng_state()
    train(replace(SMALL, gate="noisy_topk"), corpus)
    assert torch.equal(state, torch.get_rng_state())
    assert "8/8" in capsys.readouterr().err


def test_divergence_is_reported_and_spares_the_checkpoint(corpus, tmp_path):
    path = tmp_path / "run.pt"
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        train(
            replace(SMALL, muon_rate=1e30, weight_decay=1),
            corpus,
            checkpoint=path,
            checkpoint_seconds=0,
            progress=False,
        )
    assert all(tensor.isfinite().all() for tensor in checkpoint.load(path)["model"].values())


def test_another_runs_checkpoint_is_refused_and_kept(corpus, text_file, tmp_path):
    path = tmp_path / "run.pt"
    train(SMALL, corpus, checkpoint=path, progress=False)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="seed was 0 and is 1"):
        train(replace(SMALL, seed=1), corpus, checkpoint=path)
    with pytest.raises(ValueError, match="corpus was"):
        train(SMALL, load_corpus(text_file, vocab_size=260), checkpoint=path)
    assert path.read_bytes() == saved
    for damaged in (b"", b"hello", saved[:100], saved[: len(saved) // 2]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"run\.pt is damaged"):
            train(SMALL, corpus, checkpoint=path)
        assert path.read_bytes() == damaged


def test_a_checkpoint_of_other_code_opens_with_a_warning_and_keeps_its_origin(corpus, tmp_path, edit):
    first = train(SMALL, corpus, checkpoint=tmp_path / "run.pt", progress=False)
    edit("moelab.layers.moe")
    with pytest.warns(UserWarning, match="trained with another code"):
        assert train(SMALL, corpus, checkpoint=tmp_path / "run.pt", progress=False) == first


def test_a_short_corpus_fails_before_training(corpus, monkeypatch):
    interrupt_at(0, monkeypatch)
    with pytest.raises(ValueError, match=r"sums\.txt is too short"):
        train(replace(SMALL, context=5000), corpus)


def test_an_edit_to_the_users_experts_or_model_makes_another_run(corpus, monkeypatch):
    def keys():
        configs = SMALL, replace(SMALL, experts=Linear), replace(SMALL, model=first_block_dense)
        return np.array([run_key(config, corpus, torch.device("cpu")) for config in configs])

    before = keys()
    assert (keys() == before).all()
    monkeypatch.setattr(Linear, "forward", lambda self, x, routing: x)
    assert (keys() == before).tolist() == [True, False, True]
    monkeypatch.setattr(first_block_dense, "__defaults__", (50,))
    assert (keys() == before).tolist() == [True, False, False]
