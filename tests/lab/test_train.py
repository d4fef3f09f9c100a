import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from moelab import gates
from moelab.lab.config import Config
from moelab.lab.corpus import load_corpus
from moelab.lab.counts import count
from moelab.lab.train import checkpoint, train
from moelab.lab.train.evaluate import evaluate
from moelab.lab.train.model import LanguageModel
from moelab.lab.train.step import Stepper, learning_rate

SMALL = Config(dim=32, hidden_dim=32, context=16, batch=8, steps=8, eval_windows=20)


def outcome(run):
    return run["history"], run["held_out"]


def interrupt_at(step, patch):
    take = Stepper.__call__

    def failing(self, number):
        if number == step:
            raise KeyboardInterrupt
        return take(self, number)

    patch.setattr(Stepper, "__call__", failing)


@pytest.mark.parametrize("options", [{"dense": True}, *({"gate": name, "top_k": 2} for name in gates.names())], ids=str)
def test_every_model_learns(options, corpus, device, best_backend):
    config = replace(SMALL, steps=50, **options)
    if config.gate == "token_rounding":
        config = config.with_options(tile=8)
    run = train(config, corpus, device=device, progress=False)
    assert run["history"][0]["loss"] == pytest.approx(math.log(256), abs=0.7)
    assert run["held_out"]["loss"] < 2
    assert run["environment"]["backend"] == best_backend


@pytest.mark.parametrize("gate", ["noisy_topk", "gshard", "deepseek_v3"])
def test_resuming_gives_the_unbroken_result(gate, corpus, device, tmp_path, monkeypatch):
    config, paths = replace(SMALL, gate=gate, top_k=2, accumulation=2), [tmp_path / "a.pt", tmp_path / "b.pt"]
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
    config = replace(SMALL, gate=gate, top_k=2, context=64, batch=64, traffic_ranks=4)
    replayed = train(config, corpus, device=device, progress=False)
    assert outcome(train(replace(config, cuda_graph=False), corpus, device=device, progress=False)) == outcome(replayed)


def test_accumulation_gives_the_whole_batchs_step(corpus):
    config = replace(SMALL, gate="deepseek_v3", top_k=2, gate_options={"balance_weight": 0.1})
    steps = []
    for accumulation in (1, 4):
        model = LanguageModel(config, 256)
        stepper = Stepper(
            replace(config, accumulation=accumulation), model, corpus.windows("train", 16), torch.device("cpu")
        )
        loss, aux_loss, routes = stepper(0)
        steps.append(
            [loss, aux_loss, count(routes), [parameter.grad for parameter in model.parameters()], list(model.buffers())]
        )
    torch.testing.assert_close(*steps)
    assert model.blocks[0].feed_forward.gate.balance_bias.abs().max() == pytest.approx(1e-3)


def test_the_learning_rate_rises_then_falls_to_a_tenth():
    rates = [learning_rate(replace(SMALL, steps=1000, learning_rate=1), step) for step in range(1000)]
    assert [rates[0], np.argmax(rates), rates[500], rates[-1]] == pytest.approx([0.02, 49, 0.55, 0.1], abs=1e-4)


def test_evaluation_weighs_tokens_equally_and_lifts_the_capacity(corpus):
    windows = corpus.windows("held_out", 16)[:11]
    tight = replace(SMALL, gate_options={"capacity_factor": 0.5})
    model = LanguageModel(tight, 256)
    result = evaluate(model, windows, tight)
    dropless = LanguageModel(SMALL, 256).loss(torch.from_numpy(windows.astype(np.int64)))[0].item()
    assert result["dropless_loss"] == pytest.approx(dropless, abs=1e-5)
    assert result["loss"] != pytest.approx(dropless, abs=1e-5)
    assert np.sum(result["demand"], 1).tolist() == [11 * 16 * 2] * 2
    assert np.sum(result["dropped"]) >= 11 * 16 * 2
    assert model.training
    assert evaluate(model, windows, tight) == result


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
        train(replace(SMALL, learning_rate=1e30), corpus, checkpoint=path, checkpoint_seconds=0, progress=False)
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
