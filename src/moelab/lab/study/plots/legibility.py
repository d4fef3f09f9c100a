"""What makes a figure hard to read, as far as a program can tell."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from matplotlib.axis import Axis
from matplotlib.container import BarContainer, ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.text import Text

from moelab.lab.study.plots.vision import least_difference

_DISTINCT = 25  # in CIELAB. Closer colours, some of the palette's among them, need another marker, dash or hatch.


def faults(figure: Figure) -> list[str]:
    """Axes of numbers with no label, and series that differ only in colours that some readers confuse."""
    return list(dict.fromkeys([*_unlabelled(figure), *_confusable(figure)]))


def overlaps(figure: Figure) -> list[str]:
    """Texts that run into each other, once `figure` has been drawn. Unlike `faults`, these depend on the data."""
    axes = [each for each in figure.axes if each.get_visible()]
    texts = [text for each in axes for text in (each.title, *each.texts)] + list(figure.texts)
    for axis in (axis for each in axes if each.axison for axis in (each.xaxis, each.yaxis)):
        texts += [axis.label, *_shown_ticks(axis)]
    for legend in (*figure.legends, *filter(None, (each.get_legend() for each in axes))):
        texts += legend.get_texts()
    # A slanted text's box is mostly empty, and any box has a margin.
    upright = [text for text in texts if text.get_visible() and text.get_text() and text.get_rotation() % 90 == 0]
    boxes = [(text.get_text(), Text.get_window_extent(text).padded(-1)) for text in upright]
    return [f"{a!r} overlaps {b!r}" for (a, first), (b, second) in combinations(boxes, 2) if first.overlaps(second)]


def _shown_ticks(axis: Axis) -> list[Text]:
    (low, high), labels = sorted(axis.get_view_interval()), axis.get_majorticklabels()
    return [label for label in labels if low <= label.get_position()[axis is axis.axes.yaxis] <= high]


def _is_number(text: str) -> bool:
    return "mathdefault" in text or text.strip("−-%").replace(".", "").isdigit()


def _unlabelled(figure: Figure) -> Iterator[str]:
    """Panels side by side may share the label of their first."""
    panels = [axes for axes in figure.axes if axes.get_visible() and axes.axison]
    for number, axes in enumerate(panels, 1):
        row = [other for other in panels if other.get_position().y0 == axes.get_position().y0]
        labels = {
            "x": axes.get_xlabel() or figure.get_supxlabel(),
            "y": any(other.get_ylabel() for other in row if other is axes or other is row[0]) or figure.get_supylabel(),
        }
        for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
            if not labels[name] and any(_is_number(tick.get_text()) for tick in _shown_ticks(axis)):
                yield f"the {name} axis of panel {number} has numbers, but no label with their unit"


def _looks(handle: Any) -> tuple[Any, Any] | None:
    """A series' colour, and all else that tells it apart."""
    if isinstance(handle, ErrorbarContainer | BarContainer):
        handle = handle[0] if len(handle) else None
    if isinstance(handle, Line2D):
        hollow = str(handle.get_markerfacecolor()) in ("none", "white")
        colour = handle.get_markeredgecolor() if handle.get_linestyle() == "None" else handle.get_color()
        return colour, (handle.get_marker(), handle.get_linestyle(), hollow)
    return (handle.get_facecolor(), handle.get_hatch() or None) if isinstance(handle, Patch) else None


def _confusable(figure: Figure) -> Iterator[str]:
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        series = {label: looks for handle, label in zip(handles, labels, strict=True) if (looks := _looks(handle))}
        for (a, (colour_a, form_a)), (b, (colour_b, form_b)) in combinations(series.items(), 2):
            if form_a == form_b and (found := least_difference(colour_a, colour_b))[0] < _DISTINCT:
                yield f"{a!r} and {b!r} look alike with {found[1]}; give one another marker, dash or hatch"
