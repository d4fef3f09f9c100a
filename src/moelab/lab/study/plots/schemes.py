"""Figures of the 8-bit schemes."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from moelab.lab.study.plots.style import intervals, line_looks, new_panels, plain_log_ticks


def scheme_errors(outliers: pd.DataFrame, layers: pd.DataFrame) -> Figure:
    """Errors with a column for each scheme: by the size of an outlier, and by (layer, seed) of trained models."""
    figure, (left, right) = new_panels(2, sharey=True)
    depths = list(layers.index.unique("layer"))
    for index, scheme in enumerate(outliers):
        looks = line_looks(index) | {"label": scheme}
        shift = 0.08 * (index - (outliers.shape[1] - 1) / 2)  # the two FP8 schemes would hide each other
        left.semilogy(np.arange(len(outliers)) + shift, 100 * outliers[scheme].to_numpy(), **looks)
        right.errorbar(np.arange(len(depths)) + shift, *intervals(100 * layers, scheme, depths), **looks)
    left.set(title="Gaussian data with one outlying channel", ylabel="relative L2 error (%)")
    left.set_xlabel("size of the outlier (× the other channels)")
    right.set(title="trained models on held-out text, with 95% intervals over seeds", xlabel="layer")
    for axes, places in ((left, outliers.index), (right, depths)):
        axes.set_xticks(range(len(places)), [f"{place:g}" for place in places])
        plain_log_ticks(axes)
    left.legend()
    return figure
