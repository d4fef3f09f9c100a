"""Every combination of some settings: its arms, and its figure."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from moelab.lab.study import plots, tables
from moelab.lab.study.plots.style import COLOURS

_MOST_ARMS, _MOST_TICKS = 256, 12
Axes = Mapping[str, Sequence[Any]]


def points(axes: Axes) -> dict[str, dict[str, Any]]:
    """The settings of each arm, by a name such as "num_experts=8, top_k=2"."""
    if (size := math.prod(map(len, axes.values()))) > _MOST_ARMS:
        raise ValueError(f"a grid has at most {_MOST_ARMS} arms, got {size:,}")
    for name, values in axes.items():
        if not values or len(set(map(str, values))) < len(values):
            raise ValueError(f"{name} needs one or more distinct values, got {list(values)}")
    settings = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    return {_name(each): each for each in settings}


def figure(axes: Axes, results: pd.DataFrame) -> Figure:
    """Loss and balance along the first setting, with a line for each combination of the others.

    The loss is taken less the first arm's of the same seed, since seeds may differ by more than arms do.
    Where that setting is no number, or the lines would be too many to tell apart, each arm has a row.
    """
    results = results.assign(loss_less_first=tables.paired(results[["causal_loss"]], results.index[0][0]))
    columns = [name for name in ("loss_less_first", "served_violation") if results[name].notna().any()]
    (first, values), *rest = axes.items()
    others = points(dict(rest))
    if len(others) > len(COLOURS) or len(values) > _MOST_TICKS or any(type(v) not in (int, float) for v in values):
        return plots.by_arm(results, columns)
    lines = {
        line: {str(value): _name({first: value, **settings}) for value in sorted(values)}
        for line, settings in others.items()
    }
    drawn = plots.by_setting(results, columns, lines, first)
    drawn.set_figheight(5)
    return drawn


def _name(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
