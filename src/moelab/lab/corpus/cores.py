"""Sharing a long preparation among the cores."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from joblib import Parallel, cpu_count, delayed
from tqdm import tqdm

SHARE = 2**25  # the bytes that repay starting a worker

Result = TypeVar("Result")


def spread(
    work: Callable[..., Result], jobs: Iterable[tuple[Any, ...]], size: int, *, threads: bool = False
) -> Iterator[Result]:
    """Yield `work(*job)` for each job, in order. Together the jobs read `size` bytes."""
    workers = max(1, min(cpu_count(), size // SHARE))
    parallel = Parallel(workers, "threading" if threads else "loky", return_as="generator", batch_size=1)
    return parallel(delayed(work)(*job) for job in jobs)


def progress(task: str, size: int | None) -> tqdm:
    """A bar of bytes, which shows only on a terminal and if the task is slow."""
    return tqdm(desc=task, total=size, unit="B", unit_scale=True, delay=2, leave=False, disable=None)
