"""Held-out text stays out of training."""

import json
import random
import textwrap

import corpora
import numpy as np
import pytest
from corpora import parquet, prose, sides

from moelab.lab.corpus import copies, load_corpus

cache, save = corpora.cache, corpora.save
BOOKS = [prose(seed, 5000) for seed in range(5)]


def leaked(corpus, length=128):
    """The share of held-out windows that stand verbatim in training."""
    train = corpus.train.tobytes()
    return np.mean([window.tobytes() in train for window in corpus.windows("held_out", length)])


def edited(text, every):
    words = text.split(" ")
    words[::every] = ["changed"] * len(words[::every])
    return " ".join(words)


def test_five_books_and_a_copy_of_the_last(save):
    for name, book in zip("abcdef", [*BOOKS, BOOKS[-1]], strict=True):
        folder = save(f"books/{name}.txt", book).parent
    corpus = load_corpus(folder)
    assert leaked(corpus) == 0
    assert len(corpus.train) > 0.89 * len("".join(BOOKS) + BOOKS[-1])


@pytest.mark.parametrize("seed", range(3))
def test_one_file_in_which_every_document_stands_twice(save, seed):
    documents = [prose(number, 80) for number in range(100)] * 2
    random.Random(seed).shuffle(documents)
    assert leaked(load_corpus(save("twice.txt", "\n\n".join(documents)))) == 0


NEAR = {
    "exact": lambda text: text,
    "wrapped again": lambda text: textwrap.fill(text, 33),
    "capitals": str.upper,
    "other punctuation": lambda text: text.replace(".", "…”").replace(" ", ", "),
    "a word in fifteen changed": lambda text: edited(text, 15),
    "quoted": lambda text: textwrap.indent(text, "> "),
}


@pytest.mark.parametrize("alphabet", ["abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуф"], ids=["latin", "cyrillic"])
@pytest.mark.parametrize("change", NEAR)
def test_a_near_copy_is_cut_and_nothing_else(save, monkeypatch, change, alphabet):
    monkeypatch.setattr(copies, "PIECE", 1001)  # so that the pieces cut the copy, and its characters
    before, held_out, after = (prose(seed, words, alphabet) for seed, words in enumerate((2000, 600, 2000)))
    save("set/train.parquet", parquet(text=[f"{before} {NEAR[change](held_out)} {after}"]))
    train, kept = sides(load_corpus(save("set/test.parquet", parquet(text=[held_out])).parent))
    assert kept == held_out + "\n\n"
    assert train.startswith(before[:-9])
    assert train.endswith(after[9:] + "\n\n")
    assert len(train) - len(before) - len(after) < 0.03 * len(held_out)


@pytest.mark.parametrize("alphabet", ["abcdefghijklmnopqrstuvwxyz", "абвгдежзиклмнопрстуф"], ids=["latin", "cyrillic"])
def test_stock_phrases_are_no_copies(save, alphabet):
    phrase = prose("phrase", 10, alphabet)
    text = "\n".join(f"{prose(seed, 200, alphabet)} {phrase}" for seed in range(60))
    assert "".join(sides(load_corpus(save("a.txt", text)))) == text + "\n\n"


def test_domains_keep_their_bounds_when_copies_are_cut(save, monkeypatch):
    monkeypatch.setattr(copies, "PIECE", 1000)
    for domain, alphabet in {"digits": "0123456789", "latin": "abcdefghij"}.items():
        held_out = prose(0, 300, alphabet)
        save(f"set/{domain}/test.jsonl", json.dumps({"text": held_out}))
        path = save(f"set/{domain}/train.jsonl", json.dumps({"text": held_out + prose(1, 900, alphabet)}))
    corpus = load_corpus(path.parents[1])
    windows, rows = corpus.windows("train", 8), corpus.windows_by_domain("train", 8)
    assert leaked(corpus) == 0
    assert not any(map(str.isalpha, corpus.decode(windows[rows["digits"]].ravel())))
    assert not any(map(str.isdigit, corpus.decode(windows[rows["latin"]].ravel())))
    assert len(rows["digits"]) + len(rows["latin"]) >= len(windows) - 1


def test_copies_among_token_ids_are_cut(save):
    ids = np.random.default_rng(0).integers(5000, size=10_000).astype("<u2")
    corpus = load_corpus(save("a.bin", ids.tobytes() * 2), vocab_size=5000)
    assert corpus.held_out.tolist() == ids[-1000:].tolist()
    assert leaked(corpus, 16) == 0
    assert len(corpus.train) in range(18_000, 18_000 + copies.STRIDE)


def test_a_text_that_only_repeats_itself_is_refused(save):
    with pytest.raises(ValueError, match=r"a\.txt only repeats itself"):
        load_corpus(save("a.txt", prose(0, 100) * 50))


def test_losing_most_of_the_training_text_is_said(save):
    save("set/train.txt", BOOKS[0] + prose(9, 2000))
    with pytest.warns(UserWarning, match=r"7\d% of the training text of set copies held-out text"):
        assert leaked(load_corpus(save("set/valid.txt", BOOKS[0]).parent)) == 0
