"""Figures, in one style whose colours suit colour-blind readers (Okabe and Ito's palette)."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, LogLocator

from moelab.lab import metrics
from moelab.lab.study.stats import interval
from moelab.lab.study.tables import paired
from moelab.lab.sweep import Runs

COLOURS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
CONTENDERS = {
    "moelab": COLOURS[0],
    "grouped_mm compiled": COLOURS[2],
    "grouped_mm": COLOURS[1],
    "loop": COLOURS[4],
    "bmm ceiling": "#999999",
    "weight-bytes floor": "#000000",
}
_FUTURE = {"never": (COLOURS[0], "o"), "in training": (COLOURS[2], "s"), "always": (COLOURS[3], "D")}
_LEAKY = "its ordinary, non-causal loss"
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
    "step_ms": "step time (ms)",
}


def _panels(columns: int, rows: int = 1, height: float = 3.2, **options: bool | str) -> tuple[Figure, list[Axes]]:
    figure, grid = plt.subplots(
        rows, columns, figsize=(11, height * rows), layout="constrained", squeeze=False, **options
    )  # type: ignore[call-overload]
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, list(grid.flat)


def _plain_log_ticks(axes: Axes) -> None:
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()


def _intervals(table: pd.DataFrame, column: str, arms: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    means, margins = np.array([interval(table.loc[arm, column]) for arm in arms]).T
    return means, np.nan_to_num(margins, posinf=0)


def load_over_time(runs: Runs, arms: Sequence[str], layer: int = -1) -> Figure:
    """Each expert's load during the first seed's run, with the experts in order of their last load."""
    figure, panels = _panels(len(arms), sharey=True)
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
    figure.colorbar(mesh, ax=panels, label="load / even load", extend="min", format="%g")
    return figure


def curves(history: pd.DataFrame, column: str, groups: Mapping[str, Iterable[str]], scale: str = "log") -> Figure:
    """`column` over training, a panel for each group of arms: the seeds' mean, shaded from least to most."""
    figure, panels = _panels(len(groups), height=4, sharey=True)
    for axes, (title, arms) in zip(panels, groups.items(), strict=True):
        for index, arm in enumerate(arms):
            by_step, style = history[history["arm"] == arm].groupby("step")[column], index % len(COLOURS)
            axes.plot(by_step.mean(), color=COLOURS[style], marker=MARKERS[style], markevery=8, markersize=4, label=arm)
            axes.fill_between(by_step.min().index, by_step.min(), by_step.max(), color=COLOURS[style], alpha=0.15, lw=0)
        axes.set(title=title, xlabel="step", yscale=scale)
        if scale == "log":
            _plain_log_ticks(axes)
        axes.legend(frameon=False, fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2))
    panels[0].set_ylabel(f"{LABELS[column]} of the batch")
    return figure


def by_arm(table: pd.DataFrame, columns: Sequence[str]) -> Figure:
    """Each seed as a grey dot, and the mean with its 95% interval."""
    arms = list(table.index.unique("arm"))
    figure, panels = _panels(len(columns), height=1 + 0.28 * len(arms), sharey=True)
    for axes, column in zip(panels, columns, strict=True):
        axes.plot(table[column], [arms.index(arm) for arm, _ in table.index], ".", color="#999999")
        means, margins = _intervals(table, column, arms)
        axes.errorbar(means, range(len(arms)), xerr=margins, fmt="|", markersize=10, color=COLOURS[0])
        axes.set(xlabel=LABELS[column], ymargin=max(0.05, 0.5 / len(arms)))
    panels[0].set_yticks(range(len(arms)), arms)
    panels[0].invert_yaxis()
    return figure


