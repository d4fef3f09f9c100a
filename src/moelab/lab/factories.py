"""Building a gate from a preset's name, and a gate, experts or a model from the user's own factory."""

import importlib
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import nn

from moelab import gates
from moelab.gates.checker.findings import located
from moelab.gates.properties import takes
from moelab.lab.sources import digest

Factory = Callable[..., nn.Module]
Built = TypeVar("Built", bound=nn.Module)


def is_preset(gate: str | Factory) -> bool:
    return isinstance(gate, str) and ":" not in gate and not gate.endswith(".py")


def gate_name(gate: str | Factory) -> str:
    """A callable's name has the form "module:factory" too, so that no record mistakes it for a preset."""
    if isinstance(gate, str):
        return gate
    named = gate if hasattr(gate, "__qualname__") else getattr(gate, "func", type(gate))
    return f"{named.__module__}:{named.__qualname__}"


def build_gate(gate: str | Factory, dim: int, num_experts: int, top_k: int | None = None, **options: Any) -> nn.Module:
    if is_preset(gate):
        return gates.create(gate_name(gate), dim, num_experts, top_k, **options)
    built = build_own(
        "gate", gate, nn.Module, dim, num_experts, **options, **({} if top_k is None else {"top_k": top_k})
    )
    for name, size in (("dim", dim), ("num_experts", num_experts)):
        if getattr(built, name, size) != size:
            raise ValueError(f"gate {gate_name(gate)!r} was asked for {name}={size}, but has {getattr(built, name)}")
    return built


def build_own(what: str, given: str | Factory, kind: type[Built], /, *arguments: Any, **options: Any) -> Built:
    factory = find_factory(given, what)
    with _blamed(f"{what} {gate_name(given)!r} raised"):
        built = factory(*arguments, **options)
    if not isinstance(built, kind):
        wanted = "torch.nn.Module" if kind is nn.Module else kind.__name__
        raise TypeError(f"{what} {gate_name(given)!r} must return a {wanted}, got {type(built).__name__}")
    return built


def try_gate(name: str, gate: nn.Module, x: torch.Tensor) -> None:
    """Call `gate` once on `x` [B, L, D], so that a plain mistake in it fails at once and in one line."""
    extras = {"token_ids": x.new_zeros(x.shape[:2], dtype=torch.int64)} if takes(gate, "token_ids") else {}
    with _blamed(f"gate {name!r} raised"):
        gate(x, None, **extras)


def find_factory(gate: str | Factory, what: str = "gate") -> Factory:
    """Import "module:factory" or "path.py:factory". Like any import, it reads the file once in a process."""
    if not isinstance(gate, str):
        return gate
    source, _, attribute = gate.rpartition(":")
    if not source or not attribute:
        raise ValueError(f"your own {what} must be named module:factory or path.py:factory, got {gate!r}")
    with _blamed(f"cannot import {source!r} for {what} {gate!r}:"):
        module = _import_file(Path(source).expanduser().resolve()) if source.endswith(".py") else _import(source)
    if not hasattr(module, attribute):
        raise ValueError(f"{getattr(module, '__file__', None) or source} has no {attribute!r} for {what} {gate!r}")
    if not callable(factory := getattr(module, attribute)) or isinstance(factory, nn.Module):
        raise TypeError(f"{what} {gate!r} must be a function or class that builds one, got {type(factory).__name__}")
    return factory


def _search(folder: Path) -> None:
    """For good, since the user's code may import its neighbours at any time."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    importlib.invalidate_caches()


def _import(name: str) -> ModuleType:
    _search(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = f"{path.stem}_{digest(str(path))}"  # files in two folders may share a stem
    if name not in sys.modules:
        source = path.read_bytes()
        _search(path.parent)
        sys.modules[name] = module = ModuleType(name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


@contextmanager
def _blamed(context: str) -> Iterator[None]:
    """The user's code may raise anything. Say in one line whose fault it is."""
    try:
        yield
    except Exception as error:
        hint = "; name a package's file as package.module:factory" if "relative import" in str(error) else ""
        raise ValueError(f"{context} {located(error)}{hint}") from error
