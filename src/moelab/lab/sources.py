"""Which of moelab's code a measurement can run, and a digest of it that ignores comments and layout."""

import ast
import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from moelab.kernels.cuda import build

PACKAGE = Path(__file__).parents[1]
# Read at import: a later edit is not what this process runs.
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path.read_bytes()
    for path in PACKAGE.rglob("*.py")
    if path.stem.isidentifier()  # which an editor's copy is not
}
CUDA = build.sources()
# A comment, or else a string, a character, a directive, a word or an operator.
_CUDA_TOKEN = re.compile(r"""//.*|/\*(?s:.*?)\*/|("(?:\\.|[^"\\])*"|'\\?.'|#.*?(?= *(?://|\n))|\w+|[-+&|<>=]+|\S)""")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def code_digest(roots: Iterable[str]) -> str:
    """Of the modules `roots` and all that they import, with csrc/ if that is among it."""
    found = {name: _read(MODULES[name])[0] for name in reached(roots)}
    cuda = {name: " ".join(filter(None, _CUDA_TOKEN.findall(text))) for name, text in CUDA.items()}
    return digest([found, build.__name__ in found and cuda])


def reached(roots: Iterable[str]) -> set[str]:
    found, names = set[str](), set(roots)
    while names := (names & MODULES.keys()) - found:
        found |= names
        names = {module for name in names for imported in _read(MODULES[name])[1] for module in _modules(imported)}
    return found


def syntax(node: Any) -> Any:
    """A syntax tree without its docstrings and the empty parts by which versions of Python differ."""
    if isinstance(node, list):
        return [
            syntax(each) for each in node if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return repr(node)
    if isinstance(node, ast.JoinedStr):  # Python 3.12 ends some with an empty text
        node = ast.JoinedStr([each for each in node.values if not (isinstance(each, ast.Constant) and not each.value)])
    return [type(node).__name__, {name: syntax(part) for name, part in ast.iter_fields(node) if part not in (None, [])}]


def imports(tree: ast.AST) -> Iterator[str]:
    """Dotted names, of modules or of their members. One that is completed at run time ends with its dot."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from (f"{'.' * level}{module}.{alias.name}" for alias in names)
            case ast.Call(ast.Name("import_module"), [name]):
                yield from re.findall(r"moelab\.\w[\w.]*", ast.unparse(name))
            case ast.Attribute(ast.Name("moelab"), name):
                yield f"moelab.{name}"


def _modules(imported: str) -> list[str]:
    if imported.endswith("."):
        return [name for name in MODULES if name.startswith(imported)]
    return [imported if imported in MODULES else imported.rpartition(".")[0]]


@cache
def _read(source: bytes) -> tuple[str, list[str]]:
    tree = ast.parse(source)
    return digest(syntax(tree)), list(imports(tree))
