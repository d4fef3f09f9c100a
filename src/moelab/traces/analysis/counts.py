"""How often experts are used, alone and in pairs."""

import numpy as np
import torch
from torch import Tensor

from moelab.traces.analysis.chunks import check_rows, chunks, members
from moelab.traces.reading import Trace


def load_per_layer(trace: Trace, *, before_capacity: bool = False) -> list[Tensor]:
    """For each layer, int64 [E]: the routes that each expert served, or with `before_capacity` was asked for."""
    check_rows(trace)
    totals = [np.zeros(layer.num_experts, dtype=np.int64) for layer in trace.layers]
    for layer, rows in chunks(trace):
        ids, size = rows.chosen if before_capacity else rows.experts, len(totals[layer])
        totals[layer] += np.bincount(ids[(ids >= 0) & (ids < size)], minlength=size)
    return [torch.from_numpy(total) for total in totals]


def coactivation(trace: Trace) -> list[Tensor]:
    """For each layer, [E, E]: of the tokens that expert i served, the share that j served too (OLMoE, eq. 6).

    The diagonal is 1, and the row of an idle expert is NaN.
    """
    check_rows(trace)
    pairs = [np.zeros((layer.num_experts, layer.num_experts)) for layer in trace.layers]
    for layer, rows in chunks(trace):
        served = members(rows.experts, len(pairs[layer])).astype(np.float32)  # exact for a chunk's counts
        pairs[layer] += served.T @ served
    return [both / both.diagonal()[:, None] for both in map(torch.from_numpy, pairs)]
