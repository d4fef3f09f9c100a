"""What a trace says about the routing. Each function streams it, so memory does not grow with its length."""

from moelab.traces.analysis.colouring import ColouredText, coloured_text
from moelab.traces.analysis.counts import coactivation, load_per_layer
from moelab.traces.analysis.domains import Specialisation, specialisation
from moelab.traces.analysis.settling import Saturation, saturation

__all__ = [
    "ColouredText",
    "Saturation",
    "Specialisation",
    "coactivation",
    "coloured_text",
    "load_per_layer",
    "saturation",
    "specialisation",
]
