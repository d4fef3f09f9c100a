"""The runner and the publisher, on a notebook of three cells; and the committed notebooks."""

import ast
import json
import re
import shutil
import subprocess
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from moelab.lab.provenance import code_of
from moelab.lab.study import execution, forecast, notebooks, publishing
from moelab.storage import load_json, save_json

ROOT = Path(__file__).parents[2]
COMMITTED = notebooks.find_notebooks(ROOT / "notebooks")
BODY = """
import json
from pathlib import Path
folder = Path(figures, profile, NAME)
if measure:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "data").write_text(str(12 // size))
    environment = CODE | {"device": "a card", "commit": "abc"}
    claim = {"claim": "size is " + str(size), "verdict": "holds" if size > 0 else "FAILED", "evidence": "by sight"}
    content = {"format": "moelab.claims", "version": 1, "environment": environment, "claims": [claim]}
    (folder / "claims.json").write_text(json.dumps(content))
print(1 / int((folder / "data").read_text()))
"""


def write(folder, name, size=3):
    parameters = new_code_cell(f'profile = "auto"\nmeasure = True\nfigures = "."\nsize = {size}')
    parameters.metadata.tags = ["parameters"]
    cells = [
        parameters,
        new_code_cell(BODY.replace("NAME", repr(name)).replace("CODE", repr(code_of(["moelab.checks"])))),
        new_code_cell("size"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), folder / f"{name}.ipynb")
    return folder / f"{name}.ipynb"


def committed(path):
    return subprocess.check_output(["git", "show", f"HEAD:./{path.name}"], cwd=path.parent, encoding="utf-8")


def test_an_unknown_parameter_fails_before_anything_runs(tmp_path):
    with pytest.raises(ValueError, match="a parameter 'sise'; they have profile, measure, figures, size"):
        notebooks.run_all([write(tmp_path, "01_a")], "cpu", tmp_path / "figures", {"sise": 1})
    assert not (tmp_path / "figures").exists()


def test_each_notebook_gets_the_parameters_it_has():
    first, last = notebooks.find_notebooks(ROOT / "notebooks", ["01_", "03_"])
    given = notebooks.assign_parameters([first, last], {"seeds": [5], "measure": False})
    assert given == {first: {"seeds": [5], "measure": False}, last: {"measure": False}}
    with pytest.raises(TypeError, match=r"seeds must be a list, such as \[0, 1, 2\], got 3"):
        notebooks.assign_parameters([first], {"seeds": 3})


def test_a_failing_notebook_fails_the_run_but_not_the_next(tmp_path):
    with pytest.raises(RuntimeError, match=r"01_a\.ipynb failed with ZeroDivisionError"):
        notebooks.run_all([write(tmp_path, "01_a", size=0), write(tmp_path, "02_b")], "cpu", tmp_path, {})
    assert (tmp_path / "cpu/02_b/data").read_text() == "4"


