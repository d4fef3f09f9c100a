"""`hf://` data sets and tokenizers by name, through the real client and a local stand-in for the hub."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import corpora
import pytest
from corpora import parquet, sides
from huggingface_hub import constants

from moelab.lab.corpus import load_corpus

cache = corpora.cache
MAIN, OLD = "a" * 40, "b" * 40
REVISIONS = {"main": MAIN, "v1": OLD}
FILES = {
    MAIN: {
        "README.md": b"About",
        ".gitattributes": b"*.parquet filter=lfs",
        "en/train-00000-of-00001.parquet": parquet(text=["one"]),
        "en/validation-00000-of-00001.parquet": parquet(text=["two"]),
        "en/test-00000-of-00001.parquet": parquet(text=["three"]),
        "fr/train.jsonl": b'{"text": "un"}',
        "fr/validation.jsonl": b'{"text": "deux"}',
    },
    OLD: {"train.txt": b"old", "test.txt": b"older"},
}
ROUTE = re.compile(r"(/api)?/datasets/lab/set/(?P<kind>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<name>.*)")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if path == "/lab/model/resolve/main/tokenizer.json":
            return self.answer(corpora.tokenizer_json().encode(), MAIN)
        if not (match := ROUTE.fullmatch(path)):
            return self.answer(b"", MAIN, 404)
        commit = REVISIONS.get(match["revision"], match["revision"])
        if match["kind"] == "resolve":
            self.server.fetched.add(match["name"])
            return self.answer(FILES[commit][match["name"]], commit)
        tree = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in FILES[commit].items()
        ]
        info = {"id": "lab/set", "sha": commit, "siblings": [{"rfilename": name} for name in FILES[commit]]}
        return self.answer(json.dumps(tree if match["kind"] == "tree" else info).encode(), commit)

    do_HEAD = do_GET

    def answer(self, content, commit, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        if status == 404:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, endpoint = set(), f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.01]).start()
        # The client reads HF_ENDPOINT and the rest when it is imported.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield server
        server.shutdown()


def test_a_data_set_has_its_own_splits_and_loads_again_offline(monkeypatch):
    corpus = load_corpus("hf://datasets/lab/set")
    assert sides(corpus) == ["one\n\nun\n\n", "two\n\ndeux\n\n"]
    assert (corpus.name, corpus.domains) == ("lab/set", ("en", "fr"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert load_corpus(Path("hf://datasets/lab/set/")).folder == corpus.folder


@pytest.mark.parametrize("part", ["fr", "fr/", "*.jsonl"])
def test_only_the_named_part_is_fetched_and_read(hub, part):
    first = load_corpus(f"hf://datasets/lab/set/{part}")
    assert hub.fetched == {"fr/train.jsonl", "fr/validation.jsonl"}
    assert sides(first) == ["un\n\n", "deux\n\n"]
    load_corpus("hf://datasets/lab/set")
    assert load_corpus(f"hf://datasets/lab/set/{part}") == first


def test_a_file_and_a_revision():
    assert "".join(sides(load_corpus("hf://datasets/lab/set/fr/train.jsonl"))) == "un\n\n"
    assert sides(load_corpus("hf://datasets/lab/set@v1")) == ["old\n\n", "older\n\n"]


def test_a_tokenizer_by_name(tmp_path):
    (path := tmp_path / "tokenizer.json").write_text(corpora.tokenizer_json())
    named = load_corpus("hf://datasets/lab/set", tokenizer="lab/model")
    assert named == load_corpus("hf://datasets/lab/set", tokenizer=path)


def test_what_is_not_there_is_an_error():
    with pytest.raises(FileNotFoundError, match="lab/set/de matches no file"):
        load_corpus("hf://datasets/lab/set/de")
    with pytest.raises(OSError, match="lab/absent"):
        load_corpus("hf://datasets/lab/absent")
    with pytest.raises(OSError, match="lab/absent"):
        load_corpus("hf://datasets/lab/set", tokenizer="lab/absent")
    with pytest.raises(ValueError, match="expected hf://datasets/owner/name"):
        load_corpus("hf://lab/set")
