"""The low-latency benchmark: dispatch and combine among virtual ranks on one device, against a copy of their rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moelab.kernels.reference.exchange import GROUP, Delivery
from moelab.lab.bench import timing
from moelab.lab.bench.cases import SIZES, token_counts
from moelab.lab.bench.records import Row, checked, timed
from moelab.parallel.low_latency import Buffer, bytes_needed, virtual_ranks

# Ranks, tokens on each, width, experts and top-k. The last is DeepSeek-V3, as in DeepEP's tables.
SHAPES = {"smoke": (2, 4, 128, 8, 2), "cpu": (8, 16, 896, 64, 8), "gpu": (8, 128, 7168, 256, 8)}
_CALLS = 4  # between two readings of the clock
_FP8_TOLERANCE = 0.04  # e4m3 rounds to within 2⁻⁴, and Gaussian values to 2.7% on average
Send = Callable[[], tuple[Any, Callable[[], None]]]


@dataclass(frozen=True)
class LowLatencyCase:
    ranks: int
    tokens: int
    dim: int
    num_experts: int
    top_k: int
    seconds: float


def cases(profile: str, tokens: Iterable[int] | None = None) -> list[LowLatencyCase]:
    """The profile's shape at each of `tokens` a rank; None takes its own count."""
    ranks, own, *sizes = SHAPES[profile]
    counts = token_counts(profile, tokens or [own])
    return [LowLatencyCase(ranks, count, sizes[0], sizes[1], sizes[2], SIZES[profile].seconds / 3) for count in counts]


def low_latency_rows(case: LowLatencyCase, device: torch.device) -> Iterator[Row]:
    """A row for each `operation` and number of `streams`, with the time that all ranks together take.

    `bytes` are those of the delivered rows: routes times the bytes of one, scales included. `copy_ms` is the time of
    one contiguous copy of as many, and `ratio` is `ms` over it. On a GPU both are replayed from CUDA graphs.
    With a stream for each rank, the ranks overlap as real ones do; on one stream they take turns, and so do the
    copies of `copies_ms` and `ratio_to_copies`: one for each rank, of its share of the bytes.
    """
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, case.ranks, case.tokens, generator=generator, device=device)
    x, (logits, ids) = normal(case.dim, dtype=torch.bfloat16), normal(case.num_experts).topk(case.top_k)
    weights, size = logits.softmax(-1), bytes_needed(case.tokens, case.dim, case.ranks, case.num_experts)
    buffers = virtual_ranks(case.ranks, size, device, timeout=10)

    def dispatch(**options: Any) -> list[Send]:
        return [
            partial(each.dispatch, x[each.rank], ids[each.rank], case.tokens, case.num_experts, **options)
            for each in buffers
        ]

    def combine(buffer: Buffer, got: Delivery) -> Send:
        return partial(buffer.combine, got.rows, ids[buffer.rank], weights[buffer.rank], got.sources, got.ranges)

    # By expert, sender and token. The experts return their input, and a token's weights add up to 1.
    delivered = x.flatten(0, 1)[ids.flatten().argsort(stable=True) // case.top_k].float()
    fp8_bytes = case.dim + 4 * -(-case.dim // GROUP)
    operations: dict[str, tuple[list[Send], int, Callable[[Any], Tensor], Tensor, float]] = {
        "dispatch": (dispatch(), 2 * case.dim, _filled_rows, delivered, 1e-12),
        "dispatch, FP8": (dispatch(fp8=True, scales="float32"), fp8_bytes, _filled_rows, delivered, _FP8_TOLERANCE),
        "combine": (list(map(combine, buffers, phased(dispatch()))), 2 * case.dim, Tensor.float, x.flatten(0, 1), 1e-6),
    }
    on_kernels = buffers[0].transport.name == "kernels"
    layouts = [[torch.cuda.Stream(device) for _ in buffers], []] if on_kernels else [[]]
    for operation, (sends, row_bytes, read, expected, tolerance) in operations.items():
        source = torch.randint(256, (ids.numel() * row_bytes,), generator=generator, device=device, dtype=torch.uint8)
        copy_ms, copies_ms = (_copy_ms(source, parts, case.seconds) for parts in (1, case.ranks))
        for streams in layouts:
            call, results = _repeated(partial(phased, sends, streams), on_kernels)
            error = checked(operation, [torch.cat([read(each) for each in results])], [expected.float()], tolerance)
            row = {"operation": operation, "transport": buffers[0].transport.name, "streams": len(streams) or 1}
            row |= {"bytes": source.numel(), "error": error, "copy_ms": copy_ms, "copies_ms": copies_ms}
            times = timed(call, case.seconds, device, calls=_CALLS)
            for buffer in buffers:
                buffer.check()
            yield row | times | {"ratio": times["ms"] / copy_ms, "ratio_to_copies": times["ms"] / copies_ms}
            del call, results


def phased(sends: Sequence[Send], streams: Sequence[torch.cuda.Stream] = ()) -> list[Any]:
    """Every rank's output, after all have sent and then all have received."""
    outputs, hooks = zip(*_together(sends, streams), strict=True)
    _together(hooks, streams)
    return list(outputs)


def _together(calls: Sequence[Callable[[], Any]], streams: Sequence[torch.cuda.Stream]) -> list[Any]:
    if not streams:
        return [call() for call in calls]
    main, results = torch.cuda.current_stream(), []
    for call, stream in zip(calls, streams, strict=True):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(call())
    for stream in streams:
        main.wait_stream(stream)
    return results


def _repeated(call: timing.Call, graph: bool) -> tuple[timing.Call, Any]:
    """`_CALLS` calls in one, which has run; and the result of the last."""

    def repeat() -> object:
        for _ in range(_CALLS - 1):
            call()
        return call()

    if not graph:
        return repeat, repeat()
    call()
    replay, result = timing.captured(repeat)
    replay()
    return replay, result


def _copy_ms(source: Tensor, parts: int, seconds: float) -> float:
    pairs = list(zip(torch.empty_like(source).chunk(parts), source.chunk(parts), strict=True))
    copy, _ = _repeated(lambda: [target.copy_(part) for target, part in pairs], source.is_cuda)
    return timed(copy, seconds, source.device, calls=_CALLS)["ms"]


def _filled_rows(delivery: Delivery) -> Tensor:
    filled = torch.arange(delivery.rows.shape[1], device=delivery.rows.device) < delivery.counts[:, None]
    rows = delivery.rows.view(torch.uint8)[filled].view(delivery.rows.dtype).float()
    if delivery.scales is None:
        return rows
    return rows * delivery.scales[filled].repeat_interleave(GROUP, 1)[:, : rows.shape[1]]
