"""moelab: a Mixture-of-Experts laboratory for PyTorch."""

from importlib import import_module
from types import ModuleType

from moelab import gates, ops, optim
from moelab.gates.checker import check_gate
from moelab.gates.state import update_gates
from moelab.layers.explanation import explain
from moelab.layers.moe import MoE
from moelab.layers.quantized import quantize
from moelab.routing import MoEOutput, Routing

__version__ = "0.1.0"
__all__ = ["MoE", "MoEOutput", "Routing", "check_gate", "explain", "gates", "ops", "optim", "quantize", "update_gates"]


def __getattr__(name: str) -> ModuleType:
    if name not in ("hf", "parallel", "traces"):  # loaded at first use: their imports are slow, or of an extra
        raise AttributeError(f"module 'moelab' has no attribute {name!r}")
    return import_module(f"moelab.{name}")
