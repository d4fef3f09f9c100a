"""The two roofs of a roofline: how fast the device reads its memory, and how fast it multiplies."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch

from moelab.lab.bench import timing
from moelab.lab.bench.records import Row, timed
from moelab.lab.devices import compute_dtype


@dataclass(frozen=True)
class LimitsCase:
    side: int  # of the square matrices
    read_mib: int
    seconds: float


LIMITS = {"smoke": LimitsCase(64, 1, 0.001), "cpu": LimitsCase(1024, 256, 0.1), "gpu": LimitsCase(8192, 2048, 0.6)}


def limit_rows(case: LimitsCase, device: torch.device) -> Iterator[Row]:
    generator, dtype = torch.Generator(device).manual_seed(0), compute_dtype(device)
    left, right = torch.randn(2, case.side, case.side, generator=generator, device=device, dtype=dtype)
    product = timed(partial(torch.mm, left, right.T), case.seconds, device, flops=2 * case.side**3)
    yield product | {"tb_per_s": timing.read_bandwidth(device, case.read_mib) / 1e9}
