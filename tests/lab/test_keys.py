"""What changes the key of a run or a benchmark's case, and what does not."""

import ast
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from moelab.lab import sources
from moelab.lab.bench import benchmark
from moelab.lab.numerics import switched, switches
from moelab.lab.profiles import PROFILES
from moelab.lab.provenance import TRAINER
from moelab.lab.sweep import run_key
from moelab.lab.trial import Trial, trial_rows

CPU = torch.device("cpu")


@pytest.fixture
def key(corpus):
    return lambda: run_key(PROFILES["smoke"].config, corpus, CPU)


@pytest.mark.parametrize(
    ("module", "matters"),
    [
        *((name, True) for name in ("gates.score", "lab.train.loop", "kernels.triton.plan", "parallel.experts")),
        *((name, False) for name in ("compat.lmdeploy", "hf.experts", "lab.study.plots.runs", "lab.bench.layer")),
        ("cli.training", False),
        ("lab.profiles", False),
    ],
)
def test_a_runs_key_covers_the_code_that_trains(key, edit, module, matters):
    before = key()
    edit(f"moelab.{module}", '\n# A comment.\n"""A text."""\n')
    assert key() == before
    edit(f"moelab.{module}")
    assert (key() != before) == matters


def test_the_domains_count_where_batches_are_drawn_by_them(corpus, monkeypatch):
    def keys(cut):
        domains = dict(zip("ab", np.split(np.arange(9), [cut]), strict=True))
        monkeypatch.setattr(type(corpus), "windows_by_domain", lambda *_: domains)
        return [run_key(replace(PROFILES["smoke"].config, single_domain=on), corpus, CPU) for on in (False, True)]

    assert [before == after for before, after in zip(keys(3), keys(4), strict=True)] == [True, False]


def test_syntax_is_blind_to_docstrings_and_layout_alone():
    def same(*texts):
        return len({sources.digest(sources.syntax(ast.parse(text))) for text in texts}) == 1

    assert same("def f(a):\n  'Old.'\n  return g(a, 'b')", 'def f(a):\n    return g(\n        a,\n        "b",\n    )')
    for pair in (("a = 1", "a = 1.0"), ("a = 0", "a = False"), ("a[b:]", "a[:b]"), ("a = None", "a = ''")):
        assert not same(*pair)


def test_syntax_is_the_same_in_every_version_of_python():
    tree = ast.parse("def f(a, *, b=1):\n  return f'{a:<{b}} {a!r:{b}.{b}}', f'', f'{a=}', [*a][::2], {**a}")
    assert sources.digest(sources.syntax(tree)) == "46c6ee3f2ac4b481"
    spec = next(node for node in ast.walk(tree) if isinstance(node, ast.FormattedValue)).format_spec
    spec.values.append(ast.Constant(""))  # as 3.12.3 parses it
    assert sources.digest(sources.syntax(tree)) == "46c6ee3f2ac4b481"


@pytest.mark.parametrize(
    ("old", "new", "matters"),
    [
        ("// one", "// two", False),
        ("// why", "", False),
        ("int a", "/* a\n b */ int\n  a", False),
        ("// b", "// c", True),
        ("N 1", "N 2", True),
        ("+ +", "++", True),
    ],
)
def test_cuda_counts_without_its_comments(key, monkeypatch, old, new, matters):
    text = '#define N 1 // why\nint a = b + +c; // one\nasm("a // b");\n'
    monkeypatch.setitem(sources.CUDA, "plan.cu", text)
    before = key()
    monkeypatch.setitem(sources.CUDA, "plan.cu", text.replace(old, new))
    assert (key() != before) == matters


def test_training_loads_no_code_that_its_key_leaves_out(corpus, text_file):
    program = f"""
import sys
from moelab.lab.config import Config
from moelab.lab.corpus import load_corpus
from moelab.lab.train import train
train(Config(steps=2, eval_windows=4), load_corpus({str(text_file)!r}), schemes=["int8"])
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split()) & sources.MODULES.keys()
    assert "moelab.kernels.reference.gemm" in loaded
    for name in loaded - sources.reached(TRAINER):
        assert sources.syntax(ast.parse(sources.MODULES[name]).body) == [], name


@pytest.mark.parametrize(
    "change",
    [
        {"threads": 2},
        {"tf32": True},
        {"cpu_fp32": "bf16"},
        {"bf16_reduction": False},
        {"deterministic": True},
        {"default_dtype": "float64"},
    ],
    ids=str,
)
def test_what_changes_rounding_changes_the_key(key, change):
    before = key()
    with switched(change):
        assert change.items() <= switches(CPU).items()
        assert key() != before
    assert key() == before
    assert "threads" not in switches(torch.device("cuda"))


@pytest.mark.parametrize(
    "line", ["torch.set_float32_matmul_precision('high')", "torch.backends.fp32_precision = 'tf32'"]
)
def test_tf32_is_seen_however_it_is_set(line):
    program = f"import torch; from moelab.lab.numerics import switches; {line}; print(switches(torch.device('cuda')))"
    assert "'tf32': True" in subprocess.check_output([sys.executable, "-c", program], text=True)


def test_a_benchmarks_key_covers_the_code_that_measures_it(tmp_path, edit):
    def saved():
        benchmark([Trial("topk", 4, 2, None, [0.0], [0])], trial_rows, folder=tmp_path, progress=False)
        return len(list(tmp_path.iterdir()))

    assert saved() == 1
    for other in ("lab.train.loop", "lab.bench.skew", "hf.experts"):
        edit(f"moelab.{other}")
    assert saved() == 1
    for count, own in enumerate(("lab.trial", "lab.bench.timing", "gates.select"), 2):
        edit(f"moelab.{own}")
        assert saved() == count
    with switched({"threads": 2}):
        assert saved() == 5


def test_a_users_own_measure_is_known_by_its_code(tmp_path):
    def measured(value):
        def rows(case, device):
            yield {"value": value}

        return benchmark([Trial("topk", 4, 2, None, [], [])], rows, folder=tmp_path, progress=False)["rows"][0]["value"]

    assert [measured(value) for value in (1, 2, 1)] == [1, 2, 1]
    assert len(list(tmp_path.iterdir())) == 2
