"""The operators of the CUDA extension, each the equal of its namesake in `moelab.kernels.reference`.

Importing this needs no compiler. On CUDA tensors the operators work once `build.load` has succeeded.
"""

from torch import Tensor

from moelab.kernels.extension import operators
from moelab.kernels.extension.operators import (
    auction,
    blocked_plan,
    histogram,
    prices,
    prune,
    replicate,
    route,
    route_grad,
    scan,
    sort,
    sum_bins,
    swipe,
)
from moelab.routing import Topology

__all__ = [
    "MAX_EXPERTS",
    "auction",
    "blocked_plan",
    "histogram",
    "prices",
    "prune",
    "replicate",
    "route",
    "route_grad",
    "scan",
    "sort",
    "sum_bins",
    "swipe",
    "topology",
]

MAX_EXPERTS = 1024  # of the plan, the router, pruning and BASE; and the most ranks of SWIPE


def topology(ends: Tensor, block: int, height: int, width: int) -> Topology:
    return Topology(*operators.topology(ends, block, height, width))