def by_setting(
    table: pd.DataFrame, columns: Sequence[str], lines: Mapping[str, Mapping[str, str]], label: str
) -> Figure:
    """Means with 95% intervals. `lines` maps a line's name to its arm at each setting."""
    figure, panels = _panels(2, -(-len(columns) // 2))
    for axes, column in zip(panels, columns, strict=False):
        for index, (name, arms) in enumerate(lines.items()):
            means, margins = _intervals(table, column, list(arms.values()))
            style, places = index % len(COLOURS), np.arange(len(arms)) + 0.06 * (index - (len(lines) - 1) / 2)
            axes.errorbar(places, means, margins, color=COLOURS[style], marker=MARKERS[style], markersize=4, label=name)
            axes.set_xticks(range(len(arms)), list(arms))
        axes.set(xlabel=label, title=LABELS[column])
        if column == "step_ms":
            axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    panels[0].legend(frameon=False)
    return figure


def loss_and_balance(table: pd.DataFrame, baseline: str, sees_future: Mapping[str, str]) -> Figure:
    """A row for each arm, best causal loss first: its losses less the baseline's of the same seed, and its balance."""
    arms = list(table["causal_loss"].groupby("arm").mean().sort_values().index)
    losses = paired(table[["causal_loss", "loss"]], baseline)
    figure, (left, right) = _panels(2, height=1.5 + 0.27 * len(arms), sharey=True)
    for when, (colour, marker) in _FUTURE.items():
        if not (own := [arm for arm in arms if sees_future[arm] == when]):
            continue
        rows = np.array([arms.index(arm) for arm in own])
        for axes, source, column in ((left, losses, "causal_loss"), (right, table, "served_violation")):
            means, margins = _intervals(source, column, own)
            axes.errorbar(means, rows, xerr=margins, fmt=marker, color=colour, label=f"sees the future: {when}")
        if when == "always":
            means, margins = _intervals(losses, "loss", own)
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
    figure, (axes,) = _panels(1, height=6.5)
    x, x_margins = _intervals(table, "served_violation", arms)
    y, y_margins = _intervals(paired(table[["causal_loss"]], baseline), "causal_loss", arms)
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


def rank_load(traffic: pd.DataFrame, arms: Sequence[str]) -> Figure:
    """Each rank's load in the last layer, during the first seed's run."""
    own = traffic[(traffic["seed"] == traffic["seed"].iloc[0]) & (traffic["layer"] == traffic["layer"].max())]
    figure, panels = _panels(len(arms), sharey=True)
    for axes, arm in zip(panels, arms, strict=True):
        received = own[own["arm"] == arm].pivot(index="step", columns="rank", values="received")
        axes.set_prop_cycle(color=COLOURS)
        axes.plot(received.index, metrics.load(received), label=[f"rank {rank}" for rank in received])
        axes.set(title=arm, xlabel="step")
    panels[0].set(ylabel="routes received / even load", ylim=(0, None))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return figure


def by_budget(table: pd.DataFrame, fractions: Mapping[str, float], baseline: str) -> Figure:
    """Traffic, rerouting, and the losses less the baseline's of the same seed, against each arm's outgoing fraction."""
    arms, places = list(fractions), np.arange(len(fractions))
    figure, panels = _panels(3, height=3.6)
    for axes, column in zip(panels, ("leaving", "rerouted_share"), strict=False):
        axes.errorbar(places, *_intervals(table, column, arms), color=COLOURS[0], marker="o", label="measured")
        axes.set_title(LABELS[column], fontsize="medium")
    budgets = [np.nan if arm == baseline else fraction for arm, fraction in fractions.items()]
    panels[0].plot(places, budgets, "_", markersize=24, color=COLOURS[3], label="budget")
    losses = paired(table[["causal_loss", "loss"]], baseline)
    for index, (column, name) in enumerate({"causal_loss": "causal", "loss": "ordinary"}.items()):
        means, margins = _intervals(losses, column, arms)
        panels[2].errorbar(
            places + 0.08 * index, means, margins, color=COLOURS[index], marker=MARKERS[index], label=name
        )
    panels[2].set_title(f"held-out loss less that of '{baseline}'", fontsize="medium")
    for axes in panels:
        axes.set_xticks(places, [arm if arm == baseline else f"{fractions[arm]:g}" for arm in arms])
        axes.set_xlabel("outgoing fraction")
    for axes in panels[::2]:
        axes.legend(frameon=False)
    return figure


def throughput(rows: pd.DataFrame, device: str) -> Figure:
    """Speed at the largest batch. Whiskers reach from the 10th to the 90th percentile."""
    rows = rows[(rows["tokens"] == rows["tokens"].max()) & (rows["mode"] == "eager")]
    unit, scale = ("TFLOP/s", 1) if rows["tflops"].max() >= 10 else ("GFLOP/s", 1000)
    rows = rows.assign(rate=rows["tflops"] * scale)
    shapes, names = list(rows["shape"].unique()), [name for name in CONTENDERS if name in set(rows["contender"])]
    figure, panels = _panels(rows["pass"].nunique(), height=3.8, sharey=True)
    for axes, (title, part) in zip(panels, rows.groupby("pass"), strict=True):
        for index, name in enumerate(names):
            own = part[part["contender"] == name].set_index("shape").reindex(shapes)
            whiskers = [abs(own["rate"] * (own["ms"] / own[edge] - 1)) for edge in ("ms_p90", "ms_p10")]
            places = np.arange(len(shapes)) + 0.86 * ((index + 0.5) / len(names) - 0.5)
            bars = axes.bar(places, own["rate"], 0.8 / len(names), yerr=whiskers, color=CONTENDERS[name], label=name)
            axes.bar_label(bars, fmt="{:.0f}", fontsize=7)
        axes.set_xticks(range(len(shapes)), shapes)
        axes.xaxis.grid(False)
        axes.set_title({"training": "forward + backward"}.get(str(title), str(title)))
    panels[0].set_ylabel(f"{unit} (higher is better)")
    figure.suptitle(f"{rows['tokens'].max()} tokens on {device}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(names), frameon=False)
    return figure


def latency(rows: pd.DataFrame) -> Figure:
    """Forward time against batch size, a panel for each shape."""
    rows = rows[rows["pass"] == "forward"]
    figure, panels = _panels(rows["shape"].nunique(), height=4.2)
    styles, handles = {"eager": "-", "graph": "--", "modelled": ":"}, {}
    for axes, (shape, part) in zip(panels, rows.groupby("shape", sort=False), strict=True):
        for (name, mode), line in part.groupby(["contender", "mode"], sort=False):
            marker = MARKERS[list(CONTENDERS).index(name)]
            (handles[f"{name}, {mode}"],) = axes.loglog(
                line["tokens"], line["ms"], styles[mode], color=CONTENDERS[name], marker=marker, markersize=3, lw=1.2
            )
        axes.set(title=shape, xlabel="tokens")
        axes.set_xticks(part["tokens"].unique(), part["tokens"].unique(), fontsize="small")
        _plain_log_ticks(axes)
    panels[0].set_ylabel("forward time (ms, lower is better)")
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    return figure
