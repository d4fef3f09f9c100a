"""Token ids as a corpus, tokenizers of others, and prepared folders."""

import io
import json
import pickle
import shutil

import corpora
import numpy as np
import pytest
from corpora import parquet, prose, sides
from tokenizers import Tokenizer

from moelab.lab.corpus import Corpus, bpe, load_corpus

cache, save = corpora.cache, corpora.save
TRAIN, VALIDATION = np.split(np.random.default_rng(0).integers(50_000, size=3000), [2400])


def npy(ids):
    np.save(buffer := io.BytesIO(), ids)
    return buffer.getvalue()


def llm_c(ids, magic=20240520, version=1, dtype="<u2"):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype(dtype).tobytes()


def padded(ids):
    rows = ids.reshape(-1, 100).tolist()
    return parquet(input_ids=[[0, 0, *row] for row in rows], attention_mask=[[0, 0, *[1] * 100] for _ in rows])


SHARDS = {
    "{}.bin": lambda ids: ids.astype("<u2").tobytes(),
    "fineweb_{}_000001.bin": llm_c,
    "llama_{}.bin": lambda ids: llm_c(ids, 20240801, 7, "<u4"),
    "{}.npy": npy,
    "rows_{}.npy": lambda ids: npy(np.asfortranarray(ids.reshape(-1, 100).astype(">i4"))),
    "{}.parquet": lambda ids: parquet(input_ids=[*ids.reshape(-1, 100).tolist(), None, []]),
    "padded_{}.parquet": padded,
    "{}.jsonl": lambda ids: json.dumps({"input_ids": ids.tolist()}),
}


@pytest.mark.parametrize("name", SHARDS)
def test_shards_are_tokens(save, name):
    save("set/" + name.format("train"), SHARDS[name](TRAIN))
    folder = save("set/" + name.format("val"), SHARDS[name](VALIDATION)).parent
    corpus = load_corpus(folder, vocab_size=50_257)
    assert (corpus.train.tolist(), corpus.held_out.tolist()) == (TRAIN.tolist(), VALIDATION.tolist())
    assert corpus.vocab_size == 50_257
    with pytest.raises(ValueError, match="is token ids, so its text is known only"):
        corpus.decode([1])
    with pytest.raises(ValueError, match=r"holds token ids, so give their vocab_size"):
        load_corpus(folder)
    with pytest.raises(ValueError, match=r"holds ids from \d+ to \d+, but vocab_size is 8192"):
        load_corpus(folder, vocab_size=8192)


def test_nanogpts_folder_of_characters(save):
    for name, ids in {"train": TRAIN, "val": VALIDATION}.items():
        save(f"set/{name}.bin", (ids % 65).astype("<u2").tobytes())
    for name in ("input.txt", "meta.pkl", "prepare.py", "readme.md"):
        folder = save(f"set/{name}", prose(0, 2000)).parent
    with pytest.warns(UserWarning, match=r"skipped 2 .*input\.txt, prepare\.py"):
        assert load_corpus(folder, vocab_size=65).train.tolist() == (TRAIN % 65).tolist()


def test_shards_without_splits_hold_out_their_tail(save):
    save("set/shard_0.bin", (TRAIN + 50_000).astype("<u4").tobytes())
    corpus = load_corpus(save("set/shard_1.npy", npy(VALIDATION)).parent, vocab_size=100_000)
    assert corpus.train.tolist() == [*(TRAIN + 50_000), *VALIDATION[:-150]]
    assert corpus.held_out.tolist() == VALIDATION[-150:].tolist()


BAD = {
    "cut.bin": (llm_c(TRAIN)[:-2], "header counts 2400 ids, but it holds 2399"),
    "odd.bin": (b"abc", "not a multiple"),
    "wide.bin": (TRAIN.astype("<u4").tobytes(), "wider than uint16"),
    "float.npy": (npy(TRAIN / 2), "must be integers, not float64"),
    "negative.npy": (npy(np.array([5, -100])), "from -100 to 5"),
    "cut.npy": (npy(TRAIN)[:-8], "greater than file size"),
    "mixed.jsonl": ('{"input_ids": [1]}\n{"text": "a"}', "mixes text with token ids"),
}


