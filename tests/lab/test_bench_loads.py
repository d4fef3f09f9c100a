from dataclasses import replace

import pytest
import torch

import moelab
from moelab.lab.bench import BALANCED, SKEWED, Case, Load, benchmark, cases, granite, layer_rows, recorded
from moelab.lab.bench.recorded import find_load, short_run_load
from moelab.lab.config import Config
from moelab.lab.profiles import find_profile
from moelab.lab.study import tables
from moelab.lab.train import checkpoint, train
from moelab.lab.train.evaluate import pick_windows
from moelab.lab.train.model import LanguageModel

CPU, SMOKE = torch.device("cpu"), find_profile("smoke")
CASE = Case("tiny", 3, 64, 32, 4, 2, large=False, seconds=0.001, contenders=("moelab",))


@pytest.mark.parametrize(("num_experts", "peak"), [(128, 12.7), (64, 6.6)])
def test_the_skewed_load_is_as_uneven_as_its_formula_makes_it(num_experts, peak):
    balanced, skewed = (load.ids(16384, num_experts, 8).flatten().bincount().float() for load in (BALANCED, SKEWED))
    assert skewed.max() / skewed.mean() == pytest.approx(peak, rel=0.02)
    assert balanced.max() / balanced.mean() < 1.15


def test_small_batches_take_a_recording_in_order_and_repeat_it():
    ids = torch.tensor([[0, 1], [2, 3], [1, 2], [3, 0]])
    batches = CASE.route(CASE.draw(CPU, torch.float32)[0], Load.replaying("mine", ids, 4))
    assert torch.equal(torch.cat([batch.experts for batch in batches]), ids.repeat(6, 1))


def test_each_load_has_its_rows_and_another_recording_is_another_case(tmp_path):
    for ids, peak in (([[0, 1]], 2), ([[0, 1], [2, 3]], 1)):
        case = replace(CASE, loads=(BALANCED, Load.replaying("mine", torch.tensor(ids), 4)))
        record = benchmark([case], layer_rows, folder=tmp_path, progress=False)
        assert tables.timings(record, "peak_load").loc[("forward", 3, "eager", "mine", "moelab"), "tiny"] == peak


@pytest.mark.parametrize(
    ("ids", "message"), [([0, 1], r"must be \[N, K\]"), ([[0, -1]], "from 0 to 3, got -1"), ([[4, 1]], "got 4")]
)
def test_a_bad_recording_is_refused(ids, message):
    with pytest.raises(ValueError, match=message):
        Load.replaying("mine", torch.tensor(ids), 4)


def test_a_recording_serves_only_the_shapes_that_it_fits():
    one, other = (Load.replaying("mine", torch.tensor([[0, last]]), 8) for last in (1, 2))
    assert [case.shape for case in cases("smoke", tokens=[2], loads=[one])] == ["mixtral"]
    with pytest.raises(ValueError, match="mixtral has two loads of one name"):
        cases("smoke", loads=[one, other])


@pytest.mark.parametrize("profile", ["cpu", "gpu"])
def test_granite_runs_at_its_own_widths_though_another_shape_has_its_counts(profile):
    load = find_load("granite", CPU)
    [case] = cases(profile, tokens=[2], loads=[load])
    assert (case.dim, case.hidden_dim, case.num_experts, case.top_k) == (1024, 512, 32, 8)
    both = {case.shape: case.loads for case in cases(profile, tokens=[2], loads=[BALANCED, load])}
    assert (both["dsv3"], both[case.shape]) == ((BALANCED,), (BALANCED, load))
    assert [case.loads for case in cases(profile, ["dsv3"], [2], loads=[load])] == [(load,)]


def test_granites_routes_are_whole_documents_of_each_domain():
    found = granite.routes()
    ids = torch.cat(found.documents, 1)
    assert found.domains == ["prose", "python", "translations", "javascript"] * 8
    assert (len(ids), ids.shape[2]) == (len(found.layers), 8)
    assert (ids.sort().values.diff() > 0).all()
    assert torch.equal(find_load(f"granite:{found.layers[1]}", CPU).recording, ids[1])
    with pytest.raises(ValueError, match="layer"):
        find_load("granite:0", CPU)


def test_a_trace_without_widths_says_so_and_can_be_given_them(tmp_path, monkeypatch):
    monkeypatch.setattr("moelab.traces.following.Follower.measure", lambda *_: None)  # as earlier releases wrote them
    with moelab.traces.record(layer := moelab.MoE(8, 8, 4), old := tmp_path):
        layer(torch.randn(3, 8))
    with pytest.warns(UserWarning, match="does not say how wide its experts are.*--widths"):
        assert find_load(f"{old}:0", CPU).widths is None
    [case] = cases("gpu", tokens=[2], loads=[find_load(f"{old}:0", CPU, widths=(48, 80))])
    assert (case.dim, case.hidden_dim) == (48, 80)


def test_a_short_run_gives_its_trained_models_ids_on_held_out_text(corpus, text_file, tmp_path):
    load = short_run_load("smoke", "dsv3", 32, str(text_file), "text", tmp_path, CPU)
    saved = checkpoint.load(next(tmp_path.glob("*/checkpoint.pt")))
    config = replace(Config.from_json(saved["run"]["config"]), eval_windows=2)
    model = LanguageModel(config, corpus.vocab_size).eval()
    model.load_state_dict(saved["model"])
    _, routings = model(pick_windows(corpus.windows("held_out", config.context), config, CPU)[:, :-1])
    assert load.fits(32, 8)
    assert torch.equal(load.recording, routings[-1].experts)
    assert short_run_load("smoke", "dsv3", 32, str(text_file), "text", tmp_path, CPU) == load


def test_a_run_on_the_large_corpus_needs_no_corpus_named(corpus, tmp_path, monkeypatch):
    train(SMOKE.config, replace(corpus, name="Large-1"), checkpoint=tmp_path / "checkpoint.pt")
    monkeypatch.setattr(recorded, "load_corpus", lambda source, **_: {"builtin:large": corpus}[source])
    assert find_load(str(tmp_path), CPU).fits(8, 2)


def test_a_run_without_routing_or_of_another_corpus_is_refused(corpus, text_file, tmp_path):
    (tmp_path / "other.txt").write_text(text_file.read_text()[::-1])
    for folder, dense, source, message in (
        ("dense", True, text_file, "is dense"),
        ("sparse", False, tmp_path / "other.txt", "was trained on sums.txt, not on this other.txt"),
    ):
        config = replace(SMOKE.config, dense=dense, steps=1)
        train(config, corpus, checkpoint=tmp_path / folder / "checkpoint.pt", progress=False)
        with pytest.raises(ValueError, match=message):
            find_load(str(tmp_path / folder), CPU, str(source))
