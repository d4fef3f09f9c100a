"""Modelled times on many GPUs, from the load of the lab's models, and the published figures that check them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from moelab.checks import check_count
from moelab.lab import metrics
from moelab.lab.cost_model import Cluster, StepTime
from moelab.lab.sweep import Runs
from moelab.lab.traffic import Layout, Sizes, Traffic, between_nodes
from moelab.parallel import place_experts

# DeepEP's low-latency table: microseconds by ranks, for 128 tokens of width 7168 and top-8.
_DEEP_EP = pd.DataFrame(
    {"dispatch": [77, 118, 155, 173, 192, 194], "combine": [114, 195, 273, 314, 369, 360]}, [8, 16, 32, 64, 128, 256]
)
_DEEP_EP_ROW = {"dispatch": 7168 + 4 * 7168 // 128, "combine": 2 * 7168}  # FP8 with its scales, and bfloat16
_H800 = Cluster(8, inside=160e9, outside=50e9, flops=1)  # nothing is computed

# The best cases of FasterMoE's figure 13, and the V100 clusters as its artifact describes them.
_FASTER_MOE = {(16, "shadowing"): 1.95, (16, "schedule"): 1.40, (16, "both"): 2.20, (64, "shadowing"): 4.74}
_FASTER_MOE[64, "both"] = 5.72
_V100 = {
    16: Cluster(8, inside=88e9 / 8, outside=50e9 / 8, flops=11.5e12, ranks_per_card=8),
    64: Cluster(4, inside=171e9 / 8, outside=62e9 / 8, flops=11.5e12, ranks_per_card=4),
}


def deep_ep() -> tuple[pd.DataFrame, float]:
    """Published and modelled microseconds by (operation, ranks), and the latency in seconds, fitted at 8 ranks."""
    rows = {
        (operation, ranks): {
            "published": _DEEP_EP[operation][ranks],
            "modelled": 1e6 * _H800.exchange(torch.full((ranks, ranks), 128 * 8 * row / ranks)),
        }
        for (operation, row), ranks in product(_DEEP_EP_ROW.items(), _DEEP_EP.index)
    }
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=["operation", "ranks"]))
    latency = (table["published"] - table["modelled"]).xs(8, level="ranks").mean()
    table["modelled"] += latency
    return table.assign(ratio=table["modelled"] / table["published"]), latency / 1e6


def shares(runs: Sequence[Mapping[str, Any]], num_experts: int) -> Tensor:
    """[2, E]: the experts' shares of the routes in the last recorded step but one, and in the last.

    The E experts are evenly spaced quantiles of those of all the runs' layers, in a fixed random order.
    """
    loads = [[metrics.load(metrics.served(run["history"][step]) + 1) for run in runs] for step in (-2, -1)]
    pooled = np.reshape(loads, (2, -1))
    quantiles = ((np.arange(num_experts) + 0.5) * pooled.shape[1] / num_experts).astype(int)
    picked = pooled[:, pooled[1].argsort(kind="stable")[np.random.default_rng(0).permutation(quantiles)]]
    return torch.from_numpy(picked / picked.sum(1, keepdims=True))


def faster_moe(runs: Sequence[Mapping[str, Any]], latency: float) -> pd.DataFrame:
    """Published and modelled speed-ups by (ranks, method): the best of the paper's sizes, under the load of `runs`."""
    rows = []
    for (ranks, cluster), dim, tokens in product(_V100.items(), (1024, 4096), (2048, 4096)):
        cluster, sizes = replace(cluster, latency=latency), Sizes(dim, 4 * dim**2, 2, 4)
        demand = 2 * tokens * shares(runs, ranks)[1].expand(ranks, -1)
        layouts = Layout.shadowed(ranks, ranks), cluster.shadows(demand, sizes)
        plain, shadowed = (cluster.step(Traffic.expected(demand, tokens, layout), sizes) for layout in layouts)
        times = {"shadowing": shadowed.total(), "schedule": plain.total(ranks // 2), "both": shadowed.total(ranks // 2)}
        rows += [(ranks, method, plain.total() / seconds) for method, seconds in times.items()]
    best = pd.DataFrame(rows, columns=["ranks", "method", "modelled"]).groupby(["ranks", "method"])["modelled"].max()
    table = pd.DataFrame({"published": pd.Series(_FASTER_MOE).rename_axis(best.index.names)}).join(best)
    return table.assign(ratio=table["modelled"] / table["published"])


def evened(demand: Tensor) -> Tensor:
    """`demand` [R, E] as SWIPE leaves it, with as many routes to every rank."""
    by_rank = demand.unflatten(1, (len(demand), -1))
    return (by_rank * demand.sum() / (len(demand) * by_rank.sum((0, 2), keepdim=True))).flatten(1)


def budgeted(demand: Tensor, budget: float, ranks_per_node: int) -> Tensor:
    """`demand` [R, E] with at most `budget` routes from a rank to other nodes. Its own node takes the rest."""
    far = between_nodes(len(demand), ranks_per_node).repeat_interleave(demand.shape[1] // len(demand), 1)
    leaving, staying = ((demand * part).sum(1, keepdim=True) for part in (far, ~far))
    refused = (leaving - budget).clamp(min=0)
    return demand * torch.where(far, 1 - refused / leaving, 1 + refused / staying)


def check_layer(layer: Mapping[str, int], ranks: Sequence[int]) -> None:
    """Refuse what `step_times` could not model, before anything is trained for it."""
    if set(layer) != set(names := ("dim", "hidden_dim", "num_experts", "tokens")):
        raise ValueError(f"layer must have {', '.join(names)} and nothing else, got {list(layer)}")
    for name, size in layer.items():
        check_count(name, size)
    if not ranks:
        raise ValueError("give at least one number of GPUs")
    for count in ranks:
        check_count("a number of GPUs", count)
        if layer["num_experts"] % count:
            raise ValueError(f"{count} GPUs do not divide the layer's {layer['num_experts']} experts")


def step_times(
    runs: Runs, cluster: Cluster, layer: Mapping[str, int], ranks: Iterable[int], spare: int, fraction: float
) -> pd.DataFrame:
    """Modelled milliseconds by (method, ranks), for bfloat16 SwiGLU experts, top-2, and `layer`'s sizes.

    `runs` has the arms "plain", "balance loss", "SWIPE" and "topology gate", whose outgoing `fraction` is given.
    `pipelined` exchanges with an eighth of the ranks at a time.
    """
    num_experts, tokens = layer["num_experts"], layer["tokens"]
    sizes = Sizes(layer["dim"], 3 * layer["dim"] * layer["hidden_dim"], 2, 2)
    loads = {arm: 2 * tokens * shares(seeds, num_experts) for arm, seeds in runs.items()}
    rows: dict[tuple[str, int], StepTime] = {}
    for count in ranks:
        placement = place_experts(loads["plain"][0], count, spare=spare, move=False)
        demand = {arm: load[1].expand(count, -1) for arm, load in loads.items()}
        demand["SWIPE"] = evened(demand["SWIPE"])
        demand["topology gate"] = budgeted(demand["topology gate"], fraction * tokens, cluster.ranks_per_node)
        methods = {arm: (own, Layout.shadowed(count, num_experts)) for arm, own in demand.items()}
        methods["shadowing"] = demand["plain"], cluster.shadows(demand["plain"], sizes)
        methods["placement"] = demand["plain"], Layout.placed(placement)
        for method, (own, layout) in methods.items():
            rows[method, count] = cluster.step(Traffic.expected(own, tokens, layout), sizes)
    columns = [(*time, time.total(), time.total(min(count, 8))) for (_, count), time in rows.items()]
    index = pd.MultiIndex.from_tuples(rows, names=["method", "ranks"])
    return 1e3 * pd.DataFrame(columns, index, [*StepTime._fields, "in_turn", "pipelined"])
