"""Virtual ranks in one process: the kernels on a GPU, and their twins everywhere."""

from functools import partial
from typing import NamedTuple

import pytest
import torch

from moelab.kernels.reference.exchange import quantize
from moelab.lab.bench import benchmark, low_latency
from moelab.lab.bench.low_latency import phased
from moelab.parallel.low_latency import PeerError, bytes_needed, virtual_ranks

pytestmark = pytest.mark.usefixtures("extension_loaded")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


class Shape(NamedTuple):
    ranks: int
    max_tokens: int
    width: int
    num_experts: int
    top_k: int
    dtype: torch.dtype = BF16


SMALL = Shape(4, 5, 256, 8, 3)
SHAPES = [
    SMALL,
    Shape(1, 1, 1, 1, 1),
    Shape(8, 33, 3592, 16, 2),  # two words of marks, and a row that just exceeds its pieces
    Shape(2, 9, 131, 70, 35, torch.float16),  # rows off 16 bytes; more experts and choices than lanes
    Shape(35, 2, 20, 35, 9, torch.float32),  # more ranks than lanes
    Shape(3, 4, 1025, 6, 16, torch.float32),
    Shape(2, 3, 8, 4, 0),
]
FORMS = {
    "plain": {},
    "compact": {"compact": True},
    "fp8": {"fp8": True, "scales": "float32"},
    "rounded": {"fp8": True, "round_scale": True, "scales": "float32"},
    "ue8m0": {"fp8": True, "round_scale": True, "scales": "ue8m0"},
    "widened": {"fp8": True, "compact": True},
}


@pytest.fixture(params=["collectives", pytest.param("kernels", marks=pytest.mark.gpu)])
def make(request, device):
    return partial(make_ranks, device=device, transport=request.param)


def make_ranks(shape, device, transport, timeout=10):
    size = bytes_needed(shape.max_tokens, shape.width, shape.ranks, shape.num_experts, shape.dtype)
    return virtual_ranks(shape.ranks, size, device, transport=transport, timeout=timeout)


def draw(shape, device, full=False):
    """Each rank's tokens, ids and weights. Ids repeat, and an empty slot's weight is NaN."""
    batches = []
    for rank in range(shape.ranks):
        count = (
            shape.max_tokens if full or rank == 0 else 0 if rank == 1 else int(torch.randint(shape.max_tokens + 1, ()))
        )
        x = (torch.randn(count, shape.width) * 10 ** torch.empty(count, 1).uniform_(-6, 2)).to(shape.dtype)
        ids = torch.randint(-1, shape.num_experts, (count, shape.top_k))
        weights = torch.rand(ids.shape).masked_fill(ids < 0, torch.nan)
        batches.append((x.to(device), ids.to(device), weights.to(device)))
    return batches


def dispatch(buffers, batches, shape, **options):
    sizes = shape.max_tokens, shape.num_experts
    return phased(
        [partial(b.dispatch, x, ids, *sizes, **options) for b, (x, ids, _) in zip(buffers, batches, strict=True)]
    )


def factors(first, count, device):
    """Expert e multiplies by one of these, which loses no bits."""
    experts = torch.arange(first, first + count, device=device)
    return (1 << experts % 3) * (1 - 2 * (experts % 2))


def results_of(got, rank):
    scale = factors(rank * len(got.counts), len(got.counts), got.rows.device).to(got.rows.dtype)
    if got.rows.dim() == 3:
        return got.rows * scale[:, None, None]
    owners = torch.searchsorted(got.counts.cumsum(0), torch.arange(len(got.rows), device=scale.device), right=True)
    return got.rows * scale[owners.clamp(max=len(scale) - 1), None]


def combine(buffers, batches, deliveries):
    return phased(
        [
            partial(buffer.combine, results_of(got, buffer.rank), ids, weights, got.sources, got.ranges)
            for buffer, (_, ids, weights), got in zip(buffers, batches, deliveries, strict=True)
        ]
    )


