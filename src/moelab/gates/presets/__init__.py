"""The published gates by name. A preset names its stages; `Options` supplies the rest."""

from moelab.gates.presets import classic, fastmoe, models, research  # noqa: F401 (importing them registers them)
from moelab.gates.presets.registry import create, names

__all__ = ["create", "names"]
