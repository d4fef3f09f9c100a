"""The docs' Python samples run, and their links lead somewhere."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from processes import launch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python\n" in page.read_text()], ids=lambda page: page.name
)
def test_samples_run(page, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "posts.jsonl").write_text(json.dumps({"body": text_file.read_text()}))
    namespace = {"__name__": "sample"}
    for sample in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(sample, page.name, "exec"), namespace)


SCRIPTS = {
    f"{page.stem}_{number}": script
    for page in PAGES
    for number, script in enumerate(re.findall(r"```python torchrun\n(.*?)```", page.read_text(), re.DOTALL))
}


def run_scripts(folder):
    """The processes are joined already, and go on to the next script."""
    os.chdir(folder)
    with mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT):
        for name, script in SCRIPTS.items():
            exec(compile(script, name, "exec"), {"__name__": "__main__"})


def test_scripts_run_on_two_ranks(tmp_path):
    assert SCRIPTS
    launch(run_scripts, 2, tmp_path, nccl=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
