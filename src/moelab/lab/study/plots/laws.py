"""Figures of models at several sizes. Each table has a row for a model, with its `active` parameters and `loss`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moelab.lab.study.laws import Law
from moelab.lab.study.plots.style import LABELS, line_looks, new_panels


def by_experts(table: pd.DataFrame, law: Law, top_k: int, held_out: int) -> Figure:
    """Loss against `experts` beside the `law`, which was not fitted to the size `held_out`. Dense counts as `top_k`."""
    figure, (left, right) = new_panels(2, height=4.6)
    counts = np.geomspace(top_k, table["experts"].max(), 50)
    for index, (active, own) in enumerate(table.groupby("active")):
        looks, fitted = line_looks(index), law.predict(np.full(len(counts), active), counts / top_k)
        line = {"color": looks["color"], "ls": "--" if active == held_out else "-", "lw": 1}
        left.plot(
            own["experts"], own["loss"], ls="", label=_size(active) + ", held out" * (active == held_out), **looks
        )
        left.plot(counts, fitted["value"], **line)
        left.fill_between(counts, fitted["low"], fitted["high"], color=looks["color"], alpha=0.12, lw=0)
        right.plot(own["experts"], own["loss"] - own["loss"].iloc[0], ls="", **looks)
        right.plot(counts, fitted["value"] - fitted["value"][0], **line)
    for axes, label in ((left, LABELS["causal_loss"]), (right, "loss less the dense model's (nats per token)")):
        _doublings(axes, {count: "dense" if count == top_k else str(count) for count in table["experts"]})
        axes.set(xlabel=f"experts, of which a token takes {top_k}", ylabel=label)
    figure.suptitle("Each mark is one run. Lines are the fitted law, and bands its 95% interval for a new run")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def by_granularity(table: pd.DataFrame) -> Figure:
    """Loss against `granularity`, less that of the coarsest experts of the same size."""
    figure, (axes,) = new_panels(1, height=3.8)
    for index, (active, own) in enumerate(table.groupby("active")):
        axes.plot(own["granularity"], own["loss"] - own["loss"].iloc[0], label=_size(active), **line_looks(index))
    _doublings(axes, {parts: str(parts) for parts in table["granularity"]})
    axes.set_xlabel("parts into which each expert is cut, and by which the gate's weights are multiplied")
    axes.set_ylabel("loss less that of whole experts\n(nats per token)")
    figure.suptitle("Each mark is one run. Active and total parameters stay the same along a line")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


def _size(active: Any) -> str:
    return f"{active / 1e6:.3g}M active"


def _doublings(axes: Axes, ticks: dict[int, str]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.minorticks_off()