def same_bits(a, b):
    a, b = (torch.empty(each.shape, dtype=each.dtype).copy_(each).view(-1).view(torch.uint8) for each in (a, b))
    return torch.equal(a, b)


def as_received(x, fp8=False, round_scale=False, scales=None, compact=False):
    """The rows and scales that tokens `x` should become."""
    if not fp8:
        return x.cpu(), None
    values, table = quantize(x.cpu(), round_scale)
    if scales is None:
        return (values.float() * table.repeat_interleave(128, 1)[:, : x.shape[1]]).to(x.dtype), None
    if scales == "ue8m0":
        exponents = (table.log2().round().long() + 127).split(4, 1)
        table = torch.stack([(four << 8 * torch.arange(four.shape[1])).sum(1) for four in exponents], 1).int()
    return values.view(torch.uint8), table


def check_deliveries(deliveries, batches, **options):
    sent, ids = [as_received(x, **options) for x, _, _ in batches], [batch[1].tolist() for batch in batches]
    for rank, got in enumerate(deliveries):
        counts, ranges, sources, start = got.counts.tolist(), got.ranges.tolist(), got.sources.cpu(), 0
        for local, count in enumerate(counts):
            expert, first = rank * len(counts) + local, 0
            tokens = [[t for t, choices in enumerate(each) if expert in choices] for each in ids]
            for sender, some in enumerate(tokens):
                assert divmod(ranges[local][sender], 2**32) == (first, len(some))
                first += len(some)
            assert count == first
            assert sources[local, :count].tolist() == [t for some in tokens for t in some]
            rows = got.rows[local, :count] if got.rows.dim() == 3 else got.rows[start : start + count]
            assert same_bits(rows, torch.cat([each[0][some] for each, some in zip(sent, tokens, strict=True)]))
            if got.scales is not None:
                expected = torch.cat([each[1][some] for each, some in zip(sent, tokens, strict=True)])
                assert got.scales.mT.is_contiguous()
                assert same_bits(got.scales[local, :count], expected)
            start += count


def check_sums(outputs, batches, shape, **options):
    scale = factors(0, shape.num_experts, "cpu")
    for y, (x, ids, weights) in zip(outputs, batches, strict=True):
        x, weights = as_received(x, **options)[0].float(), weights.cpu()
        expected = torch.zeros_like(x)
        for token, choices in enumerate(ids.tolist()):
            for k, expert in enumerate(choices):
                if 0 <= expert < shape.num_experts:
                    expected[token] += weights[token, k] * (x[token] * scale[expert])
        assert same_bits(y, expected.to(shape.dtype))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "-".join(map(str, shape[:5])))
@pytest.mark.usefixtures("poisoned")
def test_rows_arrive_in_order_and_return_as_the_weighted_sum(make, device, shape, form):
    buffers, options = make(shape), FORMS[form]
    for _ in range(2):
        batches = draw(shape, device)
        deliveries = dispatch(buffers, batches, shape, **options)
        check_deliveries(deliveries, batches, **options)
        if "scales" not in options:
            check_sums(combine(buffers, batches, deliveries), batches, shape, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "fp8", "ue8m0", "widened"])
def test_eight_ranks_at_the_size_of_deepseek_v3(device, form):
    shape, options = Shape(8, 128, 7168, 256, 8), FORMS[form]
    buffers, batches = make_ranks(shape, device, "kernels"), draw(shape, device, full=True)
    batches[2][1][:, 0], batches[2][2][:, 0] = 7, 0.5  # a crowded expert
    deliveries = dispatch(buffers, batches, shape, **options)
    check_deliveries(deliveries, batches, **options)
    if "scales" not in options:
        check_sums(combine(buffers, batches, deliveries), batches, shape, **options)


@pytest.mark.parametrize("round_scale", [False, True])
def test_fp8_has_a_scale_for_each_128_channels(round_scale):
    x = torch.randn(6, 300).to(BF16)
    x[0], x[1, 128:256] = 0, 448
    values, scales = quantize(x, round_scale)
    least = torch.stack([part.double().abs().amax(1).clamp(min=1e-4) for part in x.split(128, 1)], 1) / 448
    torch.testing.assert_close(scales.double(), 2 ** least.log2().ceil() if round_scale else least, rtol=1e-6, atol=0)
    spread = scales.repeat_interleave(128, 1)[:, :300]
    assert ((values.float() * spread - x).abs() <= x.float().abs() / 16 + spread / 1000).all()


