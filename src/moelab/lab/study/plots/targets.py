"""Figures of the project's own targets."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moelab.lab.bench.cases import SHAPES
from moelab.lab.study.plots.style import COLOURS, bar_looks, bar_places, line_looks, new_panels
from moelab.lab.study.targets import title


def whole_layers(matched: pd.DataFrame, limits: Mapping[tuple[str, str, str], float]) -> Figure:
    """`standings.matched`, with the `limits` of the eager times by shape, pass and contender."""
    rows = matched[matched["contender"] != matched["baseline"]].set_index(["shape", "pass", "contender"])
    cases, modes = rows[rows["mode"] == "eager"], rows["mode"].unique()
    figure, (axes,) = new_panels(1, height=1.4 + 0.55 * len(cases))
    for index, mode in enumerate(modes):
        ratios, places = (
            rows[rows["mode"] == mode]["over_baseline"].reindex(cases.index),
            bar_places(len(cases), index, len(modes)),
        )
        bars = axes.barh(places, ratios, 0.8 / len(modes), label=mode, **bar_looks(COLOURS[index], index))
        axes.bar_label(bars, fmt="{:.2f}", fontsize=8, padding=3, bbox={"color": "white", "pad": 0}, zorder=4)
    eager = bar_places(len(cases), 0, len(modes))
    axes.plot(
        [limits.get(case, np.nan) for case in cases.index], eager, "|", color="#000000", ms=18, mew=2, label="target"
    )
    axes.axvline(1, color="#999999", lw=1, zorder=0)
    names = [
        f"{shape}, {title(kind, own['tokens'], 'eager')}\n{name} over {own['baseline']}"
        for (shape, kind, name), own in cases.iterrows()
    ]
    axes.set_yticks(range(len(cases)), names, fontsize="small")
    axes.set(
        xlabel="time / the baseline's in the same mode (lower is better)", xmargin=0.08, ylim=(len(cases) - 0.4, -0.6)
    )
    axes.yaxis.grid(False)
    figure.legend(loc="outside lower center", ncols=3)
    return figure


def against_limits(judged: pd.DataFrame) -> Figure:
    """`targets.judge` as each measurement's share of what its target allows. Whiskers are the spread between rounds."""
    judged = judged.dropna(subset="ratio")
    limit, at_least = judged["limit"].str[2:].astype(float), judged["limit"].str.startswith("≥")
    judged = judged.assign(used=np.where(at_least, limit / judged["ratio"], judged["ratio"] / limit))
    names, shapes = list(judged["target"].unique()), [shape for shape in SHAPES if shape in set(judged["shape"])]
    figure, (axes,) = new_panels(1, height=1.6 + 0.3 * len(names))
    for index, shape in enumerate(shapes):
        own = judged[judged["shape"] == shape].set_index("target").reindex(names)
        places, spans = bar_places(len(names), index, len(shapes), 0.7), own["used"] * own["spread"]
        axes.errorbar(own["used"], places, xerr=spans, label=shape, **line_looks(index), ls="none", lw=1)
    axes.axvline(1, color="#000000", lw=1)
    axes.set_yticks(range(len(names)), names, fontsize="small")
    axes.set(xlabel="time or memory / the most that the target allows (left of the line is met)")
    axes.set_ylim(len(names) - 0.4, -0.6)
    figure.suptitle("Whiskers: the spread between rounds")
    figure.legend(loc="outside lower center", ncols=len(SHAPES))
    return figure
