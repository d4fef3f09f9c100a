"""`megablocks.ops`, with upstream's names and signatures, on CPU and GPU tensors.

As there, `indices` lists the routes in order of expert, `bin_ids` holds their experts, and `bins` the inclusive running
counts. `bins` implies `bin_ids`, whose values are not read.
"""

from collections.abc import Sequence

from torch import Tensor

from moelab.compat.megablocks._counts import (
    exclusive_cumsum,
    histogram,
    inclusive_cumsum,
    replicate,
    round_up,
    sort,
    topology,
)
from moelab.compat.megablocks._rows import binned_gather, binned_scatter, gather, padded_gather, padded_scatter, scatter

__all__ = [
    "binned_gather",
    "binned_scatter",
    "exclusive_cumsum",
    "gather",
    "histogram",
    "inclusive_cumsum",
    "padded_gather",
    "padded_scatter",
    "repeat",
    "replicate",
    "round_up",
    "scatter",
    "sort",
    "sum",
    "topology",
]


def repeat(x: Tensor, tiling: Sequence[int]) -> Tensor:
    return x if set(tiling) <= {1} else x.repeat(tuple(tiling))


def sum(x: Tensor, dim: int = 0) -> Tensor:
    return x.squeeze(dim) if x.shape[dim] == 1 else x.sum(dim)
