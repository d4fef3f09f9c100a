"""A progress bar for jobs of which some are saved already."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

Result = TypeVar("Result")
_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed} gone, {remaining} left]"


def counted(results: Iterable[Result], work: Sequence[int], unit: str, shown: bool = True) -> Iterator[Result]:
    """Pass on `results`, and show the time left by the `work` that each takes. A saved one takes none."""
    saved = done = work.count(0)

    def text() -> str:
        return f"{done}/{len(work)} {unit}, {saved} reused"

    # Without smoothing, since jobs that run side by side end in bursts.
    with tqdm(desc=text(), total=sum(work), bar_format=_FORMAT, smoothing=0, disable=not (shown and any(work))) as bar:
        for result, amount in zip(results, work, strict=True):
            yield result
            if amount:
                done += 1
                bar.set_description_str(text(), refresh=False)
                bar.update(amount)
