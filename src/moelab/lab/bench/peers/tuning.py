"""Keeping the peers' searches for tiles short."""

from collections.abc import Collection
from functools import partial
from typing import Any

from triton.testing import do_bench


def hasten(tuner: Any) -> None:
    """Have a Triton autotuner time each config for 10 ms, and not for 100."""
    tuner.do_bench = partial(do_bench, warmup=2, rep=10)


def narrow(tuner: Any, **allowed: Collection[int]) -> None:
    """Leave a Triton autotuner those of its configs that have the `allowed` settings, if it has any such."""
    kept = [each for each in tuner.configs if all(each.all_kwargs()[name] in allowed[name] for name in allowed)]
    tuner.configs = kept or tuner.configs
