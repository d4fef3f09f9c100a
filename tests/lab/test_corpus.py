"""Users' corpora: reading, splitting, tokenising and caching."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import pickle
import random
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import corpora
import numpy as np
import pyarrow as pa
import pytest
from corpora import parquet, prose, sides, text_of
from hypothesis import given, settings
from hypothesis import strategies as st

from moelab.lab.corpus import bpe, cache_dir, cores, load_corpus, tokens, vocabulary
from moelab.lab.corpus.text import clean

cache, save = corpora.cache, corpora.save

TEXT = "".join(f"Line {i}: café {i * i}, привет, 専門家 🙂\n\n    indented {i}\n" for i in range(40))
RECORDS = ["first\n  document", "deuxième", "第三"]
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in RECORDS)


def test_one_file_is_split_at_its_tail(save, tmp_path):
    corpus = load_corpus(str(save("book.txt", "a" * 95 + "bbb")))
    assert sides(corpus) == ["a" * 95, "bbb\n\n"]
    assert (corpus.name, corpus.vocab_size, corpus.train.dtype) == ("book.txt", 256, np.uint16)
    assert isinstance(corpus.train, np.memmap)
    assert not corpus.train.flags.writeable
    assert cache_dir() == tmp_path / "cache"


@pytest.mark.parametrize("count", [1, 2, 5, 20, 60])
def test_few_documents_fill_both_sides(save, count):
    texts = [f"документ {i} " * 9 + "." for i in range(count)]
    corpus = load_corpus(save("few.parquet", parquet(text=texts)))
    assert sorted("".join(sides(corpus)).split("\n\n")[:-1]) == sorted(texts)
    assert 0.025 <= len(corpus.held_out) / (len(corpus.train) + len(corpus.held_out)) <= 0.1


def test_many_documents_are_split_whole_with_copies_on_one_side(save):
    texts = [f"document {i}" for i in range(1000)]
    corpus = load_corpus(save("many.parquet", parquet(text=texts * 2)))
    train, held_out = (set(side.split("\n\n")[:-1]) for side in sides(corpus))
    assert train ^ held_out == set(texts)
    assert 30 <= len(held_out) <= 70


VARIANTS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "spaces at the ends": lambda text: "\n \n" + text.replace("\n", " \t\n") + "\n\n",
    "decomposed accents": lambda text: text.replace("é", "e\u0301").replace("è", "e\u0300"),
    "no last newline": lambda text: text.rstrip(),
    "joined files": lambda text: text.replace("\n", "\n\ufeff", 1),
} | {
    encoding + " marked" * len(mark): lambda text, e=encoding, m=mark: (m + text).encode(e)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    for mark in ("", "\ufeff")
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("suffix", "text"), [(".txt", TEXT), (".jsonl", JSONL)], ids=["text", "jsonl"])
def test_files_as_people_save_them(save, variant, suffix, text):
    saved = load_corpus(save("saved" + suffix, VARIANTS[variant](text)))
    assert saved.fingerprint == load_corpus(save("clean" + suffix, text)).fingerprint


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.text("ab \t\r\n\ufeff", max_size=6), max_size=6))
def test_cleaning_does_not_depend_on_the_cuts(pieces):
    lines = "".join(pieces).replace("\ufeff", "").splitlines()
    assert "".join(clean(pieces)) == "\n".join(line.rstrip() for line in lines).strip("\n")


def test_blank_lines_are_kept(save):
    code = "import os\n\n\ndef f():\n    a = 1\n\n    return a"
    assert text_of(save("a.py", code)) == text_of(save("a.jsonl", json.dumps({"text": code}))) == code + "\n\n"


def table(delimiter=",", before="", header=("id", "text", "label")):
    rows = io.StringIO()
    csv.writer(rows, delimiter=delimiter).writerows([header, *([7, text, "spam"] for text in RECORDS), ["", "", ""]])
    return before + rows.getvalue()


def arrow(writer):
    sink, rows = pa.BufferOutputStream(), pa.table({"id": [1, 2, 3], "text": RECORDS})
    with writer(sink, rows.schema) as file:
        file.write_table(rows, max_chunksize=2)
    return sink.getvalue().to_pybytes()


def packed(content, codec):
    return pa.compress(content, codec, asbytes=True)


def archive(kind, members):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as file:
            for name, text in members.items():
                file.writestr(name, text)
    else:
        with tarfile.open(fileobj=buffer, mode=f"w:{kind}") as file:
            for name, text in members.items():
                member = tarfile.TarInfo(name)
                member.size = len(text.encode())
                file.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


ARRAY = json.dumps([{"id": 1.5, "text": text} for text in RECORDS], ensure_ascii=False, indent=1)
FORMATS = {
    "a.jsonl": JSONL,
    "A.NDJSON": JSONL,
    "train": JSONL,
    "train.jsonl.00": JSONL,
    "train.jsonl.ab": JSONL,
    "train.jsonl-00000-of-00001": JSONL,
    "records.txt": JSONL,
    "null.jsonl": '{"text": null}\n\n' + JSONL,
    "array.json": ARRAY,
    "array": ARRAY,
    "array16.json": ARRAY.encode("utf-16"),
    "marked.json": "\ufeff" + ARRAY,
    "indented.json": "\n".join(json.dumps({"text": text}, indent=2) for text in RECORDS),
    "a.json.gz": gzip.compress(JSONL.encode("utf-16")),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.zst": packed(JSONL.encode(), "zstd"),
    "frames.jsonl.zst": packed(JSONL.encode()[:20], "zstd") + packed(JSONL.encode()[20:], "zstd"),
    "a.jsonl.lz4": packed(JSONL.encode(), "lz4"),
    "a.zip": archive("zip", {"a/b.jsonl": JSONL, "__MACOSX/a/._b.jsonl": "fork", "a/README.md": "About"}),
    "a.tar.gz": archive("gz", {"b.csv": table()}),
    "a.tgz": archive("gz", {"./b.jsonl": JSONL}),
    "a.tar.zst": packed(archive("", {"b.jsonl": JSONL}), "zstd"),
    "a.parquet": parquet(text=["", None, *(text.replace("\n", "\r\n") for text in RECORDS)]),
    "a.parquet.gz": gzip.compress(parquet(text=RECORDS)),
    "a.arrow": arrow(pa.ipc.new_stream),
    "a.feather": arrow(pa.ipc.new_file),
    "a.csv": table(),
    "typed.csv": "id, text\n" + "".join(f'7, "{text}"\n' for text in RECORDS),
    "a.tsv": table("\t"),
    "excel.csv": table(";", "sep=;\r\n").encode("utf-8-sig"),
    "titled.csv": table(before="Posts, by date\n\n", header=("ID", " Text ", "Label")),
    "joined.csv.gz": gzip.compress((table(before="id,text,label\r\n")).encode("utf-16")),
}


def needs_its_library(name):
    if name.startswith(("array", "marked", "indented")):
        pytest.importorskip("ijson")


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_records(save, name):
    needs_its_library(name)
    assert text_of(save(name, FORMATS[name])) == "first\n  document\n\ndeuxième\n\n第三\n\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", JSONL.replace("text", "body")), ("a.parquet", parquet(body=RECORDS)), ("a.csv", table(header="abc"))],
    ids=["jsonl", "parquet", "csv"],
)
def test_another_field(save, name, content):
    assert text_of(save(name, content), text_field="b" if name == "a.csv" else "body").endswith("\n\n第三\n\n")


def test_text_that_opens_with_a_brace_is_text(save):
    assert text_of(save("a.map", '{"version": 3}')) == '{"version": 3}\n\n'


def test_an_archive_is_a_folder(save):
    members = {"all/code/a.py": "pass", "all/prose/a.txt": "Words."}
    assert load_corpus(save("all.zip", archive("zip", members))).domains == ("code", "prose")
    save("data/train.tar.gz", archive("gz", {"a.txt": "one"}))
    assert sides(load_corpus(save("data/val.zip", archive("zip", {"a.txt": "two"})).parent)) == ["one\n\n", "two\n\n"]


def test_an_archive_writes_nothing_outside_the_cache(save, tmp_path):
    with pytest.raises(ValueError, match=r"a\.tar.*outside"):
        load_corpus(save("a.tar", archive("", {"../../../../../escaped.txt": "a"})))
    assert not list(tmp_path.rglob("escaped.txt"))


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.parquet", "data/validation-00000-of-00001.parquet", "data/test-00000.parquet"),
        ("train/data-00000.parquet", "validation/data-00000.parquet", "test/data-00000.parquet"),
        ("training_data/c4-train.00.jsonl", "training_data/c4_val.jsonl", "training_data/Test.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("train.jsonl", "test.jsonl"),
    ],
    ids=lambda names: names[0],
)
@pytest.mark.filterwarnings("error")
def test_a_data_set_keeps_its_own_splits(save, names):
    for name, text in zip(names, ("to learn", "to judge", "to leave"), strict=False):
        content = {"parquet": parquet(text=[text]), "jsonl": json.dumps({"text": text}), "raw": text}
        save(f"set/{name}", content[name.rpartition(".")[2]])
    save("set/train/dataset_info.json", '{"features": {}}')
    save("set/dataset_dict.json", '{"splits": []}')
    corpus = load_corpus(save("set/README.md", "About this data set. " * 99).parent)
    assert sides(corpus) == ["to learn\n\n", "to judge\n\n"]
    assert not {"train", "validation"} & set(corpus.domains)


def test_a_file_in_no_split_is_a_doubt(save):
    for name in ("train", "test", "more"):
        folder = save(f"set/{name}.jsonl", JSONL).parent
    with pytest.raises(ValueError, match=r"own splits, but these files are in none: more\.jsonl"):
        load_corpus(folder)


@pytest.mark.parametrize("names", ["train.py test_a.py b.py", "the-train.txt test-pilot.txt a.txt b.txt c.txt"])
def test_programs_and_libraries_have_no_splits(save, names):
    for number, name in enumerate([*names.split(), "README.md"]):
        folder = save(f"texts/{name}", f"text{number}").parent
    assert sorted(text_of(folder).split()) == [f"text{each}" for each in range(number + 1)]


def test_shards_are_read_and_their_readme_is_not(save):
    for number in range(2):
        save(f"set/{number}.jsonl.zst", packed(json.dumps({"text": f"shard{number}"}).encode(), "zstd"))
    assert sorted(text_of(save("set/README.md", "About").parent).split()) == ["shard0", "shard1"]


@pytest.mark.parametrize("others", [{"README.md": "About. " * 99}, {"a.jsonl": JSONL * 9}, {"notes.txt": "a"}])
@pytest.mark.parametrize("name", ["b.jsonl.zst", "b.jsonl.br", "b.avro", "b.parquet", "b.zip"])
def test_a_data_file_that_cannot_be_read_is_an_error(save, others, name):
    for other, content in others.items():
        save(f"set/{other}", content)
    with pytest.raises(ValueError, match=name):
        load_corpus(save(f"set/{name}", b"\x1b\0\0\x07\xff" * 9).parent)


def test_folder(save, monkeypatch):
    folder = save("data/a.md", "one").parent
    save("data/b/c.jsonl", '{"text": "two"}')
    save("data/d.parquet", parquet(text=["three"]))
    for clutter in (".hidden", ".git/config", "a.md~", "desktop.ini"):
        save(f"data/{clutter}", "clutter")
    save("data/empty.txt", "")
    save("data/logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (folder / "b/loop").symlink_to(folder)
    monkeypatch.setenv("MOELAB_CACHE", str(folder / "cache"))
    monkeypatch.chdir(folder)
    with pytest.warns(UserWarning, match=r"skipped 2 .*: empty\.txt, logo\.png"):
        corpus = load_corpus(".")
    assert corpus.name == "data"
    assert sorted("".join(sides(corpus)).split()) == ["one", "three", "two"]
    assert load_corpus(".").folder == corpus.folder


BAD = {
    "empty.txt": ("", "is empty"),
    "blank.jsonl": ("\ufeff \r\n\n", "is empty"),
    "legacy.txt": (b"a" * 20000 + "é!".encode("cp1252"), "not valid UTF-8 at byte 20000 .* save it as UTF-8"),
    "legacy.jsonl": (b'{"text": "a"}\n' * 1000 + b"\xe9!", "not valid UTF-8 at byte 14000 "),
    "cut16.txt": ("abc".encode("utf-16")[:-1], "not valid UTF-16-LE at byte 6 "),
    "image.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "is binary"),
    "stray.txt": (b"some words and then\0 some more words\n", "NUL at byte 19;"),
    "paper.pdf": (b"%PDF-1.7\n", "is a PDF"),
    "mixed.txt": (b"ab\n" * 2000 + "cd".encode("utf-16-le"), "line 2001: NUL"),
    "cut.txt.gz": (gzip.compress(TEXT.encode())[:-9], "ended before"),
    "cut.txt.xz": (lzma.compress(TEXT.encode())[:-9], "ended before"),
    "cut.txt.zst": (packed(TEXT.encode(), "zstd")[:-9], "Truncated"),
    "cut.zip": (archive("zip", {"a.txt": TEXT})[:-9], "not a zip file"),
    "cut.tar.gz": (archive("gz", {"a.txt": TEXT})[:-30], "ended before"),
    "inner.zip": (archive("zip", {"a.jsonl": "{a"}), "line 1: invalid JSON"),
    "ids.dat": (np.arange(5, 900, dtype="<u2").tobytes(), "is binary"),
    "train": ('{"body": "a"}\n', r"no field 'text'.*\['body'\]"),
    "missing.csv": ("id,body\n1,a\n", "no column 'text'.*'id,body'"),
    "label.csv": ("body,kind\na,image\nb,text\n", "no column 'text'.*'body,kind'"),
    "twice.csv": ("text,Text\na,b\n", "2 columns are named 'text'"),
    "comma.csv": ("id,text\n1,a\n2,b, c\n", "line 3: it has 3 cells and the header has 2"),
    "quote.tsv": ('id\ttext\n1\t"a\n2\tb\n', "line 3: unexpected end"),
    "broken.jsonl": ('{"text": "a"}\n\n{"text": \n', "line 3: invalid JSON"),
    "array.json": ('[{"text": "a"}, {"text": "b"}', "invalid JSON"),
    "bare.jsonl": ('"a"', "line 1: expected an object"),
    "missing.jsonl": ('{"id": 1, "body": "a"}', r"line 1: no field 'text'.*\['id', 'body'\]"),
    "number.jsonl": ('{"text": 7}', "line 1: field 'text' is 7, neither a string"),
    "half.jsonl": (r'{"text": "\ud83d"}', "line 1: .* surrogate"),
    "missing.parquet": (parquet(body=["a"]), r"no field 'text'.*\['body'\]"),
    "null.parquet": (parquet(text=[None, None]), "is empty"),
    "cut.parquet": (parquet(text=["a"])[:-9], "Parquet magic bytes"),
}


@pytest.mark.parametrize("name", BAD)
def test_errors_name_the_file_and_the_cause(save, name):
    needs_its_library(name)
    content, cause = BAD[name]
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load_corpus(save(name, content))


def test_bad_sources_and_options(save, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        load_corpus(tmp_path / "absent")
    with pytest.raises(ValueError, match="data is empty"):
        load_corpus(save("data/.hidden", "a").parent)
    save("data/good.txt", TEXT)
    with pytest.raises(ValueError, match=r"bad\.txt: it is binary"):
        load_corpus(save("data/bad.txt", b"\0\0\0\0").parent)
    with pytest.raises(ValueError, match=r"vocab_size .* got 255"):
        load_corpus(save("a.txt", TEXT), vocab_size=255)
    with pytest.raises(ValueError, match=r"vocab_size .* got 255"):
        load_corpus("builtin:large", vocab_size=255)
    with pytest.raises(ValueError, match="are builtin:django, builtin:large, builtin:huge; got builtin:vast"):
        load_corpus("builtin:vast")


def test_a_file_may_be_named_like_a_built_in_corpus(save, monkeypatch):
    monkeypatch.chdir(save("builtin:large", "mine").parent)
    assert text_of("./builtin:large") == text_of(Path("builtin:large")) == "mine\n\n"


def test_windows(save):
    corpus = load_corpus(save("short.txt", "abcdefghij"))
    windows = corpus.windows("train", 3)
    assert [bytes(row) for row in windows.tolist()] == [b"abcd", b"defg", b"ghij"]
    assert np.shares_memory(windows, corpus.train)
    assert corpus.windows("train", 10).shape == (1, 11)
    with pytest.raises(ValueError, match=r"short\.txt is too short: .* has 11 of its 12 tokens.* needs 12"):
        corpus.windows("train", 11)


def test_merges_are_of_the_most_frequent_pair():
    merges = bpe.learn([b"aaab\naaab\nab\nab\nab"], 300)
    assert merges == [("a", "b"), ("a", "a"), ("aa", "ab")]
    ids = bpe.encoder(tuple(merges), np.dtype("<u2"))("aaab aaé".encode())
    assert np.frombuffer(ids, "<u2").tolist() == [258, 32, 257, 0xC3, 0xA9]


@pytest.mark.parametrize(("vocab_size", "dtype"), [(280, np.uint16), (70000, np.uint32)])
def test_bpe_is_lossless_and_learnt_from_the_training_split(save, vocab_size, dtype):
    text = TEXT + "z" * 60 + "\x7f\xa0\x85."
    corpus = load_corpus(save("a.txt", text), vocab_size=vocab_size)
    assert "".join(sides(corpus)) == text + "\n\n"
    assert corpus.train.dtype == dtype
    assert 256 <= corpus.train.max() < vocab_size
    assert len(corpus.train) < len(TEXT.encode()) * 0.7
    assert (corpus.held_out == ord("z")).sum() == 60


def test_pickle_holds_no_tokens(save):
    corpus = load_corpus(save("a.txt", TEXT))
    train = corpus.train
    assert len(pickle.dumps(corpus)) < 600 < train.nbytes
    copy = pickle.loads(pickle.dumps(corpus))
    assert copy == corpus
    assert copy.train.filename == train.filename


def test_an_edit_is_noticed_even_with_the_same_size_and_date(save):
    path = save("a.txt", "before")
    old, stat = load_corpus(path), path.stat()
    while path.stat().st_ctime_ns == stat.st_ctime_ns:
        path.write_text("after!")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert text_of(path) == "after!\n\n"
    assert load_corpus(path).fingerprint != old.fingerprint
    assert "".join(sides(old)) == "before\n\n"


def test_simultaneous_loads_prepare_once(save, monkeypatch):
    calls, prepare = [], tokens.prepare
    monkeypatch.setattr(tokens, "prepare", lambda *args, **named: calls.append(args) or prepare(*args, **named))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(load_corpus, [save("a.txt", TEXT)] * 8))) == 1
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["manifest.json", "held_out.bin"])
@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 2)], ids=["absent", "cut"])
def test_unfinished_tokens_are_prepared_again(save, name, damage):
    path = save("a.txt", TEXT)
    damage(load_corpus(path).folder / name)
    assert text_of(path) == TEXT + "\n"


def test_many_cores_give_the_same_tokens(save, monkeypatch):
    text = prose(0, 60_000) * 2
    alone = load_corpus(save("a.txt", text), vocab_size=300)
    monkeypatch.setattr(cores, "SHARE", 1)
    monkeypatch.setattr(cores, "cpu_count", lambda: 2)
    monkeypatch.setattr(vocabulary, "BATCH", 4)
    assert load_corpus(save("b.txt", text), vocab_size=300).fingerprint == alone.fingerprint


def lines(texts):
    return "\n".join(json.dumps({"text": text}) for text in texts).encode()


STREAMED = {
    "one line.txt": "".join,
    "a.jsonl.zst": lambda texts: packed(lines(texts), "zstd"),
    "array.json": lambda texts: json.dumps([{"text": text} for text in texts]),
    "a.csv": lambda texts: "\n".join(["text", *texts]),
    "a.bin": "".join,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STREAMED)
def test_memory_is_flat_at_ten_times_the_size(save, name):
    needs_its_library(name)
    draw, peaks = random.Random(0), []
    for count in (150, 1500):
        path = save(f"{count}/{name}", STREAMED[name]([draw.randbytes(4000).hex() for _ in range(count)]))
        tracemalloc.start()
        try:
            corpus = load_corpus(path, vocab_size=2**16 if name == "a.bin" else 256)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
        assert len(corpus.train) > 3000 * count
    assert peaks[1] < peaks[0] + 4_000_000
