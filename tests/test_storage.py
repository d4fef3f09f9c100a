import pytest

from moelab import storage
from moelab.lab.provenance import code_digest


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "run.json"
    storage.save_json("run", {"loss": 1}, path)

    def write_half():
        with storage.atomic(path) as scratch:
            scratch.write_text('{"lo')
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert storage.load_json("run", path) == {"format": "moelab.run", "version": 1, "loss": 1}
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "run.json is not valid JSON"),
        ("[1]", "run.json is not a moelab run file"),
        ('{"format": "moelab.claims", "version": 1}', "run.json is not a moelab run file"),
        ('{"format": "moelab.run", "version": 99}', "has run format 99.*upgrade moelab"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        storage.load_json("run", tmp_path / "run.json")


@pytest.mark.parametrize(
    ("file", "matters"),
    [("gates/score.py", True), ("lab/study/plots.py", False), ("gates/.ipynb_checkpoints/score.py", False)],
)
def test_the_code_digest_covers_what_measures(tmp_path, file, matters):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("a = 1")
    before = code_digest(tmp_path)
    (tmp_path / file).write_text("a = 2")
    assert (code_digest(tmp_path) != before) == matters
