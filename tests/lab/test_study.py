import math
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch

from moelab import gates
from moelab.lab.profiles import PROFILES
from moelab.lab.provenance import is_current
from moelab.lab.study import Study, comparison, grid, tables
from moelab.lab.study import study as module
from moelab.lab.study.plots import legibility
from moelab.lab.study.stats import detectable, interval
from moelab.lab.trial import Trial, trial_rows
from moelab.storage import load_json


def test_intervals_use_students_t():
    assert interval([1, 2, 3]) == pytest.approx((2, 4.302653 / math.sqrt(3)))
    assert interval([1]) == (1, math.inf)


@pytest.mark.parametrize(
    ("shifts", "verdict"),
    [
        ([-0.10, -0.11, -0.12], "reproduced"),
        ([0.10, 0.11, 0.12], "did not reproduce"),
        ([-0.3, 0.0, -0.1], "no detectable difference"),
        ([0, 0, 0], "no detectable difference"),
    ],
)
def test_quality_is_judged_within_seeds(shifts, verdict, tmp_path):
    study, baseline = Study("q", "cpu", tmp_path), pd.Series([1.0, 5.0, 9.0], name="loss")
    study.compare("lower", (baseline + shifts).iloc[::-1], baseline)
    study.finish()
    assert load_json("claims", tmp_path / "cpu/q/claims.json")["claims"][0]["verdict"] == verdict


def test_ties_and_single_seeds_are_not_verdicts(tmp_path):
    study, times = Study("q", "cpu", tmp_path), pd.Series([1.0, 1.0], name="step_ms")
    study.compare("close", 0.97 * times, times, tie=0.05)
    study.compare("far", 0.9 * times, times, tie=0.05)
    study.compare("our own", 0.9 * times, times, ours=True)
    study.compare("our own, wrong", times, 0.9 * times, ours=True)
    study.compare("alone", 0.5 * times[:1], times[:1])
    study.finish()
    verdicts = [claim["verdict"] for claim in load_json("claims", study.folder / "claims.json")["claims"]]
    assert verdicts == ["a tie", "reproduced", "met", "missed", "needs two seeds or more"]


@pytest.mark.parametrize("overrides", [{"seed": 1}, {"top_k": 1}, {"gate_options": {"z_weight": 1}}])
def test_overrides_that_a_notebook_would_ignore_are_refused(overrides, tmp_path):
    with pytest.raises(ValueError, match="itself, so overrides cannot"):
        Study("q", "cpu", tmp_path).config(overrides, varied=["top_k", "z_weight"])


def test_a_failed_mechanism_fails_the_run_except_at_smoke(tmp_path):
    real, smoke = Study("q", "cpu", tmp_path), Study("q", "smoke", tmp_path)
    for study in (real, smoke):
        study.require("drops fall", False, "they rose")
    with pytest.raises(AssertionError, match="drops fall"):
        real.finish()
    smoke.finish()
    assert load_json("claims", smoke.folder / "claims.json")["claims"][0]["verdict"] == "not judged"
    assert not (Study("q", "cpu", tmp_path).folder / "claims.json").exists()