@pytest.mark.parametrize("form", ["fp8", "rounded"])
def test_what_is_not_finite_spoils_only_its_own_group(make, device, form):
    batches = draw(SMALL, device, full=True)
    (x, ids, _), buffers = batches[0], make(SMALL)
    x[0, 3], x[1, 200], ids[:2] = torch.nan, -torch.inf, 0
    deliveries = dispatch(buffers, batches, SMALL, **FORMS[form])
    check_deliveries(deliveries, batches, **FORMS[form])
    spoiled = torch.eye(2, dtype=torch.bool, device=device)
    assert torch.equal(deliveries[0].scales[0, :2].isnan(), spoiled)
    assert torch.equal(deliveries[0].rows[0, :2].float().isnan(), spoiled.repeat_interleave(128, 1))


def test_strided_and_misaligned_tensors_serve(make, device):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)

    buffers, batches = make(SMALL), draw(SMALL, device)
    odd = [(shifted(x), ids.T.contiguous().T, weights.T.contiguous().T) for x, ids, weights in batches]
    deliveries, outs = dispatch(buffers, odd, SMALL), [shifted(x) for x, _, _ in batches]
    check_deliveries(deliveries, batches)
    sends = [
        partial(buffer.combine, shifted(results_of(got, buffer.rank)), *batch[1:], got.sources, got.ranges, out=out)
        for buffer, batch, got, out in zip(buffers, odd, deliveries, outs, strict=True)
    ]
    assert all(y is out for y, out in zip(phased(sends), outs, strict=True))
    check_sums(outs, batches, SMALL)


def test_a_rank_may_run_a_round_ahead_and_calls_may_change_size(make, device):
    shapes = [SMALL, SMALL._replace(max_tokens=3, width=40, num_experts=4), SMALL]
    buffers, rounds = make(SMALL), [draw(shape, device) for shape in shapes]
    totals, got = torch.zeros(4, 2, dtype=torch.int32, device=device), [[] for _ in shapes]
    for shape, batches, deliveries in zip(shapes, rounds, got, strict=True):
        for buffer, (x, ids, _) in zip(buffers, batches, strict=True):  # each runs its last hook, and sends at once
            kept = totals[buffer.rank] if shape is SMALL else None
            deliveries.append(buffer.dispatch(x, ids, shape.max_tokens, shape.num_experts, totals=kept)[0])
    for buffer in buffers:
        buffer.check()
    for batches, deliveries in zip(rounds, got, strict=True):
        check_deliveries(deliveries, batches)
    assert torch.equal(totals, torch.stack([a.counts + b.counts for a, b in zip(got[0], got[2], strict=True)]))


@pytest.mark.gpu
def test_a_graph_of_an_odd_number_of_calls_replays_between_eager_ones(device):
    buffers, batches = make_ranks(SMALL, device, "kernels"), draw(SMALL, device, full=True)

    def three_calls():
        narrow, plain = dispatch(buffers, batches, SMALL, **FORMS["fp8"]), dispatch(buffers, batches, SMALL)
        return narrow, combine(buffers, batches, plain)

    three_calls()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        narrow, outputs = three_calls()
    for turn in range(5):
        for batch, fresh in zip(batches, draw(SMALL, device, full=True), strict=True):
            for old, new in zip(batch, fresh, strict=True):
                old.copy_(new)
        graph.replay()
        check_deliveries(narrow, batches, **FORMS["fp8"])
        check_sums(outputs, batches, SMALL)
        if turn == 2:
            check_deliveries(dispatch(buffers, batches, SMALL), batches)


