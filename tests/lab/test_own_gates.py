"""The user's gates: building them, knowing their code, and stepping them."""

import functools
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
import torch

from moelab import gates
from moelab.lab.config import PROFILES, Config
from moelab.lab.fingerprint import fingerprint
from moelab.lab.study import tables
from moelab.lab.sweep import run_key, sweep
from moelab.lab.train import capture, checkpoint, train
from moelab.lab.train.step import Stepper

SMALL = PROFILES["smoke"].config
CELL = """
import dataclasses, functools, logging, math
import torch
from moelab import gates

SCALE, TABLE, LOG = 2.0, torch.arange(3), logging.getLogger("mine")

@dataclasses.dataclass
class Settings:
    floor: float = 0.25

@functools.cache
def helper(x, power=3):
    return math.sqrt(x) ** power if x not in {"a", "b"} else LOG

class Stage(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.settings = Settings()

    @property
    def limit(self):
        return [TABLE[i] + 7 for i in range(2)]

    @torch.no_grad()
    def forward(self, scores, ids):
        return ids  # as they are

def factory(dim, num_experts):
    gate = gates.create("topk", dim, num_experts, scale=helper(SCALE))
    gate.capacity.append(Stage())
    return gate

unused = 5
"""


def run_cell(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["factory"]


def plain(dim, num_experts, **options):
    return gates.create("topk", dim, num_experts, **options)


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("2.0", "2.5", True),
        ("arange(3)", "arange(4)", True),
        ("0.25", "0.5", True),
        ("power=3", "power=4", True),
        ("math.sqrt", "math.exp", True),
        ("+ 7", "- 7", True),
        ("return ids", "return ids.flip(1)", True),
        ("unused = 5", "factory.scale = 2", True),
        ("# as they are", "\n", False),
        ("unused = 5", "unused = 6", False),
    ],
)
def test_the_digest_follows_what_a_factory_reaches(old, new, matters):
    before, after = (fingerprint(run_cell(source)) for source in (CELL, CELL.replace(old, new)))
    assert None not in (before, after)
    assert (before != after) == matters


def test_code_that_cannot_be_known_is_never_reused(corpus):
    lock = threading.Lock()

    def locked(dim, num_experts):
        with lock:
            return plain(dim, num_experts)

    def importing(dim, num_experts):
        import oracle  # noqa: F401

    def keys(gate):
        return {run_key(replace(SMALL, gate=gate), corpus, torch.device("cpu")) for _ in range(2)}

    with pytest.warns(UserWarning, match="its code cannot be known"):
        assert [len(keys(gate)) for gate in (locked, importing, plain)] == [2, 2, 1]
    assert fingerprint(run_cell("def factory():\n    from .select import mine")) is None
    assert fingerprint(run_cell("def factory():\n    from select import select")) is not None
    assert len(keys(functools.partial(plain, scale=2)) | keys(functools.partial(plain, scale=3))) == 2


def test_a_factory_trains_as_the_preset_that_it_builds(corpus, device):
    config = replace(SMALL, top_k=3, gate_options={"z_weight": 0.1})
    preset, own = (train(replace(config, gate=gate), corpus, device=device, progress=False) for gate in ("topk", plain))
    assert own["history"] == preset["history"]


def test_a_checkpoint_of_an_edited_gate_is_refused(corpus, tmp_path):
    def run(source):
        return train(replace(SMALL, gate=run_cell(source)), corpus, checkpoint=tmp_path / "run.pt", progress=False)

    assert run(CELL) == run(CELL)
    with pytest.raises(ValueError, match="the gate's code was"):
        run(CELL.replace("2.0", "2.5"))


SWEEP = """
import os, sys
from dataclasses import replace
from pathlib import Path
from moelab.lab.config import PROFILES
from moelab.lab.corpus import load_corpus
from moelab.lab.sweep import sweep

gates_ = {"cell": factory, "module": "mine:factory", "path": "mine.py:factory"}
arms = {name: replace(PROFILES["smoke"].config, gate=gate) for name, gate in gates_.items()}
Path("mine.py").write_text("from helper import factory")
Path("helper.py").write_text(sys.argv[2])
for jobs in (2, 1, 2):
    runs = sweep(arms, [0], load_corpus(sys.argv[1]), "cache", jobs=jobs, progress=False)
    print(len(os.listdir("cache")), len({run["held_out"]["loss"] for (run,) in runs.values()}))
    if jobs == 1:
        Path("helper.py").write_text(sys.argv[2].replace("2.0", "12.5"))
"""


