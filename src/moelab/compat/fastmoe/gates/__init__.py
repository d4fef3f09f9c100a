"""`fmoe.gates`. A gate maps tokens [T, D] to int64 ids and weights [T, K], and keeps its loss for `get_loss`."""

from moelab.compat.fastmoe.gates.base_gate import BaseGate
from moelab.compat.fastmoe.gates.dc_gate import DCGate
from moelab.compat.fastmoe.gates.faster_gate import FasterGate, gen_faster_gate
from moelab.compat.fastmoe.gates.gshard_gate import GShardGate
from moelab.compat.fastmoe.gates.naive_gate import NaiveGate
from moelab.compat.fastmoe.gates.noisy_gate import NoisyGate
from moelab.compat.fastmoe.gates.swipe_gate import SwipeGate
from moelab.compat.fastmoe.gates.switch_gate import SwitchGate
from moelab.compat.fastmoe.gates.zero_gate import ZeroGate

__all__ = [
    "BaseGate",
    "DCGate",
    "FasterGate",
    "GShardGate",
    "NaiveGate",
    "NoisyGate",
    "SwipeGate",
    "SwitchGate",
    "ZeroGate",
    "gen_faster_gate",
]