def test_side_by_side_each_notebook_prints_in_one_piece_and_a_dead_kernel_stops_no_other(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(execution, "cpu_count", lambda: 2)
    dying, sound = write(tmp_path, "01_a"), write(tmp_path, "02_b")
    dying.write_text(dying.read_text().replace("import json", "import os; os._exit(1)"))
    with pytest.raises(RuntimeError, match=r"01_a\.ipynb failed with DeadKernelError"):
        notebooks.run_all([dying, sound], "smoke", tmp_path, {})
    printed = re.sub(r"\d+ s", "N s", capsys.readouterr().out)
    assert "01_a.ipynb: crashed after N s\n\n== 02_b.ipynb: measuring smoke\n0.25\n-- 02_b.ipynb: finished" in printed
    assert "Notebooks: 1 crashed, 1 finished" in (tmp_path / "smoke/report.html").read_text(encoding="utf-8")


def test_publishing_is_whole_or_nothing(tmp_path):
    notebook, figures = write(tmp_path, "01_a"), tmp_path / "figures"
    with pytest.raises(ValueError, match="has not finished at the paper profile"):
        publishing.publish([notebook], figures)
    notebooks.run_all([notebook], "paper", figures, {"size": 6})
    with pytest.raises(ValueError, match="ran with its own size"):
        publishing.publish([notebook], figures)
    notebooks.run_all([notebook], "paper", figures, {})
    publishing.publish([notebook], figures)
    published = notebook.read_text()
    assert nbformat.reads(published, 4).cells[1].outputs[0].text == "0.25\n"
    assert str(tmp_path) not in published

    (figures / "paper/01_a/data").write_text("0")
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        publishing.publish([notebook], figures)
    assert (notebook.read_text(), (figures / "published/01_a/data").read_text()) == (published, "4")


def test_traced_text_stays_with_its_run_and_is_not_published(tmp_path):
    notebook, row = write(tmp_path, "10_a"), {"bits": [0.5], "text": [["prose", [["a passage", [3]]]]]}
    notebooks.run_all([notebook], "paper", tmp_path, {})
    own = save_json("benchmark", {"environment": {}, "rows": [row]}, tmp_path / "paper/10_a/routing.json")
    publishing.publish([notebook], tmp_path)
    assert load_json("benchmark", tmp_path / "published/10_a/routing.json")["rows"] == [{"bits": [0.5], "text": []}]
    assert load_json("benchmark", tmp_path / "paper/10_a/routing.json") == own


def test_notebooks_are_picked_by_part_of_their_name():
    assert [path.stem for path in notebooks.find_notebooks(ROOT / "notebooks", ["capacity"])] == ["02_capacity"]
    with pytest.raises(ValueError, match="no notebook matches '99'"):
        notebooks.find_notebooks(ROOT / "notebooks", ["01", "99"])


@pytest.mark.parametrize("content", [b"", b'{"cells": [\n<<<<<<< HEAD\n', b'{"cells": "\xff"}'])
def test_a_damaged_notebook_is_named_before_any_other_runs(tmp_path, content):
    shutil.copy(COMMITTED[0], tmp_path)
    (tmp_path / "20_mine.ipynb").write_bytes(content)
    with pytest.raises(ValueError, match=r"20_mine\.ipynb is not a notebook"):
        notebooks.find_notebooks(tmp_path, ["00"])


@pytest.mark.parametrize("path", COMMITTED, ids=lambda path: path.stem)
def test_a_committed_notebook_has_literal_parameters_and_shows_the_published_run(path):
    # As committed, since exploring in JupyterLab changes the file and must not fail the tests.
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("needs a git checkout")
    cells = nbformat.reads(committed(path), 4).cells
    (parameters,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    values = {line.targets[0].id: ast.literal_eval(line.value) for line in ast.parse(parameters.source).body}
    assert (values["profile"], values["measure"]) == ("auto", True)
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    assert not re.search(r"""[\s"'(]/\w+/\w+""", json.dumps(cells))
    if not (folder := ROOT / "figures/published" / path.stem).exists():
        assert not outputs
        assert f"(#{path.stem}) | not run |" in committed(folder.with_name("README.md")).replace("\\", "")
        return
    claims = json.loads(committed(folder / "claims.json"))
    assert claims["profile"] == "paper" or (claims["profile"] == "gpu" and not forecast.trains(path))
    assert all("{claim}\n    {verdict}: {evidence}".format(**claim) in printed for claim in claims["claims"])
    assert all(claim["paper"] and claim["picture"] for claim in claims["claims"])
    for claim in claims["claims"]:
        assert not (claim["paper"].startswith("Our own") and "reproduce" in claim["verdict"])


def test_no_published_run_saw_a_token_twice():
    saved = (json.loads(path.read_bytes()) for path in (ROOT / "figures/published").glob("*/*.json"))
    epochs = [run["epochs"] for each in saved for seeds in each.get("runs", {}).values() for run in seeds]
    assert 0 < max(epochs) <= 1
