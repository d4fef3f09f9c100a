"""Figures of any sweep: over training, by arm and by setting."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MultipleLocator

from moelab.lab import metrics
from moelab.lab.study.plots.style import (
    COLOURS,
    DASHES,
    LABELS,
    SEEDS,
    error_bars,
    intervals,
    line_looks,
    literal,
    new_panels,
    plain_log_ticks,
)
from moelab.lab.study.stats import detectable
from moelab.lab.sweep import Runs


def load_over_time(runs: Runs, arms: Sequence[str], layer: int = -1) -> Figure:
    """Each expert's load during the first seed's run, with the experts in order of their last load."""
    figure, panels = new_panels(len(arms), sharey=True)
    for axes, arm in zip(panels, arms, strict=True):
        points = runs[arm][0]["history"]
        load = metrics.load([point["demand"][layer] for point in points])
        ranked = load[:, load[-1].argsort()[::-1]].T.clip(min=0.1)
        steps, ranks = [0, *(point["step"] for point in points)], np.arange(len(ranked) + 1) + 0.5
        mesh = axes.pcolormesh(steps, ranks, ranked, norm=LogNorm(0.1, 10), cmap="PuOr_r")
        axes.set(title=arm, xlabel="step")
        axes.grid(False)
        axes.locator_params(integer=True, nbins=4)
    panels[0].set_ylabel("expert, by last load")
    figure.suptitle("One layer of the first seed's run")
    figure.colorbar(mesh, ax=panels, label="load / even load", extend="min", format="%g")
    return figure


def curves(history: pd.DataFrame, column: str, groups: Mapping[str, Iterable[str]], scale: str = "log") -> Figure:
    """`column` over training, a panel for each group of arms: the seeds' mean, shaded from least to most."""
    figure, panels = new_panels(len(groups), height=4.4, sharey=True)
    for axes, (title, arms) in zip(panels, groups.items(), strict=True):
        for index, arm in enumerate(arms):
            by_step, looks = history[history["arm"] == arm].groupby("step")[column], line_looks(index)
            axes.plot(by_step.mean(), ls=DASHES[index % len(DASHES)], markevery=8, label=arm, **looks)
            axes.fill_between(by_step.min().index, by_step.min(), by_step.max(), color=looks["color"], alpha=0.15, lw=0)
        axes.set(title=title, xlabel="step", yscale=scale)
        if scale == "log":
            plain_log_ticks(axes)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), handlelength=3.5)
    panels[0].set_ylabel(LABELS[column])
    figure.suptitle("Single training batches: the seeds' mean, shaded from the least to the most")
    return figure


def by_arm(table: pd.DataFrame, columns: Sequence[str]) -> Figure:
    """Each seed as a grey dot, and the mean with its 95% interval."""
    arms = list(table.index.unique("arm"))
    figure, panels = new_panels(len(columns), height=1.3 + 0.28 * len(arms), sharey=True)
    for axes, column in zip(panels, columns, strict=True):
        axes.plot(table[column], [arms.index(arm) for arm, _ in table.index], ".", color="#666666", zorder=3)
        means, margins = intervals(table, column, arms)
        axes.errorbar(means, range(len(arms)), xerr=margins, fmt="|", markersize=10, color=COLOURS[0])
        axes.set(xlabel=LABELS[column], ymargin=max(0.05, 0.5 / len(arms)))
    panels[0].set_yticks(range(len(arms)), map(literal, arms))
    panels[0].invert_yaxis()
    figure.suptitle(f"{SEEDS}. Each dot is a seed")
    return figure


def differences(rows: Mapping[str, pd.DataFrame], columns: Sequence[str], title: str) -> Figure:
    """For each of `rows`, its differences by seed: their mean, and the band in which a true one may go unnoticed."""
    figure, panels = new_panels(len(columns), height=1.9 + 0.4 * len(rows), sharey=True)
    for axes, column in zip(panels, columns, strict=True):
        for place, table in enumerate(rows.values()):
            if len(values := table[column].dropna()):
                if len(values) > 1:
                    least = detectable(values)
                    axes.barh(place, 2 * least, 0.6, -least, color="#e3e3e3", label="too small to detect reliably")
                axes.plot(values, [place] * len(values), ".", color="#666666", zorder=3, label="a seed")
                means, margins = error_bars([values])
                looks: dict[str, Any] = {"fmt": "|", "markersize": 10, "color": COLOURS[0]}
                axes.errorbar(means, place, xerr=margins, label="mean, with its 95% interval", **looks)
        axes.axvline(0, color="#000000", lw=0.8)
        axes.use_sticky_edges = False
        axes.set(xlabel=f"difference in {LABELS[column]}", ylim=(len(rows) - 0.5, -0.5))
        axes.locator_params("x", nbins=6)
    panels[0].set_yticks(range(len(rows)), map(literal, rows))
    figure.suptitle(literal(title), wrap=True)
    series = {label: handle for handle, label in zip(*panels[0].get_legend_handles_labels(), strict=True)}
    figure.legend(series.values(), series, loc="outside lower center", ncols=3)
    return figure


def by_setting(
    table: pd.DataFrame, columns: Sequence[str], lines: Mapping[str, Mapping[str, str]], label: str
) -> Figure:
    """Means with 95% intervals. `lines` maps a line's name to its arm at each setting."""
    figure, panels = new_panels(min(len(columns), 2), -(-len(columns) // 2), height=3.6)
    for axes, column in zip(panels, columns, strict=False):
        for index, (name, arms) in enumerate(lines.items()):
            means, margins = intervals(table, column, list(arms.values()))
            places = np.arange(len(arms)) + 0.06 * (index - (len(lines) - 1) / 2)
            axes.errorbar(places, means, margins, label=literal(name), **line_looks(index))
            axes.set_xticks(range(len(arms)), map(literal, arms))
        axes.set(xlabel=literal(label), ylabel=LABELS[column])
        if column == "step_ms":
            axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    figure.suptitle(SEEDS)
    if any(lines):
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def served_counts(runs: Runs, arms: Sequence[str], tile: int) -> Figure:
    """The routes that each expert served in the first seed's last layer, with a line at each multiple of `tile`."""
    figure, panels = new_panels(len(arms), height=3.6, sharey=True)
    for axes, arm in zip(panels, arms, strict=True):
        points = runs[arm][0]["history"]
        tiles = np.array([metrics.served(point)[-1] for point in points]) / tile
        axes.plot([point["step"] for point in points], tiles, ".", color=COLOURS[0], markersize=3)
        axes.set(title=arm, xlabel="step")
        axes.yaxis.set_minor_locator(MultipleLocator(1))
        axes.grid(which="minor", axis="y", alpha=0.25)
        axes.locator_params(integer=True, nbins=4)
    panels[0].set_ylabel(f"routes served (tiles of {tile})")
    figure.suptitle("The last layer of the first seed's run. Each dot is an expert")
    return figure