@pytest.mark.gpu
def test_ranks_on_streams_of_their_own_keep_in_step_by_their_flags_alone(device):
    shape = Shape(4, 32, 2048, 16, 4)
    buffers, streams = make_ranks(shape, device, "kernels"), [torch.cuda.Stream() for _ in range(4)]
    rounds = [draw(shape, device, full=True) for _ in range(12)]

    def run(in_step):
        """Sends are queued before receives, since streams may share a queue. One rank in turn is held back."""

        def on_streams(calls):
            results = []
            for stream, call in zip(streams, calls, strict=True):
                with torch.cuda.stream(stream):
                    results.append(call())
            if in_step:
                torch.cuda.synchronize()
            return results

        def back(buffer, batch, got):
            return buffer.combine(results_of(got, buffer.rank), *batch[1:], got.sources, got.ranges)

        outputs = []
        for turn, batches in enumerate(rounds):
            with torch.cuda.stream(streams[turn % 4]):
                torch.cuda._sleep(10**7)
            sends = [partial(b.dispatch, *batch[:2], 32, 16) for b, batch in zip(buffers, batches, strict=True)]
            deliveries, hooks = zip(*on_streams(sends), strict=True)
            on_streams(hooks)
            sends = [partial(back, *each) for each in zip(buffers, batches, deliveries, strict=True)]
            sums, hooks = zip(*on_streams(sends), strict=True)
            on_streams(hooks)
            outputs.append(sums)
        return outputs

    torch.cuda.synchronize()
    run(in_step=True)  # loads the kernels and fills the allocator
    rounds.reverse()
    outputs = run(in_step=False)
    for buffer in buffers:
        buffer.check()
    for sums, batches in zip(outputs, rounds, strict=True):
        check_sums(sums, batches, shape)


@pytest.mark.gpu
def test_a_hook_that_is_called_on_another_stream_follows_its_send(make, device):
    shape, side = SMALL._replace(ranks=1), torch.cuda.Stream()
    (buffer,), rounds = make(shape), [draw(shape, device) for _ in range(3)]
    torch.cuda.synchronize()
    for batches in rounds:  # the first loads the kernels, which makes the streams wait
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            got, hook = buffer.dispatch(*batches[0][:2], shape.max_tokens, shape.num_experts)
        hook()
        check_deliveries([got], batches)


@pytest.mark.gpu
def test_the_count_of_rounds_wraps_around(device):
    buffers = make_ranks(SMALL, device, "kernels")
    for buffer in buffers:
        buffer.transport._link[1][0] = -4
    for _ in range(4):
        batches = draw(SMALL, device)
        check_sums(combine(buffers, batches, dispatch(buffers, batches, SMALL)), batches, SMALL)


@pytest.mark.parametrize("phase", ["dispatch", "combine"])
def test_silent_ranks_are_named_and_nothing_passes_as_a_result(make, device, phase):
    buffers, batches = make(SMALL, timeout=0.05), draw(SMALL, device, full=True)
    deliveries = dispatch(buffers, batches, SMALL)
    waited = torch.zeros(4, dtype=torch.int64, device=device)

    def send(rank):
        (x, ids, weights), got = batches[rank], deliveries[rank]
        if phase == "dispatch":
            return buffers[rank].dispatch(x, ids, SMALL.max_tokens, SMALL.num_experts, waited=waited)
        return buffers[rank].combine(got.rows, ids, weights, got.sources, got.ranges, waited=waited)

    sent = [send(rank)[0] for rank in (0, 2)]
    with pytest.raises(PeerError, match="ranks 1, 3 did not arrive") as caught:
        buffers[0].check()
    assert caught.value.ranks == [1, 3]
    assert sent[0].counts.tolist() == [-1, -1] if phase == "dispatch" else sent[0].isnan().all()
    if buffers[0].transport.name == "kernels":
        assert (waited >= 0.05e9).tolist() == [False, True, False, True]
    with pytest.raises(PeerError, match="unusable, because ranks 1, 3"):
        send(0)


