"""Figures of the block-sparse experts."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from moelab.lab.study.plots.style import (
    COLOURS,
    MARKERS,
    PERCENTILES,
    bar_looks,
    bar_places,
    new_panels,
    plain_log_ticks,
    whiskers,
)
from moelab.ops.sparse import Layout

CONTENDERS = {"padded": COLOURS[3], "blocks of 128": COLOURS[2], "blocks of 64": COLOURS[1], "fused": COLOURS[0]}
_COSTS = {"ms": "forward + backward (ms)", "kept_mib": "kept for backward (MiB)", "peak_mib": "peak memory (MiB)"}
_SETTINGS = {"num_experts": "experts", "skew": "skew (logits per ln(e + 1))"}
_REAL, _PADDING = COLOURS[0], "#DDDDDD"


def topology(layout: Layout) -> Figure:
    """The hidden matrix of one batch: padded to the largest load, and as `layout`'s blocks."""
    block, listed, width = layout.block_size, layout.topology, layout.width
    filled = (layout.placement.routes >= 0).view(-1, block).sum(1).tolist()
    ends = layout.placement.ends.tolist()
    loads = [sum(filled[start // block : stop // block]) for start, stop in zip([0, *ends], ends, strict=False)]
    span, capacity = listed.sizes()[1] * block, max(loads)
    figure, panels = new_panels(2, height=5, sharey=True)
    pieces = (
        [(expert * span, expert * capacity, width, capacity, load) for expert, load in enumerate(loads)],
        [
            (column * block, row * block, block, block, filled[row])
            for row, column in zip(listed.rows.tolist(), listed.columns.tolist(), strict=True)
            if row >= 0
        ],
    )
    titles = f"padded: {capacity * len(loads)} rows", f"blocks of {block}: {ends[-1]} rows"
    for axes, own, title in zip(panels, pieces, titles, strict=True):
        for left, top, across, down, real in own:
            axes.add_patch(Rectangle((left, top), across, down, color=_PADDING, lw=0))
            axes.add_patch(Rectangle((left, top), across, real, color=_REAL, lw=0))
            axes.add_patch(Rectangle((left, top), across, down, fill=False, edgecolor="white", lw=1))
        axes.set(title=f"{title} for {sum(loads)} routes", xlim=(0, span * len(ends)), xlabel="each expert's columns")
        axes.set_xticks((np.arange(len(ends)) + 0.5) * span, [str(expert) for expert in range(len(ends))])
        axes.grid(False)
    panels[0].set(ylim=(max(capacity * len(loads), ends[-1]), 0), ylabel="row")
    handles = Patch(color=_REAL, label="routes"), Patch(color=_PADDING, label="padding")
    figure.legend(handles=handles, loc="outside lower center", ncols=2)
    return figure


def costs(rows: pd.DataFrame, setting: str, title: str) -> Figure:
    """Time and memory against `setting`, which is "skew" or "num_experts"."""
    shown = [cost for cost in _COSTS if cost in rows]
    figure, panels = new_panels(len(shown), height=4)
    places = sorted(rows[setting].unique())
    for axes, cost in zip(panels, shown, strict=True):
        for (name, colour), marker in zip(CONTENDERS.items(), MARKERS, strict=False):
            own = rows[rows["contender"] == name].set_index(setting).reindex(places)
            spans = whiskers(own["ms"], own) if cost == "ms" else None
            axes.errorbar(range(len(places)), own[cost], spans, color=colour, marker=marker, markersize=4, label=name)
        axes.set(xlabel=_SETTINGS[setting], ylabel=_COSTS[cost], yscale="log")
        axes.set_xticks(range(len(places)), [f"{place:g}" for place in places])
        plain_log_ticks(axes)
    figure.suptitle(f"{title}\n{PERCENTILES}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def against_bmm(rows: pd.DataFrame, target: float, title: str) -> Figure:
    """The speed of each product and block size among the timed `rows`, as a share of `bmm`'s median speed."""
    shapes, names = rows["shape"].unique(), [name for name in rows["contender"].unique() if name != "bmm"]
    figure, panels = new_panels(len(shapes), height=3.8, sharey=True)
    for axes, shape in zip(panels, shapes, strict=True):
        part = rows[rows["shape"] == shape].set_index("pass")
        products, bmm = part.index.unique(), part[part["contender"] == "bmm"]["tflops"]
        for index, name in enumerate(names):
            own = part[part["contender"] == name].reindex(products)
            share, places = 100 * own["tflops"] / bmm.reindex(products), bar_places(len(products), index, len(names))
            looks, spans = bar_looks(CONTENDERS[name], index), whiskers(share, own, inverse=True)
            bars = axes.bar(places, share, 0.8 / len(names), yerr=spans, label=name, **looks)
            axes.bar_label(bars, fmt="{:.0f}", fontsize=7)
        axes.axhline(100 * target, color="black", ls=":", lw=1, label="target")
        axes.set_xticks(range(len(products)), [name.replace(" ", "\n") for name in products], fontsize="small")
        axes.xaxis.grid(False)
        axes.set(title=shape, ymargin=0.1)
    panels[0].set_ylabel("% of bmm's speed (higher is better)")
    figure.suptitle(f"{title}. {PERCENTILES}")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure
