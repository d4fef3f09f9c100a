"""Keeping the peers' searches for tiles short."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from triton.testing import do_bench

from moelab.lab.bench import timing

_LONG_MS = 5  # `do_bench` would time such a kernel once or twice, after seven calls that it discards


def _time(call: timing.Call, quantiles: Sequence[float]) -> Sequence[float]:
    _, ms = timing.laps(call, 2, torch.device("cuda"))
    return [ms] * len(quantiles) if ms > _LONG_MS else do_bench(call, warmup=2, rep=10, quantiles=quantiles)


def hasten(tuner: Any) -> None:
    """Have a Triton autotuner time each config for about 10 ms, and not for 100."""
    tuner.do_bench = _time


def narrow(tuner: Any, **allowed: Collection[int]) -> None:
    """Leave a Triton autotuner those of its configs that have the `allowed` settings, if it has any such."""
    kept = [each for each in tuner.configs if all(each.all_kwargs()[name] in allowed[name] for name in allowed)]
    tuner.configs = kept or tuner.configs
