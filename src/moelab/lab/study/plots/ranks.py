"""Figures of the load and traffic of virtual ranks."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moelab.lab import metrics
from moelab.lab.study.plots.style import COLOURS, LABELS, MARKERS, SEEDS, intervals, line_looks, new_panels
from moelab.lab.study.tables import paired


def rank_load(traffic: pd.DataFrame, arms: Sequence[str]) -> Figure:
    """Each rank's load in the last layer, during the first seed's run."""
    own = traffic[(traffic["seed"] == traffic["seed"].iloc[0]) & (traffic["layer"] == traffic["layer"].max())]
    figure, panels = new_panels(len(arms), height=3.6, sharey=True)
    for axes, arm in zip(panels, arms, strict=True):
        received = own[own["arm"] == arm].pivot(index="step", columns="rank", values="received")
        for rank, load in enumerate(metrics.load(received).T):
            axes.plot(received.index, load, label=f"rank {rank}", markevery=(2 * rank % 8, 8), **line_looks(rank))
        axes.set(title=arm, xlabel="step")
    panels[0].set(ylabel="routes received / even load", ylim=(0, None))
    figure.suptitle("The last layer of the first seed's run")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=8)
    return figure


def by_budget(table: pd.DataFrame, fractions: Mapping[str, float], baseline: str) -> Figure:
    """Traffic, rerouting, and the losses less the baseline's of the same seed, against each arm's outgoing fraction."""
    arms, places = list(fractions), np.arange(len(fractions))
    figure, panels = new_panels(3, height=3.9)
    for axes, column in zip(panels, ("leaving", "rerouted_share"), strict=False):
        axes.errorbar(places, *intervals(table, column, arms), color=COLOURS[0], marker="o", label="measured")
        axes.set_ylabel(LABELS[column])
    budgets = [np.nan if arm == baseline else fraction for arm, fraction in fractions.items()]
    panels[0].plot(places, budgets, "_", markersize=24, color=COLOURS[3], label="budget")
    losses = paired(table[["causal_loss", "loss"]], baseline)
    for index, (column, name) in enumerate({"causal_loss": "causal", "loss": "ordinary"}.items()):
        means, margins = intervals(losses, column, arms)
        panels[2].errorbar(
            places + 0.08 * index, means, margins, color=COLOURS[index], marker=MARKERS[index], label=name
        )
    panels[2].set_ylabel(f"held-out loss less that of '{baseline}'\n(nats per token)")
    for axes in panels:
        axes.set_xticks(places, [arm if arm == baseline else f"{fractions[arm]:g}" for arm in arms])
        axes.set_xlabel("outgoing fraction (routes per token)")
    for axes in panels[::2]:
        axes.legend()
    figure.suptitle(SEEDS)
    return figure
