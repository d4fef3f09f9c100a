"""Figures that rank gates by loss and balance."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from moelab.lab.study.plots.style import COLOURS, LABELS, intervals, new_panels
from moelab.lab.study.tables import paired

_FUTURE = {"never": (COLOURS[0], "o"), "in training": (COLOURS[2], "s"), "always": (COLOURS[3], "D")}
_LEAKY = "its ordinary, non-causal loss"


def loss_and_balance(table: pd.DataFrame, baseline: str, sees_future: Mapping[str, str]) -> Figure:
    """A row for each arm, best causal loss first: its losses less the baseline's of the same seed, and its balance."""
    arms = list(table["causal_loss"].groupby("arm").mean().sort_values().index)
    losses = paired(table[["causal_loss", "loss"]], baseline)
    figure, (left, right) = new_panels(2, height=1.5 + 0.27 * len(arms), sharey=True)
    for when, (colour, marker) in _FUTURE.items():
        if not (own := [arm for arm in arms if sees_future[arm] == when]):
            continue
        rows = np.array([arms.index(arm) for arm in own])
        for axes, source, column in ((left, losses, "causal_loss"), (right, table, "served_violation")):
            means, margins = intervals(source, column, own)
            axes.errorbar(means, rows, xerr=margins, fmt=marker, color=colour, label=f"sees the future: {when}")
        if when == "always":
            means, margins = intervals(losses, "loss", own)
            left.errorbar(means, rows + 0.3, xerr=margins, fmt=marker, color=colour, mfc="white", lw=0.7, label=_LEAKY)
    left.axvline(0, color="#999999", lw=1)
    left.set_yticks(range(len(arms)), arms)
    left.set(xlabel=f"causal held-out loss less {baseline}'s (nats per token)", ylim=(len(arms) - 0.4, -0.6))
    right.set(xlabel=f"held-out {LABELS['served_violation']}", xlim=(-0.1, None))
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure


def trade_off(table: pd.DataFrame, baseline: str, sees_future: Mapping[str, str]) -> Figure:
    """Causal loss, less the baseline's of the same seed, against balance. Arms are numbered from the best loss."""
    arms = list(table.dropna(subset="served_violation")["causal_loss"].groupby("arm").mean().sort_values().index)
    figure, (axes,) = new_panels(1, height=6.5)
    x, x_margins = intervals(table, "served_violation", arms)
    y, y_margins = intervals(paired(table[["causal_loss"]], baseline), "causal_loss", arms)
    axes.errorbar(x, y, y_margins, x_margins, fmt="none", color="#bbbbbb", lw=0.8)
    for place, arm in enumerate(arms):
        colour, marker = _FUTURE[sees_future[arm]]
        axes.plot(x[place], y[place], marker, color=colour, markersize=11, mec="white", label=f"{place + 1}  {arm}")
        axes.text(x[place], y[place], str(place + 1), color="white", fontsize=7, ha="center", va="center_baseline")
    axes.set_xscale("symlog", linthresh=0.1, linscale=0.4)
    axes.xaxis.set_major_locator(FixedLocator([0, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50]))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=f"held-out {LABELS['served_violation']} (logarithmic above 0.1)", xlim=(-0.02, None))
    axes.set(ylabel=f"causal held-out loss less {baseline}'s (nats per token)")
    figure.legend(loc="outside right upper", frameon=False, markerscale=0.7)
    return figure
