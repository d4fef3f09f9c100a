"""A corpus's domains, and micro-batches that keep to one."""

import json

import numpy as np
import pytest

from moelab.lab.config import Config
from moelab.lab.corpus import load_corpus
from moelab.lab.train import train
from moelab.lab.train.batches import Batches

CONFIG = Config(
    dim=16,
    hidden_dim=16,
    context=8,
    batch=8,
    accumulation=4,
    single_domain=True,
    steps=4,
    eval_windows=4,
    compile=False,
)
ALPHABETS = {"digits": "0123456789", "greek": "αβγδεζηθικ", "latin": "abcdefghij"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOELAB_CACHE", str(tmp_path / "cache"))


def write(folder, documents, length=40):
    random = np.random.default_rng(0)
    for name, count in documents.items():
        (folder / name / "deeper").mkdir(parents=True)
        texts = ["".join(random.choice(list(ALPHABETS[name]), length)) for _ in range(count)]
        (folder / name / "deeper/all.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


def kinds(text):
    return {name for name, alphabet in ALPHABETS.items() if set(alphabet) & set(text)}


@pytest.mark.parametrize("vocab_size", [256, 300])
@pytest.mark.parametrize("split", ["train", "held_out"])
def test_a_domains_windows_are_those_that_hold_its_text_alone(split, vocab_size, tmp_path):
    folder = write(tmp_path / "texts", {"digits": 150, "greek": 150, "latin": 150})
    (folder / "loose.txt").write_text("?" * 100)
    corpus = load_corpus(folder, vocab_size=vocab_size)
    texts = [corpus.decode(window) for window in corpus.windows(split, 8)]
    assert corpus.domains == tuple(ALPHABETS)
    for domain, rows in corpus.windows_by_domain(split, 8).items():
        pure = {row for row, text in enumerate(texts) if kinds(text) == {domain} and "?" not in text}
        assert set(rows) <= pure
        assert len(pure - set(rows)) <= 2  # one may reach into a neighbour's blank line or half a letter


def test_domains_follow_the_text_when_the_tail_is_held_out(tmp_path):
    corpus = load_corpus(write(tmp_path / "texts", {"digits": 1, "latin": 1}, length=398))
    rows = corpus.windows_by_domain("train", 10)
    assert [own.tolist() for own in rows.values()] == [list(range(39)), list(range(40, 75))]
    with pytest.raises(ValueError, match="held_out split of texts has no window of 11 tokens in the domain 'digits'"):
        corpus.windows_by_domain("held_out", 10)


def test_a_corpus_without_two_domains_is_refused(text_file, tmp_path):
    one = write(tmp_path / "texts", {"latin": 9})
    for source, message in ((text_file, "has no domains"), (one, "only the domain 'latin'"), (one / "latin", "deeper")):
        with pytest.raises(ValueError, match=f"{message}.*a subfolder for each kind"):
            train(CONFIG, load_corpus(source), progress=False)


def test_micro_batches_keep_to_a_domain_and_steps_to_the_mixture(tmp_path):
    corpus = load_corpus(write(tmp_path / "texts", {"digits": 70, "latin": 130}))
    batches, steps = Batches(corpus, CONFIG), []
    for step in range(300):
        parts = np.split(batches(step)[0], 4)
        found = [kinds(corpus.decode(part.flatten())) for part in parts]
        assert all(len(each) == 1 for each in found)
        steps.append([each == {"digits"} for each in found])
    assert set(np.sum(steps, 1)) == {1, 2}
    assert np.mean(steps) == pytest.approx(0.35, abs=0.03)
    assert np.mean(steps, 0) == pytest.approx(0.35, abs=0.1)


def test_a_domain_repeats_no_window_and_resumes_in_its_place(tmp_path):
    batches = Batches(load_corpus(write(tmp_path / "texts", {"digits": 70, "latin": 130})), CONFIG)
    batches.windows = np.arange(len(batches.windows))
    drawn = [batches(step)[0] for step in range(len(batches.windows) // CONFIG.batch // 2)]
    assert len(np.unique(drawn)) == np.size(drawn) > 100
    for step in (3, 9, 2):
        assert np.array_equal(batches(step)[0], drawn[step])
