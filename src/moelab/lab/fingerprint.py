"""A digest of the user's code as it is in memory. A file may have changed since its import, and a cell has none."""

import dis
import functools
import importlib
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from moelab.lab.provenance import digest

# What Python, pickle and dataclasses note about a class or module; none of it changes what the code computes.
_NOTES = {"_abc_impl", "__annotations__", "__builtins__", "__cached__", "__dataclass_fields__", "__dataclass_params__"}
_NOTES |= {"__doc__", "__file__", "__firstlineno__", "__loader__", "__module__", "__name__", "__package__", "__path__"}
_NOTES |= {"__slotnames__", "__spec__", "__static_attributes__", "__warningregistry__"}


def fingerprint(factory: Callable[..., Any]) -> str | None:
    """Of `factory` and the functions, classes and values that it can reach. None if they cannot all be known."""
    try:
        return digest(_Walk(getattr(factory, "__module__", None) or "").describe(factory))
    except Exception:  # an object may refuse in any way to tell its content
        return None


class _Walk:
    """Describes the user's objects by their content, and those of installed libraries by name and version."""

    def __init__(self, home: str) -> None:
        self.home = home.partition(".")[0]
        self.seen: dict[Any, int] = {}

    def describe(self, value: Any) -> Any:
        if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
            return repr(value)
        if type(value) in (list, tuple):
            return [type(value).__name__, *map(self.describe, value)]
        if isinstance(value, set | frozenset):
            return sorted(map(self.describe, value), key=repr)
        if isinstance(value, type | FunctionType | ModuleType):
            return self._named(value)
        return [self.describe(type(value)), self.describe(self._content(value))]

    def _named(self, value: type | FunctionType | ModuleType) -> Any:
        module, name = (value.__name__, "") if isinstance(value, ModuleType) else (value.__module__, value.__qualname__)
        if "<locals>" not in name and (version := self._version(module)) is not None:
            return [module, name, version]
        if value in self.seen:
            return self.seen[value]
        self.seen[value] = len(self.seen)
        if isinstance(value, FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            used = [(key, value.__globals__.get(key)) for key in self._globals(value.__code__)]
            return self.describe([value.__code__, value.__defaults__, value.__kwdefaults__, cells, used, vars(value)])
        members = [(key, member) for key, member in sorted(vars(value).items()) if key not in _NOTES]
        return self.describe([getattr(value, "__bases__", ()), members])

    def _content(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            signature = [value.co_argcount, value.co_kwonlyargcount, value.co_varnames]
            return [*signature, value.co_code, value.co_exceptiontable, value.co_consts, value.co_names]
        if isinstance(value, Tensor):
            return [str(value.dtype), value.tolist()]
        if isinstance(value, Mapping):
            return list(value.items())
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, functools.cached_property):
            return value.func
        if isinstance(value, GetSetDescriptorType | MemberDescriptorType):
            return value.__name__
        if hasattr(value, "__wrapped__"):
            return value.__wrapped__
        reduced = value.__reduce_ex__(4)  # it raises for what has no content to tell, such as an open file
        if isinstance(reduced, str):
            return reduced
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]

    def _globals(self, code: CodeType) -> Iterator[str]:
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for index, instruction in enumerate(instructions):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield instruction.argval
            elif instruction.opname == "IMPORT_NAME":
                relative = instructions[index - 2].argval != 0  # the level, loaded before the list of names
                if relative or self._version(importlib.import_module(instruction.argval).__name__) is None:
                    raise ImportError(f"what {code.co_name} takes from {instruction.argval} is known only once it runs")
            elif isinstance(instruction.argval, CodeType):
                yield from self._globals(instruction.argval)

    def _version(self, module: str | None) -> str | None:
        """None for the user's own code. Python's, torch's and moelab's versions are in every run's key already."""
        name = (module or "__main__").partition(".")[0]
        if name in ("torch", "moelab", *sys.builtin_module_names):
            return ""
        package = sys.modules.get(name)
        if name in ("__main__", self.home) and name not in sys.stdlib_module_names:
            return None
        path = Path(getattr(package, "__file__", None) or "")
        if not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
            return getattr(package, "__version__", None)
        return "" if path.is_relative_to(sysconfig.get_path("stdlib")) else None