@pytest.mark.parametrize("name", BAD)
def test_errors_name_the_shard_and_the_cause(save, name):
    content, cause = BAD[name]
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        load_corpus(save(name, content), vocab_size=50_257)


@pytest.fixture
def tokenizer(save):
    return save("model/tokenizer.json", corpora.tokenizer_json())


def test_a_tokenizer_gives_the_ids_that_it_gives_the_whole_text(save, tokenizer):
    train, held_out = prose(1, 9000) + " café 専門家 <end>", prose(2, 100)
    save("set/train.txt", train)
    corpus = load_corpus(save("set/val.txt", held_out).parent, vocab_size=256, tokenizer=str(tokenizer))
    own = bpe.compiled(Tokenizer.from_str(corpora.tokenizer_json(truncation=None)))
    assert corpus.train.tolist() == own.encode(train + "\n\n", add_special_tokens=False).ids
    assert corpus.vocab_size == own.get_vocab_size() > 300
    assert load_corpus(tokenizer.parents[1] / "set", tokenizer=tokenizer.parent) == corpus
    tokenizer.unlink()
    assert sides(pickle.loads(pickle.dumps(corpus))) == [train + "\n\n", held_out + "\n\n"]


def test_a_tokenizer_keeps_domains_and_decodes_shards(save, tokenizer):
    for domain, alphabet in {"digits": "0123456789", "latin": "abcdefghij"}.items():
        for seed, split in enumerate(("train", "val")):
            path = save(f"set/{domain}/{split}.txt", prose(seed, 200, alphabet))
    corpus = load_corpus(path.parents[1], tokenizer=tokenizer)
    windows, rows = corpus.windows("train", 4), corpus.windows_by_domain("train", 4)
    assert not any(map(str.isalpha, corpus.decode(windows[rows["digits"]].ravel())))
    assert not any(map(str.isdigit, corpus.decode(windows[rows["latin"]].ravel())))
    shard = load_corpus(save("ids.npy", npy(corpus.train)), tokenizer=tokenizer)
    assert "".join(sides(shard)) == sides(corpus)[0]


def test_another_tokenizer_makes_other_tokens_and_a_bad_one_an_error(save, tokenizer):
    text = save("a.txt", prose(0, 300))
    first = load_corpus(text, tokenizer=tokenizer)
    tokenizer.write_text(corpora.tokenizer_json(size=280))
    assert load_corpus(text, tokenizer=tokenizer).fingerprint != first.fingerprint
    with pytest.raises(ValueError, match=r"a\.txt is not a tokenizer\.json"):
        load_corpus(text, tokenizer=text)
    with pytest.raises(FileNotFoundError, match=r"absent\.json"):
        load_corpus(text, tokenizer="absent.json")


def test_a_prepared_folder_opens_as_it_is(save, tmp_path):
    corpus = load_corpus(save("a.txt", prose(0, 300)), vocab_size=300)
    folder = shutil.copytree(corpus.folder, tmp_path / "carried")
    assert load_corpus(folder) == load_corpus(folder, vocab_size=300) == corpus
    with pytest.raises(ValueError, match="vocab_size of 300, not 512"):
        load_corpus(folder, vocab_size=512)
    (folder / "train.bin").write_bytes(b"ab")
    with pytest.raises(ValueError, match="do not match the checksum"):
        load_corpus(folder)


def test_the_first_releases_folder_opens_with_its_fingerprint(save):
    fingerprint = "4d920b60be11896f8d8f3ad1b620874c44fc07a22df1f9814fdd30d88982913e"
    save("old/train.bin", np.array([256, 32, 256], "<u2").tobytes())
    save("old/held_out.bin", np.array([97, 10, 10], "<u2").tobytes())
    stretches = {"train": [["", 3]], "held_out": [["", 3]]}
    manifest = {"name": "a.txt", "fingerprint": fingerprint, "merges": [["a", "b"]], "stretches": stretches}
    folder = save("old/manifest.json", json.dumps(manifest)).parent
    corpus = load_corpus(folder, vocab_size=300)
    assert corpus == Corpus("a.txt", fingerprint, 300, folder)
    assert sides(corpus) == ["ab ab", "a\n\n"]
