"""Clark et al.'s scaling law for routed models (2022), fitted with intervals.

    log L = a·log N + b·log Ê + c·log N·log Ê + d

Logarithms are to base 10, and N counts the active parameters. Ê is the number of experts E, bent so that it is `start`
for a dense model and never passes `limit`:

    1/Ê = 1/(E − 1 + 1/(1/start − 1/limit)) + 1/limit

Given `start` and `limit` the law is linear. So each pair on a grid is solved exactly, and no search can fail to end.
"""

from itertools import product

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.stats import gmean

_GRID = product(np.geomspace(1, 8, 25), np.logspace(0.25, 4, 61))
_BENDS = np.array([(start, limit) for start, limit in _GRID if start < limit])
_NAMES = ("a", "b", "c", "d", "start", "limit")
_DRAWS = 1000


class Law:
    """The least-squares fit to the `loss` of models with `active` parameters and so many `experts`, 1 if dense.

    Intervals hold 95% of the fits to a thousand resamplings of the residuals. Misfit widens them as noise does.
    """

    def __init__(self, active: ArrayLike, experts: ArrayLike, loss: ArrayLike) -> None:
        terms, logs = _terms(active, experts, _BENDS), np.log10(np.asarray(loss, dtype=float))
        if len(logs) <= len(_NAMES) or len(np.unique(active)) < 2 or len(np.unique(experts)) < 2:
            raise ValueError(f"the law needs over {len(_NAMES)} models, of two or more sizes and numbers of experts")
        best = _solve(terms, logs[None])
        fitted = _log_loss(best, active, experts)
        residuals = (logs - fitted[0]) * (len(logs) / (len(logs) - len(_NAMES))) ** 0.5  # a fit shrinks them
        resampled = fitted + np.random.default_rng(0).choice(residuals, (_DRAWS, len(logs)))
        self._fits, self._residuals = np.vstack([best, _solve(terms, resampled)]), residuals

    @property
    def coefficients(self) -> pd.DataFrame:
        return _with_interval(self._fits).set_axis(_NAMES)

    def predict(self, active: ArrayLike, experts: ArrayLike) -> pd.DataFrame:
        """The loss of a new run of each model. Its interval includes that run's own noise."""
        logs = _log_loss(self._fits, active, experts)
        logs[1:] += np.random.default_rng(1).choice(self._residuals, logs[1:].shape)
        return _with_interval(10**logs)


def within_sizes(active: pd.Series, loss: pd.Series) -> pd.Series:
    """`loss` over its size's geometric mean, which takes out any misfit between sizes.

    If all sizes have the same numbers of experts, a `Law` of this has the same b and c, and its a and d mean nothing.
    """
    return loss / loss.groupby(active).transform(gmean)


def _terms(active: ArrayLike, experts: ArrayLike, bends: np.ndarray) -> np.ndarray:
    """What multiplies a, b, c and d: [bends, models, 4]."""
    start, limit = bends.T[..., None]
    bent = -np.log10(1 / (np.asarray(experts) - 1 + 1 / (1 / start - 1 / limit)) + 1 / limit)
    size = np.log10(np.asarray(active, dtype=float))
    return np.stack(np.broadcast_arrays(size, bent, size * bent, 1.0), -1)


def _solve(terms: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """The six coefficients for each row of `logs` [fits, models]."""
    linear = np.linalg.pinv(terms) @ logs.T
    errors = np.stack([np.square(each @ found - logs.T).sum(0) for each, found in zip(terms, linear, strict=True)])
    best = errors.argmin(0)
    return np.hstack([linear[best, :, np.arange(len(logs))], _BENDS[best]])


def _log_loss(fits: np.ndarray, active: ArrayLike, experts: ArrayLike) -> np.ndarray:
    return (_terms(active, experts, fits[:, 4:]) * fits[:, None, :4]).sum(-1)


def _with_interval(values: np.ndarray) -> pd.DataFrame:
    """The first row is the fit's, and the others are the resamplings'."""
    low, high = np.percentile(values[1:], [2.5, 97.5], axis=0)
    return pd.DataFrame({"value": values[0], "low": low, "high": high})
