"""Clocks and memory gauges."""

import ctypes
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from moelab.ops.select import unheard

Call = Callable[[], object]


def laps(call: Call, count: int, device: torch.device) -> list[float]:
    """The milliseconds of each of `count` back-to-back calls."""
    with unheard():
        if device.type == "cpu":
            stamps = [time.perf_counter()]
            for _ in range(count):
                call()
                stamps.append(time.perf_counter())
            return [1e3 * (stop - start) for start, stop in pairwise(stamps)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        events[0].record()
        for event in events[1:]:
            call()
            event.record()
    events[-1].synchronize()
    return [start.elapsed_time(stop) for start, stop in pairwise(events)]


def quantiles(call: Call, seconds: float, device: torch.device) -> np.ndarray:
    """The 10th, 50th and 90th percentile in ms over `seconds` of calls.

    They follow, without a pause, 5/6 as many untimed calls: a GPU slows down once it reaches its power limit.
    """
    count = max(3, round(1e3 * seconds / min(laps(call, 2, device))))
    return np.quantile(laps(call, count + count * 5 // 6, device)[-count:], [0.1, 0.5, 0.9])


def captured(call: Call) -> tuple[Call, Any]:
    """A replay of `call`, which has run before, from a CUDA graph; and the result that each replay fills."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return partial(_replay, graph, call), result


def count_launches(call: Call) -> int:
    """The kernels, fills and copies of `call`, which has run before. A profiler would slow all later launches."""
    graph, count = torch.cuda.CUDAGraph(keep_graph=True), ctypes.c_size_t()
    with torch.cuda.graph(graph):
        call()
    if status := ctypes.CDLL("libcuda.so.1").cuGraphGetNodes(
        ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(count)
    ):
        raise RuntimeError(f"the CUDA driver cannot count a graph's nodes: error {status}")
    return count.value


def _replay(graph: torch.cuda.CUDAGraph, _owner_of_its_inputs: Call) -> None:
    graph.replay()


def read_bandwidth(device: torch.device, mib: int = 2048) -> float:
    """Bytes per ms, from summing so many MiB. It is measured once."""
    return _read_bandwidth(device, mib)


@cache
def _read_bandwidth(device: torch.device, mib: int) -> float:
    buffer = torch.empty(mib * 2**18, device=device).normal_(generator=torch.Generator(device))
    return buffer.nbytes / quantiles(buffer.sum, 0.05, device)[1]


def with_peak(call: Call) -> tuple[Any, float]:
    """The result of `call`, and the most MiB of GPU memory that it held above its inputs."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    return call(), (torch.cuda.max_memory_allocated() - before) / 2**20


def training_memory(
    forward: Callable[[], torch.Tensor], backward: Callable[[torch.Tensor], object]
) -> dict[str, float]:
    """MiB of GPU memory above the inputs: kept for the backward pass without the output, and at the peak."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = forward()
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    backward(y)
    return {"kept_mib": kept / 2**20, "peak_mib": (torch.cuda.max_memory_allocated() - before) / 2**20}
