"""Controls for a gate, and a picture of its load and drops that follows them."""

import math
from base64 import b64encode
from html import escape
from io import BytesIO
from typing import Any

import ipywidgets as widgets

from moelab import gates
from moelab.checks import check_choice
from moelab.lab.factories import Factory
from moelab.lab.study.plots.batch import LoadPicture
from moelab.lab.trial import route_batch

_EXPERTS = (2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_FACTORS = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 4.0)
_CAPACITIES = {"gate's own": None, **{f"{factor:g}": factor for factor in _FACTORS}, "dropless": math.inf}


class Explorer:
    """As a cell's result, five controls and a picture. Where they cannot be shown, or unless `live`, the picture alone.

    `own` adds gates by name, and the first is chosen. Each is called as `factory(dim, num_experts, top_k=)`, with
    `capacity_factor=` too unless the capacity is the gate's own, and returns a `Gate`.
    """

    def __init__(self, gate: str | None = None, *, live: bool = True, **own: Factory) -> None:
        self._gates: dict[str, str | Factory] = {**own, **{name: name for name in gates.names() if name not in own}}
        self._live, self._picture = live, LoadPicture()
        gate = next(iter(own), "topk") if gate is None else gate
        check_choice("gate", gate, self._gates)
        self.controls = {
            "gate": widgets.Dropdown(description="gate", options=list(self._gates), value=gate),
            "num_experts": widgets.SelectionSlider(description="experts", options=_EXPERTS, value=16),
            "top_k": widgets.IntSlider(description="k", min=1, max=8, value=2),
            "capacity": widgets.SelectionSlider(
                description="capacity", options=list(_CAPACITIES), value="gate's own" if own else "1.25"
            ),
            "skew": widgets.FloatSlider(description="skew", min=0, max=2, step=0.05, value=0.5),
        }
        self.image, self.message = widgets.Image(format="png", layout={"max_width": "100%"}), widgets.HTML()
        panel = widgets.HBox(list(self.controls.values()), layout={"flex_flow": "row wrap"})
        self._box = widgets.VBox([panel, self.image, self.message], layout={"align_items": "flex-start"})
        for control in self.controls.values():
            control.observe(self._redraw, "value")
        self._redraw()

    def _redraw(self, _: object = None) -> None:
        try:
            picture, notes = self._draw(**{name: control.value for name, control in self.controls.items()})
        except Exception as error:  # a widget's traceback goes to a log that nobody sees, and the old picture stays
            picture, notes = b"", [f"No picture: {error}"]
        self.image.value = picture
        self.image.layout.display = None if picture else "none"
        self.message.value = "<br>".join(escape(note, quote=False) for note in notes)

    def _draw(self, gate: str, num_experts: int, top_k: int, capacity: str, skew: float) -> tuple[bytes, list[str]]:
        outcome = route_batch(self._gates[gate], num_experts, top_k, _CAPACITIES[capacity], skew)
        title = (
            f"{gate}, {top_k} of {num_experts} experts: {outcome.drop_rate:.1%} of routes dropped, "
            f"and the busiest expert serves {outcome.served_violation + 1:.2f} times the mean"
        )
        png = BytesIO()
        self._picture.draw(outcome, title).savefig(png, format="png", dpi=90, pil_kwargs={"compress_level": 1})
        return png.getvalue(), outcome.doubts

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        still = {"image/png": b64encode(self.image.value).decode()} if self.image.value else {}
        controls = self._box._repr_mimebundle_(**options) if self._live else {}
        return {**controls, **still, "text/plain": self.message.value or "The load and drops of a gate"}
