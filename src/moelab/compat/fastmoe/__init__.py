"""FastMoE's API (He et al. 2021), module for module: import `moelab.compat.fastmoe` in place of `fmoe`.

As there, `num_expert` counts the experts of one rank. Shape letters: n of them on each of W ranks, E = n·W.
"""

from moelab.compat.fastmoe import utils
from moelab.compat.fastmoe.distributed import DistributedGroupedDataParallel
from moelab.compat.fastmoe.fmoe_cuda import prune_gate_by_capacity, swipe_once
from moelab.compat.fastmoe.functions import count_by_gate, ensure_comm
from moelab.compat.fastmoe.gates import (
    BaseGate,
    DCGate,
    FasterGate,
    GShardGate,
    NaiveGate,
    NoisyGate,
    SwipeGate,
    SwitchGate,
    ZeroGate,
    gen_faster_gate,
)
from moelab.compat.fastmoe.gates.utils import limit_by_capacity
from moelab.compat.fastmoe.layers import FMoE
from moelab.compat.fastmoe.linear import FMoELinear
from moelab.compat.fastmoe.transformer import FMoETransformerMLP

__all__ = [
    "BaseGate",
    "DCGate",
    "DistributedGroupedDataParallel",
    "FMoE",
    "FMoELinear",
    "FMoETransformerMLP",
    "FasterGate",
    "GShardGate",
    "NaiveGate",
    "NoisyGate",
    "SwipeGate",
    "SwitchGate",
    "ZeroGate",
    "count_by_gate",
    "ensure_comm",
    "gen_faster_gate",
    "limit_by_capacity",
    "prune_gate_by_capacity",
    "swipe_once",
    "utils",
]
