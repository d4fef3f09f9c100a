"""Recording, storing and replaying the routing of a model. It needs the `traces` extra."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

if _missing := [name for name in ("numpy", "pyarrow") if find_spec(name) is None]:
    raise ModuleNotFoundError(f"moelab.traces needs {_missing[0]}: pip install 'moelab[traces]'", name=_missing[0])

from moelab.traces.reading import Trace, load
from moelab.traces.recording import Recorder, record
from moelab.traces.replaying import replay
from moelab.traces.rows import Rows

__all__ = ["Recorder", "Rows", "Trace", "load", "record", "replay"]


def __getattr__(name: str) -> ModuleType:
    if name != "analysis":
        raise AttributeError(f"module 'moelab.traces' has no attribute {name!r}")
    return import_module("moelab.traces.analysis")
