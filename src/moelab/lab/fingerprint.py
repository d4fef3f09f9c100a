"""A digest of the user's code, and of what it builds.

A function counts by its syntax tree and by the values that it names, as they are in memory. So a comment or another
version of Python changes nothing, and a setting that was read from a file does.
"""

import ast
import hashlib
import inspect
import linecache
import opcode
import os
import pkgutil
import random
import re
import sys
import sysconfig
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cached_property
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moelab.lab.provenance import TRAINER
from moelab.lab.sources import code_digest, digest, imports, reached, syntax

_BARE, _STANDARD = vars(nn.Module()), sysconfig.get_path("stdlib")
Source = tuple[Any, list[str], list[str]]  # a function's syntax, the globals that it may use, and what it imports
KNOWN: dict[CodeType, Source] = {}  # a worker needs its parent's, since it has no text of a notebook's cells


def fingerprint(
    factory: Callable[..., Any], build: Callable[[], Any] = tuple, call: Callable[[Any], Any] = lambda _: None
) -> str:
    """Two digests, joined by a colon: of `factory`'s code, and of the module `build()` and what `call` gets from it.

    Code that cannot be known equals no other.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad(), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(0)
        output, built = call(build()), build()
    walk = _Walk(getattr(factory, "__module__", None) or "")
    try:
        return f"{digest(walk(factory))}:{digest(walk([built, output]))}"
    except Exception as error:  # an object may refuse in any way to tell its content
        warnings.warn(f"no run of {factory} can be reused or resumed: its code cannot be known ({error})", stacklevel=1)
        return f"unknown-{uuid.uuid4().hex[:16]}:"


class _Walk:
    """Describes the user's objects by their content, and those of installed libraries by name and version."""

    def __init__(self, home: str) -> None:
        self.home, self.trainer = home.partition(".")[0], reached(TRAINER)
        self.seen: dict[int, tuple[int, Any]] = {}  # it keeps each object alive, so that no other gets its id

    def __call__(self, value: Any) -> Any:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(self, value)]
        if isinstance(value, set | frozenset):
            return sorted(map(self, value), key=repr)
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        return self(self._content(value))

    def _content(self, value: Any) -> Any:
        match value:
            case ModuleType():
                return self._library(value.__name__) or self._members(value)
            case type() if library := self._library(value.__module__):
                return [library, value.__qualname__]
            case type():
                fields = getattr(value, "__dataclass_fields__", {}).values()
                return [value.__bases__, self._members(value), [(f.name, f.default, f.default_factory) for f in fields]]
            case FunctionType():
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                if (library := self._library(value.__globals__.get("__name__"))) and value.__name__ != "<lambda>":
                    return [library, value.__qualname__, cells]
                tree, names, imported = _source(value.__code__)
                used = [(name, value.__globals__[name]) for name in names if name in value.__globals__]
                used += [(name, pkgutil.resolve_name(name)) for name in imported]
                return [tree, used, cells, value.__defaults__, value.__kwdefaults__, vars(value)]
            case CodeType():
                return [value.co_code, value.co_exceptiontable, value.co_consts, value.co_names, value.co_varnames]
            case nn.Module():  # torch numbers the hooks of all modules in a process
                own = {name: part for name, part in vars(value).items() if name not in _BARE or part}
                return [type(value), [(k, [*v.values()] if k in _BARE and "hooks" in k else v) for k, v in own.items()]]
            case Tensor():
                data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
                return [type(value), value.dtype, [*value.shape], value.requires_grad, hashlib.sha256(data).digest()]
            case Mapping():
                return [type(value), [*value.items()], [*getattr(value, "__dict__", {}).items()]]
            case MethodType():
                return [value.__func__, value.__self__]
            case property():
                return [value.fget, value.fset]
            case cached_property():
                return value.func
            case MemberDescriptorType():
                return value.__name__
            case os.PathLike():
                return os.fspath(value)
        if hasattr(value, "__wrapped__"):
            return [type(value), value.__wrapped__]
        reduced = value.__reduce_ex__(4)  # it raises for what has no content to tell, such as an open file
        if isinstance(reduced, str):
            return [getattr(value, "__module__", None), reduced]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _members(self, owner: type | ModuleType) -> list[tuple[str, Any]]:
        """Of names such as __init__, only what the user wrote. Each version of Python adds others."""

        def written(member: Any) -> bool:
            if not isinstance(function := inspect.unwrap(member), FunctionType):
                return False
            generated = function.__code__.co_qualname.startswith(("__create_fn__", "<lambda>"))
            return not generated and not self._library(function.__globals__.get("__name__"))

        members = sorted(vars(owner).items())
        return [(name, each) for name, each in members if not re.fullmatch("_.*_|_abc_impl", name) or written(each)]

    def _library(self, module: str | None) -> list[str] | None:
        """None for the user's own code. torch's version and the trainer's code are in every run's key already."""
        if module is None or module == "__main__":  # whose file may be that of a debugger
            return None
        name = module.partition(".")[0]
        package, public = sys.modules.get(name), re.sub(r"^_|\._\w+", "", module)
        if name == "moelab":
            return [module, "" if module in self.trainer else code_digest([module])]
        path = getattr(package, "__file__", None) or ""
        if name in ("torch", *sys.builtin_module_names) or (path.startswith(_STANDARD) and "-packages" not in path):
            return [public]
        version = getattr(package, "__version__", None)
        return [public, str(version)] if version and "-packages" in path and name != self.home else None


def _source(code: CodeType) -> Source:
    """A text counts only if it compiles to `code`, since a file may have changed after its import."""
    if code in KNOWN:
        return KNOWN[code]
    parts = list(_nested(code))
    names = {name for part in parts for name in part.co_names}
    linecache.checkcache(code.co_filename)
    nodes = _functions("".join(linecache.getlines(code.co_filename))).get(code, [])
    if len(nodes) == 1:
        names &= {node.id for node in ast.walk(nodes[0]) if isinstance(node, ast.Name)}
        return KNOWN.setdefault(code, (digest(syntax(nodes)), sorted(names), list(imports(nodes[0]))))
    if any(opcode.opmap["IMPORT_NAME"] in part.co_code[::2] for part in parts):
        raise ImportError(f"{code.co_name} imports a module, and has no source that says which")
    return code, sorted(names), []


def _functions(text: str) -> dict[CodeType, list[ast.AST]]:
    """What `text` compiles to, whole as a file or by statement as a cell, with the functions on each one's line."""
    try:
        tree = ast.parse(text)
        units = [compile(ast.Module(body, []), "", "exec") for body in (tree.body, *([each] for each in tree.body))]
    except SyntaxError:
        return {}
    lines: dict[int, list[ast.AST]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            lines.setdefault(min(each.lineno for each in (node, *getattr(node, "decorator_list", ()))), []).append(node)
    return {code: lines.get(code.co_firstlineno, []) for unit in units for code in _nested(unit)}


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
