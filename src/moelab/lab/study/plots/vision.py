"""Colours as colour-blind readers see them."""

import numpy as np
from matplotlib.colors import to_rgb
from matplotlib.typing import ColorType

# On linear RGB, at full severity: Machado, Oliveira and Fernandes 2009.
VISIONS = {
    "normal vision": np.eye(3),
    "protanopia": np.array([[0.1523, 1.0526, -0.2049], [0.1145, 0.7863, 0.0992], [-0.0039, -0.0481, 1.0520]]),
    "deuteranopia": np.array([[0.3673, 0.8606, -0.2280], [0.2801, 0.6725, 0.0474], [-0.0118, 0.0429, 0.9689]]),
    "tritanopia": np.array([[1.2555, -0.0767, -0.1788], [-0.0784, 0.9308, 0.1476], [0.0047, 0.6914, 0.3039]]),
}
_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def _lab(colour: ColorType, vision: str) -> np.ndarray:
    rgb = np.array(to_rgb(colour))
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    xyz = _XYZ @ (VISIONS[vision] @ linear).clip(0, 1) / _XYZ.sum(1)
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz / (3 * (6 / 29) ** 2) + 4 / 29)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def least_difference(first: ColorType, second: ColorType) -> tuple[float, str]:
    """The CIELAB distance of two colours, 100 from black to white, in the vision to which they are most alike."""
    return min((float(np.linalg.norm(_lab(first, vision) - _lab(second, vision))), vision) for vision in VISIONS)
