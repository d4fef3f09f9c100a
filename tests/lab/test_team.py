"""Several processes train the lab's model as one does."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import launch, rank_device

from moelab import gates
from moelab.lab.corpus import load_corpus
from moelab.lab.profiles import PROFILES
from moelab.lab.train import checkpoint, train
from moelab.lab.train.step import Stepper

pytestmark = pytest.mark.xdist_group("team")
# Five sequences a micro-batch, which no number of ranks here divides.
CONFIG = replace(PROFILES["smoke"].config, gate="deepseek_v3", top_k=2, batch=10, accumulation=2, traffic_ranks=2)


def own_gate(dim, num_experts, top_k):
    return gates.create("topk", dim, num_experts, top_k)


CONFIGS = {
    "moe": CONFIG,
    "dense": replace(CONFIG, dense=True),
    "first block dense": replace(CONFIG, dense_layers=[0]),
    "classic": CONFIG.with_recipe("classic"),
    # FSDP2 cuts their matrices. With top-2 of 2, a zero start would leave only rounding in the first gradients.
    "few experts": replace(CONFIG, gate=own_gate, num_experts=2, hidden_dim=10, init="uniform"),
}


def run(config, corpus, **options):
    # In bf16, a sum in another order soon routes a token elsewhere.
    with mock.patch("moelab.lab.devices.compute_dtype", return_value=torch.float32):
        return train(config, corpus, device=rank_device(), progress=False, **options)


def stop_after_two_steps(corpus, path, **options):
    step = Stepper.__call__

    def call(stepper, number):
        return step(stepper, number) if number < 2 else sys.exit()

    with mock.patch.object(Stepper, "__call__", call), pytest.raises(SystemExit):
        run(CONFIG, corpus, checkpoint=path, checkpoint_seconds=0, **options)


def holds_a_quarter(step, model):
    assert step > 2
    assert all(4 * weight.to_local().numel() == weight.numel() for weight in model.parameters())


def all_runs(text_file, folder):
    corpus = load_corpus(text_file)
    found = {name: run(config, corpus, expert_ranks=2) for name, config in CONFIGS.items()}
    found["from one"] = run(CONFIG, corpus, checkpoint=folder / "one.pt", expert_ranks=4)
    stop_after_two_steps(corpus, folder / "four.pt", expert_ranks=2)
    stop_after_two_steps(corpus, folder / "again.pt", expert_ranks=2)
    dist.barrier()
    found["from four"] = run(CONFIG, corpus, checkpoint=folder / "again.pt", expert_ranks=1, watch=holds_a_quarter)
    refused = {
        "does not divide the 4": ({}, 3),
        "too small": ({"batch": 6}, 2),
        "one process": ({"half_weights": True}, 2),
    }
    for message, (fields, ranks) in refused.items():
        with pytest.raises(ValueError, match=message):
            run(replace(CONFIG, **fields), corpus, expert_ranks=ranks)
    dist.barrier()
    return found


def assert_same_run(actual, expected):
    for record, wanted in zip(*([*run["history"], run["held_out"]] for run in (actual, expected)), strict=True):
        assert record.keys() == wanted.keys()
        for key, value in wanted.items():
            assert record[key] == (pytest.approx(value, rel=1e-4) if isinstance(value, float) else value), key


@pytest.mark.slow
def test_ranks_train_and_resume_as_one_process(corpus, text_file, tmp_path):
    stop_after_two_steps(corpus, tmp_path / "one.pt")
    world = launch(all_runs, 4, text_file, tmp_path, timeout=400)
    expected = {name: run(config, corpus) for name, config in CONFIGS.items()}
    for found in world:
        for name, actual in found.items():
            assert_same_run(actual, expected.get(name, expected["moe"]))
    for name, step in (("four.pt", 2), ("one.pt", 4)):
        assert (checkpoint.load(tmp_path / name)["step"], (tmp_path / name).exists()) == (step, False)
        assert_same_run(run(CONFIG, corpus, checkpoint=tmp_path / name), expected["moe"])
        assert list(tmp_path.glob(f"{name}*")) == [tmp_path / name]


@pytest.mark.slow
def test_torchrun_trains_and_reports_once(corpus, text_file, tmp_path, device):
    command = f"--standalone --nproc-per-node 2 -m moelab train --profile smoke --device {device.type}".split()
    command += ["--corpus", text_file, "--out", tmp_path]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *command], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("causal loss") == 1
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["environment"]["ranks"], record["environment"]["expert_ranks"]) == (2, 2)
    assert record["history"][-1]["loss"] < record["history"][0]["loss"]
