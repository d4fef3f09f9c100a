"""The race's rules, on a trainer whose losses and times are a known law; and its changes, on the real one."""

import math
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from moelab.lab import designs
from moelab.lab.config import Config
from moelab.lab.profiles import PROFILES
from moelab.lab.race import CHALLENGER, DENSE, MOE, START, TUNING_SEED, Race, with_gate
from moelab.lab.study.finish import Finish, described, judged
from moelab.lab.study.plots import legibility
from moelab.lab.study.plots import race as plots
from moelab.lab.train import train

BASE, SEEDS = Config(), [0, 1, 2]


class Lawful(Race):
    """The MoE learns from a token as much as dense from `worth`, and takes 1.25 times as long over it.

    Dense is best at 4 layers, and the MoE at 3 with 32 experts. A Muon rate of 0.03 diverges.
    """

    def __init__(self, worth=2.0, windows=10**9, cold=1.0):
        corpus = SimpleNamespace(name="a law", vocab_size=256, windows=lambda *_: range(windows))
        super().__init__(corpus, "cpu", None, progress=False)
        self.worth, self.windows, self.cold, self.trained = worth, windows, cold, []

    def _train(self, config):
        self.trained.append(config)
        if config.muon_rate > 0.025:
            raise FloatingPointError
        layers, experts, worth, slower = (4, 8, 1, 1) if config.dense else (3, 32, self.worth, 1.25)
        worth *= 1.5 if config.gate == "switch" else 1
        astray = abs(config.layers - layers) + abs(math.log(config.num_experts / experts))
        astray += (config.dim, config.hidden_dim, config.learning_rate, config.muon_rate) != (64, 64, 6e-3, 0.02)
        loss = 9 + config.seed / 100 + astray - 0.25 * math.log(worth * config.steps * config.batch)
        return {
            "config": config.to_json(),
            "parameters": 1000,
            "epochs": config.steps * config.batch / self.windows,
            "setup_seconds": 7.0,
            "step_ms": [config.batch * slower / 16 * (self.cold if config.eval_windows == 1 else 1)] * 3,
            "history": [{"step": step, "loss": loss + 1 / step} for step in (1, config.steps // 2, config.steps)],
            "speed": {"tokens_per_second": 1.0, "flops_per_token": 1.0, "mfu": None},
            "held_out": {"causal_loss": loss + (config.batch != 16)},
        }


def finished(race, trials=40, budgets=(10,), **options):
    return Finish(race.run(BASE, [(budget, trials) for budget in budgets], SEEDS, **options)["rows"])


@pytest.mark.parametrize("worth", [0.5, 1, 1.3, 2, 4.5])
def test_each_side_finds_its_best_and_the_ratio_is_the_laws(worth):
    finish = finished(Lawful(worth))
    designs = finish.designs()
    assert designs.loc[["layers", "num_experts"]].to_numpy().tolist() == [["4", "3"], ["", "32"]]
    assert finish.sooner(10).tolist() == pytest.approx([worth / 1.25] * 3, rel=1e-3)
    assert finish.by_seed["fewer_tokens"].tolist() == pytest.approx([worth] * 3, rel=1e-3)
    assert finish.ratios().iloc[0, 2].startswith("0.80 ")


@pytest.mark.parametrize(("worth", "seconds"), [(1, [7.07, 10, 14.14]), (1.5, [7.07, 10]), (2, [7.07, 5])])
def test_a_final_ends_with_the_two_runs_around_the_loss(worth, seconds):
    finals = finished(Lawful(worth)).finals
    assert finals[finals["side"] == MOE]["seconds"].tolist() == pytest.approx(seconds * 3, abs=0.01)


def test_a_rival_beyond_the_longest_or_shortest_run_is_never_flattered():
    slow, fast = finished(Lawful(0.2)).sooner(10), finished(Lawful(50)).sooner(10)
    assert (described(slow), judged(slow, 1)) == ("not reached on 3 of 3 seeds", "missed")
    assert fast.tolist() == pytest.approx([4] * 3, rel=1e-3)


def test_the_sides_get_equal_trials_and_tuning_never_meets_the_finals_seeds_or_text():
    finish = finished(race := Lawful(), trials=5, budgets=(20, 5))
    assert finish.trials.groupby(["budget", "side"]).size().tolist() == [1 + 5] * 4
    uses = {(config.seed, config.eval_split) for config in race.trained if config.eval_windows > 1}
    assert uses == {(TUNING_SEED, "validation"), *((seed, "test") for seed in SEEDS)}


def test_a_longer_budget_starts_from_the_grown_champions_and_tries_sizes_first():
    trials = finished(Lawful(), budgets=(20, 5)).trials
    for side in (DENSE, MOE):
        first, second = (trials[(trials["side"] == side) & (trials["budget"] == budget)] for budget in (5, 20))
        champion = Config.from_json(first[first["gain"] > 0]["config"].iloc[-1])
        assert second["change"].tolist()[:2] == [START, "deeper"]
        start = Config.from_json(second["config"].iloc[0])
        latent = champion.latent_dim and 48
        assert start == replace(champion, dim=96, heads=3, hidden_dim=96, latent_dim=latent, steps=start.steps)
    assert [designs.grown(BASE, factor).dim for factor in (1.5, 4, 16)] == [64, 96, 128]


def test_every_change_has_its_turn_before_one_that_gained_has_another():
    changes = {name: designs.DENSE[name] for name in ("deeper", "wider")}
    trials = finished(Lawful(), 3, changes=dict.fromkeys((DENSE, MOE), changes)).trials
    dense = trials[trials["side"] == DENSE]
    assert dense["change"].tolist() == [START, "deeper", "wider", "deeper"]
    assert (dense["gain"] > 0).tolist() == [False, True, False, True]


def test_a_divergence_costs_a_trial_and_an_impossible_model_none():
    changes = {"none": lambda config: replace(config, heads=5), "hot": designs.DENSE["higher Muon rate"]}
    trials = finished(Lawful(), 1, changes=dict.fromkeys((DENSE, MOE), changes | designs.DENSE)).trials
    assert trials["change"].tolist() == [START, "hot"] * 2
    assert trials["failed"].dropna().tolist() == ["FloatingPointError"] * 2


def test_a_run_that_misses_its_time_is_made_again():
    finish = finished(Lawful(cold=2), trials=1)
    assert finish.trials["seconds"].tolist() == pytest.approx([10, 10, 7.07, 7.07], rel=1e-3)


def test_only_a_sides_first_run_pays_for_a_pace_that_always_errs_alike():
    finish = finished(race := Lawful(cold=2), trials=1)
    assert sum(config.eval_windows > 1 for config in race.trained) == len(finish.trials) + len(finish.finals) + 2


def test_a_model_whose_pace_changes_misses_its_time_only_once():
    class Tiring(Lawful):
        def _train(self, config):
            run = super()._train(config)
            return run | {"step_ms": [ms * (1.5 if config.eval_split == "test" else 1) for ms in run["step_ms"]]}

    finish = finished(race := Tiring(), trials=1)
    assert sum(config.eval_split == "test" for config in race.trained) == len(finish.finals) + 2
    assert finish.finals[finish.finals["side"] == DENSE]["seconds"].tolist() == pytest.approx([10] * 3, rel=1e-3)


def test_a_card_without_fp8_spends_no_trial_on_it(monkeypatch):
    changes = {side: {"FP8": designs.DENSE["FP8, or not"]} for side in (DENSE, MOE)}
    assert finished(Lawful(), 1, changes=changes).trials["change"].tolist() == [START, "FP8"] * 2
    monkeypatch.setattr("moelab.lab.race.fp8_obstacle", lambda device: "too old")
    assert finished(Lawful(), 1, changes=changes).trials["change"].tolist() == [START] * 2


def test_no_token_comes_twice_and_a_short_text_wins_no_race():
    race = Lawful(0.9, windows=16 * 500)
    finish = Finish(race.run(BASE.with_recipe("classic"), [(10, 0)], SEEDS)["rows"])
    assert max(config.steps for config in race.trained) == 500
    assert not any(config.replacement for config in race.trained)
    assert "used up the text" in str(finish)
    assert judged(finish.sooner(10), 1) == "missed"
    with pytest.raises(ValueError, match="a law holds only 3 batches"):
        finished(Lawful(windows=50))


def test_a_challenger_races_both_champions_and_the_figures_are_legible():
    finish = finished(Lawful(), budgets=(10, 40), challenger=lambda champion: with_gate(champion, "switch"))
    assert finish.sooner(40, CHALLENGER).tolist() == pytest.approx([2.4] * 3, rel=1e-3)
    assert "At 40 s, the challenger against the MoE champion: 1.50 (1.50 to 1.50), better" in str(finish)
    for figure in (plots.loss_by_seconds(finish), plots.gains(finish)):
        figure.draw_without_rendering()
        assert legibility.faults(figure) + legibility.overlaps(figure) == []


def test_ratios_are_averaged_and_judged_as_logarithms():
    ratios = pd.Series([1.0, 2.0, 4.0])
    assert described(ratios) == "2.00 (0.36 to 11.19)"  # 2 ** (1 ± 4.303 / √3)
    assert [judged(ratios, target) for target in (0.35, 0.36, 11.1, 11.2)] == [
        "met",
        *["no detectable difference"] * 2,
        "missed",
    ]


@pytest.mark.parametrize(
    ("budgets", "seeds", "words"),
    [
        ([], [0], "needs budgets"),
        ([(1, 1)], [0, 0], "distinct"),
        ([(1, 1)], [100], "but 100"),
        ([(0, 1)], [0], "seconds"),
    ],
)
def test_a_bad_race_fails_before_any_run(budgets, seeds, words):
    with pytest.raises(ValueError, match=words):
        (race := Lawful()).run(BASE, budgets, seeds)
    assert not race.trained


@pytest.mark.parametrize("name", designs.SPARSE)
def test_every_change_gives_another_model_that_trains(name, corpus, device):
    start = replace(PROFILES["smoke"].config, top_k=2, steps=2)
    assert (changed := designs.SPARSE[name](start)) != start
    assert torch.tensor(train(changed, corpus, device=device, progress=False)["held_out"]["causal_loss"]).isfinite()


def test_a_change_and_its_opposite_cancel_so_that_no_trial_is_spent_on_the_way_back():
    start, names = replace(PROFILES["paper"].config, top_k=2), [name for name in designs.SPARSE if "gate" not in name]
    for name in names:
        assert any(designs.SPARSE[other](designs.SPARSE[name](start)) == start for other in names), name


def test_fp8_comes_with_width_for_depth():
    config = designs.DENSE["wider in FP8, or back"](replace(BASE, layers=6))
    assert (config.precision, config.dim, config.layers) == ("fp8", 96, 4)


def test_depth_keeps_every_other_block_dense_and_another_gate_the_size_of_the_weights():
    config = replace(BASE, layers=4, dense_layers=(0, 2))
    for name in ("deeper", "smaller gate weights", "the gate smebu"):
        config = designs.SPARSE[name](config)
    assert (config.dense_layers, config.gate_options) == ((0, 2, 4), {"scale": 0.5, "bias_rate": 0.01})
    with pytest.raises(ValueError, match="has no scale"):
        designs.SPARSE["smaller gate weights"](replace(BASE, gate="mine:gate"))
