"""Which windows of a corpus make a step's batch."""

from typing import NamedTuple

import numpy as np

from moelab.lab.config import Config
from moelab.lab.corpus import Corpus


class DomainWindows(NamedTuple):
    """`windows` [n, L + 1], and the `rows` of each domain."""

    windows: np.ndarray
    rows: list[np.ndarray]


Windows = np.ndarray | DomainWindows


def training_windows(corpus: Corpus, config: Config) -> Windows:
    windows = corpus.windows("train", config.context)
    if not config.single_domain:
        return windows
    return DomainWindows(windows, list(corpus.windows_by_domain("train", config.context).values()))


def draw(source: Windows, config: Config, random: np.random.Generator) -> np.ndarray:
    """A batch [B, L + 1], with replacement. Every window is as likely as any other."""
    if not isinstance(source, DomainWindows):
        return source[random.integers(len(source), size=config.batch)]
    # Evenly spaced points of the corpus name the domains, so each step is as near to its mixture as it can be.
    ends, parts = np.cumsum([len(rows) for rows in source.rows]), config.accumulation
    points = (random.permutation(parts) * ends[-1] + random.integers(ends[-1])) // parts
    domains = np.searchsorted(ends, points, side="right")
    return source.windows[np.concatenate([random.choice(source.rows[each], config.batch // parts) for each in domains])]
