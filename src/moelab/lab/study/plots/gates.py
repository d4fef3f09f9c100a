"""Figures that check gates, and rank them by loss and balance."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator
from matplotlib.transforms import Bbox

from moelab.gates.checker import Report, Verdict
from moelab.lab.study.plots.style import COLOURS, LABELS, SEEDS, intervals, line_looks, new_panels
from moelab.lab.study.tables import paired

_FUTURE = {"never": (COLOURS[0], "o"), "in training": (COLOURS[2], "s"), "always": (COLOURS[3], "D")}
_LEADER = {"arrowstyle": "-", "lw": 0.6, "color": "#000000", "shrinkA": 0, "shrinkB": 3}
_LEAKY = "its ordinary, non-causal loss"
_NEAR = 0.05  # in nats. Most gates lie this close together, and one that fails lies twenty times as far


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
    left.set_ylim(len(arms) - 0.4, -0.6)
    _loss_axis(left, "x", losses, f"{baseline}'s")
    right.set(xlabel=f"held-out {LABELS['served_violation']}", xlim=(-0.1, None))
    figure.suptitle(SEEDS)
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def published_and_tuned(table: pd.DataFrame, baseline: str) -> Figure:
    """A row for each arm, best first: its losses `published` and `tuned`, less the baseline's published one."""
    arms = list(table["tuned"].groupby("arm").mean().sort_values().index)
    losses = table.sub(table["published"][baseline], axis=0, level="seed")
    figure, (axes,) = new_panels(1, height=1.5 + 0.32 * len(arms))
    for index, (column, label) in enumerate({"published": "as published", "tuned": "tuned"}.items()):
        means, margins = intervals(losses, column, arms)
        rows = np.arange(len(arms)) + 0.3 * (index - 0.5)
        axes.errorbar(means, rows, xerr=margins, ls="", label=label, **line_looks(index))
    axes.axvline(0, color="#999999", lw=1)
    axes.set_yticks(range(len(arms)), arms)
    _loss_axis(axes, "x", losses, f"that of {baseline} as published")
    axes.set_ylim(len(arms) - 0.4, -0.6)
    figure.suptitle(SEEDS)
    figure.legend(loc="outside lower center", ncols=2)
    return figure


def trade_off(table: pd.DataFrame, baseline: str, sees_future: Mapping[str, str]) -> Figure:
    """Causal loss, less the baseline's of the same seed, against balance."""
    arms = list(table.dropna(subset="served_violation")["causal_loss"].groupby("arm").mean().sort_values().index)
    figure, (axes,) = new_panels(1, height=8)
    x, x_margins = intervals(table, "served_violation", arms)
    losses = paired(table[["causal_loss"]], baseline)
    y, y_margins = intervals(losses, "causal_loss", arms)
    axes.errorbar(x, y, y_margins, x_margins, fmt="none", color="#bbbbbb", lw=0.8)
    for when, (colour, marker) in _FUTURE.items():
        if any(own := [sees_future[arm] == when for arm in arms]):
            axes.plot(x[own], y[own], marker, color=colour, mec="white", ms=7, label=f"sees the future: {when}")
    axes.set_xscale("symlog", linthresh=0.1, linscale=0.4)
    axes.xaxis.set_major_locator(FixedLocator([0, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50]))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=f"held-out {LABELS['served_violation']}, logarithmic above 0.1", xlim=(-0.02, None))
    _loss_axis(axes, "y", losses, f"{baseline}'s")
    figure.suptitle(SEEDS)
    figure.legend(loc="outside lower center", ncols=3)
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    _name_points(axes, np.column_stack([x, y]), arms)
    return figure


def _loss_axis(axes: Axes, side: str, losses: pd.DataFrame, less: str) -> None:
    """An axis that tells the best arms apart. A wide interval may run off its low end."""
    axis = getattr(axes, f"{side}axis")
    getattr(axes, f"set_{side}scale")("symlog", linthresh=_NEAR)
    getattr(axes, f"set_{side}lim")(losses.min(axis=None) - _NEAR / 3, None)
    # Fewer below 0, where the signs take room.
    axis.set_major_locator(FixedLocator([-5, -1, -0.2, -0.05, -0.02, 0, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5]))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(FixedLocator([]))
    axis.set_label_text(f"causal held-out loss less {less}\n(nats per token, logarithmic beyond {_NEAR})")


def _name_points(axes: Axes, points: np.ndarray, names: Sequence[str]) -> None:
    """Give each name the nearest place in `axes` where it and its line are clear of the points and earlier names."""
    centres, pixels = axes.transData.transform(points), axes.figure.dpi / 72
    dots = [Bbox([centre, centre]).padded(4 * pixels) for centre in centres]
    texts: list[Bbox] = []
    looks: dict[str, Any] = {"size": 8, "va": "center", "bbox": {"color": "white", "pad": 0}, "in_layout": False}
    for point, centre, name in zip(points, centres, names, strict=True):
        text = axes.annotate(name, point, (0, 0), textcoords="offset points", **looks)
        for reach, angle in product(range(9, 100, 9), np.radians([30, -30, 150, -150, 70, -70, 110, -110])):
            offset, leftwards = reach * np.array([np.cos(angle), np.sin(angle)]), np.cos(angle) < 0
            text.set(position=offset, ha="right" if leftwards else "left")
            box = text.get_window_extent().padded(1)
            line = [Bbox([step, step]).padded(1) for step in np.linspace(centre, centre + pixels * offset, reach // 3)]
            crosses = any(step.count_overlaps(texts) for step in line[2:])
            if not (crosses or box.count_overlaps(dots + texts)) and axes.bbox.count_contains(box.corners()) == 4:
                break
        axes.annotate("", point, offset, textcoords="offset points", arrowprops=_LEADER, in_layout=False)
        texts.append(box)
        dots += line


def properties(report: Report) -> Figure:
    """The checker's verdict on each property."""
    verdicts = list(Verdict)
    figure, (axes,) = new_panels(1, height=2.2)
    axes.plot([verdicts.index(row.verdict) for row in report], "o", color=COLOURS[0])
    axes.set_xticks(range(len(report.rows)), [row.name for row in report], fontsize="x-small")
    axes.set_yticks(range(len(verdicts)), verdicts)
    axes.set(xlabel="property", ylim=(len(verdicts) - 0.5, -0.5))
    return figure
