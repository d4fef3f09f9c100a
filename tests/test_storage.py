import json
import os
import pickle
import resource
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import moelab
from moelab import parallel, storage
from moelab.lab.corpus import load_corpus
from moelab.lab.train import checkpoint


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "run.json"
    storage.save_json("sweep", {"runs": 1}, path)

    def write_half():
        with storage.atomic(path) as scratch:
            scratch.write_text('{"lo')
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert storage.load_json("sweep", path) == {"format": "moelab.sweep", "version": 1, "runs": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "run.json is not valid JSON"),
        ("[1]", "run.json is not a moelab run file"),
        ('{"format": "moelab.claims", "version": 1}', "run.json is not a moelab run file"),
        ('{"format": "moelab.run", "version": 99}', "has run format 99.*upgrade moelab"),
        ('{"format": "moelab.run", "version": 1, "config": {}}', "run.json is damaged: it lacks corpus, "),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        storage.load_json("run", tmp_path / "run.json")


VERSION_1 = Path(__file__).parent / "version_1"


def test_a_changed_digit_is_found_but_another_layout_is_no_damage(tmp_path):
    saved = storage.save_json("sweep", {"runs": {"é": [1.0, 0.125, 7]}}, path := tmp_path / "sweep.json")
    text = json.dumps(json.loads(path.read_bytes()), indent=2, sort_keys=True, ensure_ascii=False).replace("1.0", "1")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert storage.load_json("sweep", path) == saved
    path.write_text(text.replace("0.125", "0.135"), encoding="utf-8")
    with pytest.raises(ValueError, match=r"sweep\.json is damaged"):
        storage.load_json("sweep", path)


def test_a_second_writer_is_refused_until_the_first_is_done(tmp_path):
    for _ in range(2):
        with storage.sole_writer(tmp_path / "run.json"), pytest.raises(OSError, match=r"is writing .*run\.json"):
            storage.sole_writer(tmp_path / "run.json").__enter__()
    assert not list(tmp_path.iterdir())
    with storage.sole_writer(tmp_path / "checkpoint.json"), pytest.raises(OSError, match="is writing"):
        parallel.save_checkpoint(tmp_path, torch.nn.Linear(1, 1))


def with_zeros(path, share):
    content = bytearray(path.read_bytes())
    start = int(share * (len(content) - 4096))
    content[start : start + 4096] = bytes(4096)
    path.write_bytes(content)


@pytest.mark.parametrize("share", [0, 0.3, 0.6, 0.9, 1])
def test_zeros_in_a_released_checkpoint_are_found(tmp_path, share):
    with_zeros(path := Path(shutil.copy(VERSION_1 / "checkpoint.pt", tmp_path)), share)
    with pytest.raises(ValueError, match=r"checkpoint\.pt is damaged"):
        checkpoint.load(path)


@pytest.mark.parametrize("share", [0, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("released", [True, False])
def test_zeros_in_a_sharded_checkpoint_are_found_before_anything_changes(tmp_path, released, share):
    layer = moelab.MoE(*((8, 4) if released else (32, 32)), 8, "deepseek_v3", top_k=2)
    optimizer = torch.optim.AdamW(layer.parameters())
    if released:
        shutil.copytree(VERSION_1 / "sharded", tmp_path, dirs_exist_ok=True)
    else:
        parallel.save_checkpoint(tmp_path, layer, optimizer)
    with_zeros(next(tmp_path.glob("*/__0_0.distcp")), share)
    torch.nn.utils.vector_to_parameters(torch.ones(10**5), layer.parameters())
    with pytest.raises(ValueError, match=r"__0_0\.distcp is damaged"):
        parallel.load_checkpoint(tmp_path, layer, optimizer)
    assert all((parameter == 1).all() for parameter in layer.parameters())


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["metadata", "settings"])
def test_opening_a_sharded_checkpoint_runs_no_code(tmp_path, place):
    layer, code = moelab.MoE(8, 4, 8, "deepseek_v3", top_k=2), MakesAFolder(tmp_path / "ran")
    optimizer = torch.optim.AdamW([{"params": layer.parameters(), "note": code}])
    if place == "settings":
        parallel.save_checkpoint(tmp_path, layer, optimizer)
    else:
        shutil.copytree(VERSION_1 / "sharded", tmp_path, dirs_exist_ok=True)
        path = next(tmp_path.glob("*/.metadata"))
        path.write_bytes(pickle.dumps(code).ljust(path.stat().st_size))
    with pytest.raises((ValueError, OSError), match="mkdir"):
        parallel.load_checkpoint(tmp_path, layer, optimizer)
    assert not code.path.exists()


def test_a_learning_rate_of_numpys_comes_back(tmp_path):
    layer = torch.nn.Linear(1, 1)
    optimizer, other = (torch.optim.SGD(layer.parameters(), lr) for lr in (torch.tensor(0.5).double().numpy()[()], 1))
    parallel.save_checkpoint(tmp_path, layer, optimizer)
    parallel.load_checkpoint(tmp_path, layer, other)
    assert other.param_groups[0]["lr"] == 0.5


@pytest.mark.parametrize("kind", ["run", "checkpoint", "sharded"])
def test_a_write_that_fails_names_the_file_and_the_cause(tmp_path, kind):
    layer, limits = torch.nn.Linear(256, 256), resource.getrlimit(resource.RLIMIT_FSIZE)
    stepper = SimpleNamespace(model=layer, optimizer=torch.optim.SGD(layer.parameters()), size=1)
    save = {
        "run": lambda: storage.save_json("run", {"a": [0] * 10**5}, tmp_path / "run.json"),
        "checkpoint": lambda: checkpoint.save(tmp_path / "checkpoint.pt", {}, 1, stepper),
        "sharded": lambda: parallel.save_checkpoint(tmp_path, layer),
    }[kind]
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, limits[1]))  # as a full disk would
    try:
        with pytest.raises(OSError, match=f"File too large: '{tmp_path}"):
            save()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


def test_damaged_tokens_are_prepared_again(text_file, tmp_path, monkeypatch):
    monkeypatch.setenv("MOELAB_CACHE", str(tmp_path))
    path = load_corpus(text_file).folder / "train.bin"
    tokens = path.read_bytes()
    with_zeros(path, 0.5)
    assert load_corpus(text_file).train.tobytes() == tokens
