"""What the tests of corpora share."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from moelab.lab.corpus import bpe, load_corpus


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOELAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def parquet(**columns):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def prose(seed, words, alphabet="abcdefghijklmnopqrstuvwxyz"):
    """Lines of ten words, drawn by Zipf's law from a language that every seed shares."""
    draw = random.Random(-1)
    language = ["".join(draw.choices(alphabet, k=draw.randint(2, 7))) for _ in range(2000)]
    drawn = random.Random(f"text {seed}").choices(language, [1 / rank for rank in range(1, 2001)], k=words)
    return "\n".join(" ".join(drawn[start : start + 10]) + "." for start in range(0, words, 10))


def sides(corpus):
    return [corpus.decode(side) for side in (corpus.train, corpus.held_out)]


def text_of(path, **options):
    return "".join(sides(load_corpus(path, **options)))


def tokenizer_json(size=400, **settings):
    """A byte-level BPE like GPT-2's, saved as it was last used: cutting its input short."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    spelt = {byte: 256 + n for n, byte in enumerate(byte for byte in range(256) if byte not in visible)}
    merges = [[half.translate(spelt) for half in pair] for pair in bpe.learn([prose(0, 2000).encode()], size)]
    vocab = [*(chr(byte).translate(spelt) for byte in range(256)), *map("".join, merges)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    content = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{"id": len(vocab), "content": "<end>", "special": True, **flags}],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(vocab)}, "merges": merges},
    }
    return json.dumps(content | settings)