@pytest.mark.parametrize(
    ("gib", "cores", "experts", "jobs"),
    [(79, 16, 16, 6), (24, 16, 16, 2), (8, 16, 16, 1), (79, 2, 16, 2), (79, 16, 2048, 1)],
)
def test_as_many_runs_share_a_card_as_the_largest_lets_fit(gib, cores, experts, jobs, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "find_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(module, "cpu_count", lambda: cores)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gib * 2**30))
    study = Study("q", "paper", tmp_path)
    assert study.jobs([study.config({"dense": True}), study.config({"num_experts": experts})]) == jobs


def test_a_sweep_says_when_it_reads_a_text_again(corpus, text_file, tmp_path, capsys):
    study, windows = Study("q", "smoke", tmp_path), len(corpus.windows("train", 16))
    for batch, said in ((windows // 4, False), (windows // 2, True)):
        study.sweep({"a": study.config({"batch": batch})}, [0], str(text_file))
        assert ("up to 2.0 times" in capsys.readouterr().out) == said


def test_timed_runs_reuse_none_that_shared_the_machine(corpus, text_file, tmp_path):
    study = Study("q", "smoke", tmp_path)
    for name in ("shared", "again", "alone"):
        study.sweep({"a": study.config({})}, [0], str(text_file), name=name, timed=name == "alone")
    shared, again, alone = (
        load_json("sweep", study.folder / f"{name}.json")["runs"]["a"][0] for name in ("shared", "again", "alone")
    )
    assert shared["step_ms"] == again["step_ms"] != alone["step_ms"]


@pytest.mark.gpu
def test_sharing_the_card_changes_no_result(corpus, text_file, tmp_path):
    arms = {gate: replace(PROFILES["cpu"].config, gate=gate, steps=20) for gate in ("topk", "noisy_topk")}
    study = Study("q", "gpu", tmp_path)
    if study.jobs(arms.values()) == 1:
        pytest.skip("this machine takes one run at a time")
    shared, alone = (study.sweep(arms, [0, 1], str(text_file), timed=timed).values() for timed in (False, True))
    results = [[(run["history"], run["held_out"]) for own in runs for run in own] for runs in (shared, alone)]
    assert results[0] == results[1]


def test_redrawing_reads_and_never_measures(corpus, text_file, tmp_path):
    arms = {"tight": replace(PROFILES["smoke"].config, gate_options={"capacity_factor": 0.5})}
    with pytest.raises(FileNotFoundError, match="nothing to redraw"):
        Study("q", "smoke", tmp_path, measure=False).sweep(arms, [0], str(text_file))
    runs = Study("q", "smoke", tmp_path).sweep(arms, [0], str(text_file))
    assert Study("q", "smoke", tmp_path, measure=False).sweep(arms, [0], "missing.txt") == runs
    with pytest.raises(ValueError, match="can only be redrawn"):
        Study("q", "published", tmp_path)

    # At factor 0.5 there is a row for every second route, so padding follows from the drops.
    history = tables.history(runs)
    assert history["padding"].tolist() == pytest.approx((1 - 2 * (1 - history["drop_rate"])).tolist())
    assert tables.results(runs).loc[("tight", 0), "loss"] == runs["tight"][0]["held_out"]["loss"]


def test_a_run_without_the_newer_keys_has_the_same_tables(corpus, text_file, tmp_path):
    arms = {"tight": replace(PROFILES["smoke"].config, gate_options={"capacity_factor": 0.5})}
    runs = Study("q", "smoke", tmp_path).sweep(arms, [0], str(text_file))
    before, (run,) = [tables.results(runs), tables.history(runs)], runs["tight"]
    del run["gate_code"], run["held_out"]["causal_loss"], run["config"]["traffic_ranks"], run["config"]["cuda_graph"]
    for record in (run["held_out"], *run["history"]):
        del record["tokens"]
    for new, old in zip(before, [tables.results(runs).dropna(axis=1), tables.history(runs)], strict=True):
        assert set(new) - set(old) <= {"causal_loss", "experts_per_token", "rerouted_share"}
        pd.testing.assert_frame_equal(new[old.columns], old)


def test_traffic_shows_swipes_even_ranks_and_the_budget(corpus, text_file, tmp_path):
    base = replace(PROFILES["smoke"].config, traffic_ranks=4, batch=8, accumulation=2)
    arms = {"swipe": replace(base, gate="swipe"), "faster": replace(base, gate="faster")}
    traffic = tables.traffic(Study("q", "smoke", tmp_path).sweep(arms, [0], str(text_file)), 2).set_index("arm")
    assert set(traffic.loc["swipe", "received"]) == {2 * 2 * 16}
    assert traffic.loc["faster", "leaving"].max() == 2 * math.floor(0.14 * 16) < traffic.loc["swipe", "leaving"].min()


@pytest.mark.parametrize(
    ("shifts", "verdict"),
    [([-0.10, -0.11, -0.12], "better"), ([0.10, 0.11, 0.12], "worse"), ([-0.3, 0, 0.1], "no detectable difference")],
)
def test_a_comparison_pairs_the_causal_losses(shifts, verdict):
    def run(seed, causal_loss, demand):
        held_out = {"loss": 0, "causal_loss": causal_loss, "dropless_loss": 0, "tokens": 4}
        return {"config": {"seed": seed}, "step_ms": [], "held_out": held_out | {"demand": demand, "dropped": [[0, 0]]}}

    own = [run(seed, 4 * seed + shift, [[3, 1]]) for seed, shift in enumerate(shifts)]
    compared = comparison.Comparison({"gate": own[::-1], "baseline": [run(s, 4 * s, [[4, 4]]) for s in range(3)]})
    assert compared.verdicts == {"causal_loss": verdict, "served_violation": "worse"}
    assert f"{interval(shifts)} {verdict}" in " ".join(str(compared).split())
    assert "use 1.00 to 2.00 experts per token" in str(compared)


def test_a_comparison_takes_any_arms():
    def runs(shift, seeds=(0, 1, 2), demand=((3, 1),)):
        held_out = {"loss": 0, "dropless_loss": 0, "tokens": 4, "demand": demand, "dropped": np.zeros_like(demand)}
        losses = {seed: {"causal_loss": 4 * seed + shift * (1 + seed / 100)} for seed in seeds}
        return [{"config": {"seed": seed}, "step_ms": [], "held_out": held_out | losses[seed]} for seed in seeds]

    arms = {"a": runs(0), "b": runs(-1), "dense": runs(1, demand=()), "$x^$": runs(2, [1, 2, 3]), "e": runs(3, [7])}
    compared = comparison.Comparison(arms)
    assert list(compared.pairs) == [(arm, "a") for arm in list(arms)[1:]]
    assert compared.pairs["$x^$", "a"]["causal_loss"].to_dict() == pytest.approx({1: 2.02, 2: 2.04})
    assert compared.verdicts["causal_loss"] == "better"
    assert "dense 1.010 ± 0.025 worse 0.033" in " ".join(str(compared).split())
    figure = compared.figure()
    figure.canvas.draw()  # which would fail on "$x^$" as mathematics
    assert legibility.faults(figure) + legibility.overlaps(figure) == []
    against_dense = comparison.Comparison(arms, "dense")
    assert against_dense.verdicts == {"causal_loss": "better", "served_violation": "not measured"}
    with pytest.raises(ValueError, match="'f'"):
        comparison.Comparison(arms, "f")


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_a_detectable_difference_is_found_four_times_in_five(seeds):
    noise = np.random.default_rng(0).normal(size=(20000, seeds))
    samples = noise + detectable(noise[0] / noise[0].std(ddof=1))
    assert (scipy.stats.ttest_1samp(samples, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.01)
    assert detectable([1.0]) == math.inf


def test_a_grids_figure_has_a_line_for_each_other_setting_and_pairs_its_losses():
    axes = {"k": [4, 2], "name": ["$x^$", "y"]}
    rows = {
        (arm, seed): {"causal_loss": 10 * seed + point["k"] + (point["name"] == "y"), "served_violation": 1}
        for arm, point in grid.points(axes).items()
        for seed in (0, 1)
    }
    figure = grid.figure(axes, pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["arm", "seed"])))
    figure.canvas.draw()
    assert [list(line[0].get_ydata()) for line in figure.axes[0].containers] == [[-2, 0], [-1, 1]]
    assert legibility.faults(figure) + legibility.overlaps(figure) == []


def test_a_notebook_is_current_by_the_code_of_all_its_measurements(corpus, text_file, tmp_path, edit):
    study = Study("q", "smoke", tmp_path)
    study.benchmark([Trial("topk", 4, 2, None, [0.0], [0])], trial_rows)
    study.sweep({"arm": study.config({})}, [0], str(text_file))
    study.finish()
    environment = load_json("claims", study.folder / "claims.json")["environment"]
    for other in ("lab.bench.layer", "hf.experts", "lab.study.plots.runs"):
        edit(f"moelab.{other}")
    assert is_current(environment)
    edit("moelab.lab.trial")
    assert not is_current(environment)


def test_runs_of_another_origin_are_named(corpus, text_file, tmp_path, monkeypatch):
    small, study = PROFILES["smoke"].config, Study("q", "smoke", tmp_path)
    for commit, arms in (("old", {"a": small}), ("new", {"a": small, "b": replace(small, steps=5)})):
        monkeypatch.setattr("moelab.lab.provenance._commit", lambda commit=commit: commit)
        study.sweep(arms, [0], str(text_file))
    study.finish()
    claims = load_json("claims", study.folder / "claims.json")
    assert claims["environment"]["commit"] == "old"
    assert [(note[:10], note[-11:]) for note in claims["notes"]] == [("Runs of b:", "commit new.")]


def test_redrawing_notices_arms_that_the_cells_no_longer_ask_for(corpus, text_file, tmp_path):
    def outdated(arms, seeds=(0,), profile="published"):
        study = Study("q", profile, tmp_path, measure=profile == "smoke")
        study.sweep(arms, seeds, str(text_file))
        study.finish()
        return load_json("claims", study.folder / "claims.json").get("outdated")

    small = PROFILES["smoke"].config
    arms = {"a": small, "own": replace(small, gate=partial(gates.create, "topk"))}
    assert outdated(arms, profile="smoke") is None
    (tmp_path / "smoke").rename(tmp_path / "published")
    assert outdated(arms | {"a": replace(small, steps=5), "new": small}) == ["a", "new"]
    assert outdated(arms | {"own": replace(small, gate=partial(gates.create, "switch"))}) == ["own"]
    assert outdated(arms, [0, 1]) == ["a", "own"]
    assert outdated(arms) is None


def test_eight_bit_experts_are_judged_on_the_causal_loss():
    scored = {"held_out": {"loss": 1, "causal_loss": 4}, "quantized": {"int8": {"loss": 1, "causal_loss": 5}}}
    assert tables.quantized({"arm": [{"config": {"seed": 0}, **scored}]})["percent"].tolist() == [25]


def test_only_gaps_over_five_percent_are_losses():
    times = {"moelab": 1.0, "loop": 3.0, "grouped_mm": 0.97, "grouped_mm compiled": 0.8, "bmm ceiling": 0.5}
    cell = {"shape": "a", "pass": "forward", "tokens": 1, "mode": "eager"}
    rows = [cell | {"contender": name, "ms": ms} for name, ms in times.items()] + [{"shape": "b", "skipped": "yes"}]
    assert tables.losses({"rows": rows})["a"].to_dict() == {("forward", 1, "eager", "grouped_mm compiled"): 0.8}


def test_on_a_gpu_a_case_that_raises_loses_no_other_and_fails_the_run(tmp_path, monkeypatch, capsys):
    def rows(case, device):
        yield {"before": case.num_experts}
        yield {"after": 1 / (case.num_experts - 4)}

    on_the_cpu = module.benchmark
    monkeypatch.setattr(module, "benchmark", lambda *given, device, **options: on_the_cpu(*given, **options))
    study, cases = Study("q", "smoke", tmp_path), [Trial("topk", count, 2, None, [0.0], [0]) for count in (4, 5)]
    with pytest.raises(ZeroDivisionError):
        study.benchmark(cases, rows)
    found = study.benchmark(cases, rows, "speed", device="cuda")["rows"]
    assert [list(row)[-1] for row in found] == ["before", "skipped", "before", "after"]
    assert "Traceback" in capsys.readouterr().err
    assert len(list(study.cache.glob("*.json"))) == 1
    with pytest.raises(module.ClaimsFailed, match="in speed, the case broke off with ZeroDivisionError"):
        study.finish()
