"""One style for all figures, whose colours suit colour-blind readers (Okabe and Ito's palette)."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from moelab.lab.study.stats import interval

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
LABELS = {
    "loss": "held-out loss (nats per token)",
    "causal_loss": "causal held-out loss (nats per token)",
    "dropless_loss": "held-out loss without drops (nats per token)",
    "max_violation": "MaxVio",
    "served_violation": "served MaxVio",
    "rank_violation": "MaxVio between ranks",
    "experts_per_token": "real experts per token",
    "rerouted_share": "rerouted share",
    "leaving": "routes that leave their node, per token",
    "cv": "CV of the load",
    "drop_rate": "share of routes dropped",
    "padding": "share of rows that would be padding",
    "rise": "rise in held-out loss (millinats per token)",
    "peak_load": "busiest rank's load / even load",
    "between_nodes_mb": "MB between nodes",
    "busiest_port_mb": "MB from the busiest rank",
    "step_ms": "step time (ms)",
}


def new_panels(columns: int, rows: int = 1, height: float = 3.2, **options: bool | str) -> tuple[Figure, list[Axes]]:
    figure, grid = plt.subplots(
        rows, columns, figsize=(11, height * rows), layout="constrained", squeeze=False, **options
    )  # type: ignore[call-overload]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, list(grid.flat)


def plain_log_ticks(axes: Axes) -> None:
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def bar_places(groups: int, index: int, count: int, spread: float = 0.86) -> np.ndarray:
    """Where the `index`-th of `count` bars stands in each group. A group's bars share `spread` of its unit."""
    return np.arange(groups) + spread * ((index + 0.5) / count - 0.5)


def intervals(table: pd.DataFrame, column: str, arms: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    means, margins = np.array([interval(table.loc[arm, column]) for arm in arms]).T
    return means, np.nan_to_num(margins, posinf=0)
