"""Each extra declares what its part of moelab imports. install.sh tries them for real."""

import ast
import json
import re
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = {"traces": "traces", "hf": "hf", "lab": "notebooks", "cli": "lab"}  # by folder of the package
# Triton comes with a CUDA build of torch, and IPython with ipykernel.
GIVEN = {"moelab", "triton", "IPython", *sys.stdlib_module_names}


def declared(extra):
    names = set()
    for requirement in PROJECT["dependencies"] + (PROJECT["optional-dependencies"][extra] if extra else []):
        name, nested = re.match(r"([\w-]+)(?:\[(.*)\])?", requirement).groups()
        names |= set().union(*map(declared, nested.split(","))) if name == "moelab" else {name.replace("-", "_")}
    return names


def imported(source):
    nodes = list(ast.walk(ast.parse(source)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names} - GIVEN


def sources(extra):
    package = ROOT / "src/moelab"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).parts
        if EXTRAS.get(parts[0]) == extra and "peers" not in parts:  # the benchmark's peers are the user's to install
            yield "/".join(parts), path.read_text()
    for path in (ROOT / "notebooks").glob("[0-9]*.ipynb") if extra == "notebooks" else ():
        cells = json.loads(path.read_text())["cells"]
        yield path.name, "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


@pytest.mark.parametrize("extra", [None, *EXTRAS.values()])
def test_imports_are_declared(extra):
    imports = {name: imported(source) for name, source in sources(extra)}
    assert any(imports.values())
    assert {name: missing for name, own in imports.items() if (missing := own - declared(extra))} == {}
