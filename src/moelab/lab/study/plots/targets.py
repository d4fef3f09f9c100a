"""Figures of the project's own targets."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moelab.lab.bench.cases import SHAPES
from moelab.lab.study.plots.style import bar_places, line_looks, new_panels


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
