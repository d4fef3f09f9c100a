"""Figures of how a gate routes one batch."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from moelab.lab.study.plots.style import COLOURS, LABELS, error_bars, line_looks, new_panels
from moelab.lab.trial import Outcome


class LoadPicture:
    """The load and drops of each expert and token. It keeps one figure, since building one costs more than drawing."""

    def __init__(self) -> None:
        self.figure, (self._experts, self._tokens) = new_panels(2, height=3.6)
        plt.close(self.figure)  # or the notebook shows it by itself
        self.figure.set_layout_engine(None)
        self._experts.set_position((0.07, 0.14, 0.62, 0.66))
        self._tokens.set_position((0.77, 0.14, 0.21, 0.66))
        self._served = self._experts.stairs([0], fill=True, color=COLOURS[0], label="served")
        self._dropped = self._experts.stairs([0], fill=True, color=COLOURS[1], label="dropped")
        self._demand = self._experts.stairs([0], color="black", linewidth=0.8, label="asked for")
        self._even = self._experts.axhline(color="0.6", linestyle=":", label="even load")
        self._capacity = self._experts.axhline(color=COLOURS[3], linestyle="--", label="capacity")
        self._shares = self._tokens.stairs([0], fill=True, color=COLOURS[0])
        self._unserved = self._tokens.stairs([0], fill=True, color=COLOURS[1])
        self._title = self.figure.text(0.07, 0.92, "", fontsize="large")
        self.figure.legend(loc=(0.065, 0.81), ncols=5, frameon=False, fontsize="medium")
        self._experts.set(xlabel="expert", ylabel="routes")
        self._tokens.set(xlabel=LABELS["experts_per_token"], ylabel="share of tokens", ylim=(0, 1))
        self._tokens.set_yticks([0, 0.5, 1])
        self._tokens.yaxis.set_major_formatter(PercentFormatter(1))
        for axis in (self._experts.xaxis, self._experts.yaxis, self._tokens.xaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=(1, 2, 5, 10)))

    def draw(self, outcome: Outcome, title: str) -> Figure:
        served, edges = _bars(outcome.served)
        self._served.set_data(served, edges)
        self._dropped.set_data(served + _bars(outcome.dropped)[0], edges, baseline=served)  # type: ignore[arg-type]
        self._demand.set_data(_bars(outcome.demand)[0], edges)
        self._even.set_ydata([outcome.demand.mean()] * 2)
        self._capacity.set_ydata([np.nan if outcome.capacity is None else outcome.capacity] * 2)
        top = max(outcome.demand.max(), (outcome.served + outcome.dropped).max(), outcome.capacity or 1)
        self._experts.set(xlim=(-0.6, len(outcome.served) - 0.4), ylim=(0, 1.05 * top))

        shares = np.bincount(outcome.per_token, minlength=3) / len(outcome.per_token)
        self._shares.set_data(*_bars(shares))
        self._unserved.set_data(*_bars(shares[:1]))
        self._tokens.set_xlim(-0.6, len(shares) - 0.4)
        self._title.set_text(title)
        return self.figure


def _bars(heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Values and edges with which one staircase looks like bars, which would be an artist each."""
    edges = (np.arange(len(heights))[:, None] + [-0.4, 0.4]).ravel()
    return np.stack([heights, np.zeros(len(heights))], 1).ravel()[:-1], edges


def by_skew(by_capacity: pd.DataFrame, by_gate: pd.DataFrame) -> Figure:
    """From `trial_rows`, drops by capacity factor and MaxVio by gate: means over seeds, with 95% intervals."""
    figure, (left, right) = new_panels(2, height=3.6)
    factors = by_capacity.groupby("capacity_factor")
    _lines(left, "drop_rate", [("dropless" if np.isinf(c) else f"factor {c:g}", rows) for c, rows in factors])
    _lines(right, "served_violation", list(by_gate.groupby("gate", sort=False)))
    return figure


def _lines(axes: Axes, column: str, lines: Sequence[tuple[str, pd.DataFrame]]) -> None:
    for index, (name, rows) in enumerate(lines):
        by_level = rows.groupby("skew")[column]
        means, margins = error_bars(values for _, values in by_level)
        axes.errorbar(list(by_level.groups), means, margins, label=name, **line_looks(index))
    axes.set(xlabel="skew", ylabel=LABELS[column])
    axes.legend(frameon=False, ncols=len(lines), loc="lower center", bbox_to_anchor=(0.5, 1), fontsize="small")