@pytest.mark.gpu
def test_a_failure_in_a_graph_is_raised_by_the_next_call_and_stops_later_replays(device):
    shape = SMALL._replace(ranks=2)
    buffers, batches = make_ranks(shape, device, "kernels", timeout=0.05), draw(shape, device, full=True)
    combine(buffers, batches, dispatch(buffers, batches, shape))
    (x, ids, weights), waited = batches[0], torch.zeros(2, dtype=torch.int64, device=device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got, _ = buffers[0].dispatch(x, ids, 5, 8, waited=waited)
        y, hook = buffers[0].combine(got.rows, ids, weights, got.sources, got.ranges, waited=waited)
        hook()
    graph.replay()
    first = waited.clone()
    graph.replay()
    assert torch.equal(waited, first)
    assert y.isnan().all()
    with pytest.raises(PeerError, match=r"rank 1 did not arrive within 0\.05 s"):
        buffers[0].dispatch(x, ids, 5, 8)


def test_a_rank_that_makes_another_call_is_named(make, device):
    buffers = make(SMALL)
    for buffer, (x, ids, _) in zip(buffers, draw(SMALL, device), strict=True):
        buffer.dispatch(x, ids, SMALL.max_tokens, SMALL.num_experts, fp8=buffer.rank == 2)
    with pytest.raises(PeerError, match="rank 2 made another call than rank 0"):
        buffers[0].check()


def test_bad_arguments_are_refused_and_cost_no_round(make, device):
    buffers, batches = make(SMALL), draw(SMALL, device)
    (x, ids, weights), got = batches[0], dispatch(buffers, batches, SMALL)[0]
    there = partial(buffers[0].dispatch, x=x, ids=ids, max_tokens=5, num_experts=8)
    back = partial(buffers[0].combine, x=got.rows, ids=ids, weights=weights, sources=got.sources, ranges=got.ranges)
    for call, change, error, message in [
        (there, {"max_tokens": 4}, ValueError, "has 5 tokens, but at most 4"),
        (there, {"max_tokens": 6}, ValueError, "too small: 6 tokens of width 256"),
        (there, {"num_experts": 6}, ValueError, "4 ranks cannot share 6 experts"),
        (there, {"x": x.double()}, TypeError, "got torch.float64"),
        (there, {"x": x[:, :0]}, ValueError, "width must be at least 1"),
        (there, {"x": x.to("meta")}, ValueError, "x is on meta"),
        (there, {"ids": ids[:4]}, ValueError, r"ids must be \[5, K\], got \[4, 3\]"),
        (there, {"fp8": True, "scales": "ue8m0"}, ValueError, "need round_scale"),
        (there, {"totals": got.counts[:1]}, ValueError, r"statistics must be \[2\]"),
        (back, {"x": got.rows[:, :7]}, ValueError, r"x must be \[2, 20, H\]"),
        (back, {"x": got.rows.float()}, ValueError, "too small"),
        (back, {"weights": weights.half()}, TypeError, "weights must be torch.float32"),
        (back, {"ranges": got.ranges[:, :2]}, ValueError, r"ranges must be \[L, 4\]"),
        (back, {"out": x.T.contiguous().T}, ValueError, "out must be contiguous"),
    ]:
        with pytest.raises(error, match=message):
            call(**change)
    check_deliveries(dispatch(buffers, batches, SMALL), batches)


def test_the_kernels_are_refused_on_a_cpu():
    with pytest.raises(RuntimeError, match="'kernels' cannot serve: the tensors are on cpu"):
        make_ranks(SMALL, torch.device("cpu"), "kernels")


def test_the_benchmark_counts_the_delivered_bytes(device):
    rows = benchmark(low_latency.cases("smoke"), low_latency.low_latency_rows, device=device, progress=False)["rows"]
    routes = 2 * 4 * 2
    expected = {"dispatch": routes * 256, "dispatch, FP8": routes * 132, "combine": routes * 256}
    assert {row["operation"]: row["bytes"] for row in rows} == expected
    assert all(row["ratio"] == row["ms"] / row["copy_ms"] for row in rows)
    assert all(row["ratio_to_copies"] == row["ms"] / row["copies_ms"] for row in rows)