def test_workers_train_the_users_gates_and_notice_an_edit(corpus, text_file, tmp_path):
    # functools.cache pickles by name, which a worker cannot look up in a notebook.
    program = CELL.replace("@functools.cache", "") + SWEEP
    command = [sys.executable, "-c", program, text_file, CELL]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == ["3 1", "3 1", "5 2"], done.stderr


def test_opening_a_saved_run_runs_no_code_that_it_names(corpus, tmp_path):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w').close()")
    trap, path = f"{tmp_path / 'trap.py'}:gate", tmp_path / "run.pt"
    run = train(SMALL, corpus, checkpoint=path, progress=False)
    run["config"]["gate"] = trap
    assert len(tables.history({"arm": [run]})) == 4
    assert len(tables.results({"arm": [run]})) == 1
    torch.save(checkpoint.load(path) | {"run": run}, path)
    with pytest.raises(ValueError, match="belongs to another run"):
        train(SMALL, corpus, checkpoint=path)
    assert not (tmp_path / "sprung").exists()
    with pytest.raises(ValueError, match="has no 'gate'"):
        Config.from_json(run["config"]).build_gate()
    assert (tmp_path / "sprung").exists()


def test_a_bad_factory_fails_a_sweep_before_its_first_run(corpus, tmp_path):
    with pytest.raises(TypeError, match=r"must return a torch\.nn\.Module, got int"):
        sweep({"good": SMALL, "bad": replace(SMALL, gate=max)}, [0], corpus, tmp_path / "runs", jobs=1)
    assert not (tmp_path / "runs").exists()


class Habit(torch.nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls = habit, 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, scores, ids):
        if self.habit == "reads":
            return ids if ids.max() >= 0 else -ids
        if self.habit == "counts":
            self.calls += 1
        elif self.habit == "rebinds":
            self.total = self.total + 1
        else:
            self.total.add_(1)
        return ids


def with_habit(dim, num_experts, habit):
    gate = gates.create("deepseek_v3", dim, num_experts, 2)
    gate.capacity.append(Habit(habit))
    return gate


def stepper(habit, corpus, device):
    config = replace(SMALL, gate=with_habit, gate_options={"habit": habit}, layers=1)
    return Stepper(config, corpus, device)


@pytest.mark.parametrize(("habit", "names"), [("in place", []), ("counts", ["calls"]), ("rebinds", ["total"])])
def test_state_that_a_replay_would_freeze_is_found(habit, names, corpus):
    step, found = stepper(habit, corpus, torch.device("cpu")), []
    with capture.assignments(step.model, found):
        step(0)
    assert found == [f"assigns blocks.0.feed_forward.gate.capacity.0.{name}" for name in names]


@pytest.mark.gpu
def test_a_sound_gate_of_the_users_is_captured(corpus, device):
    step = stepper("in place", corpus, device)
    for number in range(3):
        step(number)
    assert step.graph is not None
    assert step.model.blocks[0].feed_forward.gate.capacity[0].total == 3


@pytest.mark.gpu
@pytest.mark.parametrize(("habit", "reason"), [("reads", "waits for the GPU at"), ("counts", "assigns")])
def test_a_gate_that_cannot_be_captured_steps_eagerly(habit, reason, corpus, device):
    config = replace(SMALL, gate=with_habit, gate_options={"habit": habit})
    with pytest.warns(UserWarning, match=f"{reason}.*steps eagerly"):
        run = train(config, corpus, device=device, progress=False)
    assert run["history"] == train(replace(config, cuda_graph=False), corpus, device=device, progress=False)["history"]
    assert torch.cuda.get_sync_debug_mode() == 0
