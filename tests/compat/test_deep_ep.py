"""DeepEP's `Buffer` over real processes. Each world starts once, and its ranks run every case."""

import gc
import inspect
import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from processes import NCCL, launch, rank_device

from moelab.compat import deep_ep
from moelab.compat.deep_ep import Buffer
from moelab.parallel.low_latency import PeerError, bytes_needed

pytestmark = pytest.mark.usefixtures("extension_loaded")
BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
M, H, E, K = 6, 512, 8, 3
LOW_LATENCY, NORMAL = {}, {}


def case(table):
    return lambda function: table.setdefault(function.__name__, function)


def make(transport, sizes=(M, H, E), **options):
    size = Buffer.get_low_latency_rdma_size_hint(*sizes[:2], dist.get_world_size(), sizes[2])
    return Buffer(dist.group.WORLD, 0, size, True, sizes[2] // dist.get_world_size(), transport=transport, **options)


def batches(seed, counts=None, sizes=(M, H, E), top_k=K):
    """Every rank's tokens, ids and weights, on this rank's device. A tenth of the slots are empty."""
    generator, found = torch.Generator().manual_seed(seed), []
    for count in (counts or [sizes[0]] * 4)[: dist.get_world_size()]:
        uniform = partial(torch.rand, count, generator=generator)
        weights, ids = uniform(sizes[2]).topk(top_k)
        batch = (uniform(sizes[1]) - 0.5).to(BF16), ids.masked_fill(uniform(top_k) < 0.1, -1), weights
        found.append([part.to(rank_device()) for part in batch])
    return found


def local_experts(num_experts=E):
    each = num_experts // dist.get_world_size()
    return range(dist.get_rank() * each, (dist.get_rank() + 1) * each)


def received(everyone, counts, handle):
    """For each local expert, its number and the tokens that it should hold, once counts and handle agree with them."""
    sources, ranges, *_, num_experts = handle
    for local, expert in enumerate(local_experts(num_experts)):
        tokens = [(ids == expert).any(1).nonzero()[:, 0] for _, ids, _ in everyone]
        sizes = [len(some) for some in tokens]
        assert counts[local] == sum(sizes)
        assert ranges[local].tolist() == [sum(sizes[:sender]) << 32 | size for sender, size in enumerate(sizes)]
        assert torch.equal(sources[local, : sum(sizes)].long(), torch.cat(tokens))
        yield local, torch.cat([x[some] for (x, _, _), some in zip(everyone, tokens, strict=True)])


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def run_experts(rows, num_experts=E):
    """Expert e multiplies by 2^(e mod 4), in place."""
    experts = local_experts(num_experts)
    return rows.mul_(1 << torch.arange(experts.start, experts.stop, device=rows.device)[:, None, None] % 4)


def check_combined(y, x, ids, weights):
    factors = torch.where(ids >= 0, weights.double() * 2.0 ** (ids % 4), 0).sum(1, keepdim=True)
    assert (y.shape, y.dtype) == (x.shape, BF16)
    assert ((y.double() - factors * x).abs() <= (factors * x).abs() * 2**-8 * 1.001).all()  # one rounding


@case(LOW_LATENCY)
def ten_rounds_at_width_7168_on_one_buffer(transport):
    sizes, size = (64, 7168, 64), dist.get_world_size()
    buffer, totals = make(transport, sizes), torch.zeros(64 // size, dtype=torch.int32, device=rank_device())
    assert buffer.transport == transport
    routes = 0
    for turn in range(10):
        everyone = batches(turn, sizes=sizes, top_k=4)
        x, ids, weights = everyone[buffer.rank]
        (values, scales), counts, handle, _, _ = buffer.low_latency_dispatch(x, ids, 64, 64)
        assert (values.dtype, scales.shape, scales.stride(1)) == (FP8, (64 // size, size * 64, 56), 1)
        for local, tokens in received(everyone, counts, handle):
            groups, own = tokens.float().unflatten(1, (56, 128)), scales[local, : len(tokens)]
            torch.testing.assert_close(own, groups.abs().amax(2) / 448, rtol=1e-6, atol=0)
            assert relative_error(values[local, : len(tokens)].float().view_as(groups) * own[..., None], groups) < 0.04

        rows, counts, handle, _, hook = buffer.low_latency_dispatch(x, ids, 64, 64, totals, use_fp8=False)
        assert (rows.shape, counts.dtype, handle[2:], hook) == ((64 // size, size * 64, 7168), torch.int32, sizes, None)
        for local, tokens in received(everyone, counts, handle):
            assert torch.equal(rows[local, : len(tokens)].view(torch.int16), tokens.view(torch.int16))
        run_experts(rows[:, : int(counts.max())], 64)
        check_combined(buffer.low_latency_combine(rows, ids, weights, handle)[0], x, ids, weights)
        routes += sum(int((ids >= 0).sum()) for _, ids, _ in everyone)
    dist.all_reduce(totals)
    assert totals.sum() == routes


@case(LOW_LATENCY)
def ue8m0_packs_four_exponents(transport):
    buffer, everyone = make(transport), batches(0)
    (values, scales), counts, handle, _, _ = buffer.low_latency_dispatch(
        *everyone[buffer.rank][:2], M, E, round_scale=True, use_ue8m0=True
    )
    assert (scales.dtype, scales.shape[2]) == (torch.int32, H // 512)
    for local, tokens in received(everyone, counts, handle):
        powers = 2.0 ** ((scales[local, : len(tokens)] >> torch.arange(0, 32, 8, device=rank_device()) & 255) - 127)
        assert relative_error(values[local, : len(tokens)].float() * powers.repeat_interleave(128, 1), tokens) < 0.04


@case(LOW_LATENCY)
def two_batches_overlap_through_hooks_with_zero_copy(transport):
    buffer, both, sent = make(transport), [batches(1, [M, 0, 1, 4]), batches(2, [0, M, 2, 0])], []
    for everyone in both:
        x, ids, _ = everyone[buffer.rank]
        sent.append(buffer.low_latency_dispatch(scratch := x.clone(), ids, M, E, use_fp8=False, return_recv_hook=True))
        scratch.zero_()  # it has been sent
        sent[-1][-1]()
    outs = [torch.full_like(everyone[buffer.rank][0], torch.nan) for everyone in both]
    for everyone, (rows, _, handle, _, _), out in zip(both, sent, outs, strict=True):
        run_experts(buffer.get_next_low_latency_combine_buffer(handle).copy_(rows))
        options = {"zero_copy": True, "return_recv_hook": True, "out": out}
        y, _, hook = buffer.low_latency_combine(rows, *everyone[buffer.rank][1:], handle, **options)
        assert y is out
    hook()  # the second combine has run the first one's
    hook()
    for everyone, out in zip(both, outs, strict=True):
        check_combined(out, *everyone[buffer.rank])


@case(LOW_LATENCY)
def ranks_that_dawdle_in_turn_lose_nothing_and_are_timed(transport):
    buffer, rounds, results = make(transport), [batches(seed) for seed in range(8)], []
    for turn, everyone in enumerate(rounds):
        x, ids, weights = everyone[buffer.rank]
        rows, _, handle, _, hook = buffer.low_latency_dispatch(x, ids, M, E, use_fp8=False, return_recv_hook=True)
        time.sleep(0.02 * (turn % buffer.group_size == buffer.rank))
        hook()
        results.append(buffer.low_latency_combine(run_experts(rows), ids, weights, handle)[0])
    for everyone, y in zip(rounds, results, strict=True):
        check_combined(y, *everyone[buffer.rank])
    waited = torch.zeros(buffer.group_size, dtype=torch.int64, device=rank_device())
    dist.barrier()
    time.sleep(0.5 * (buffer.rank == 1))
    buffer.low_latency_dispatch(x, ids, M, E, dispatch_wait_recv_cost_stats=waited)
    assert buffer.rank == 1 or waited[1] > waited[buffer.rank]


@case(LOW_LATENCY)
def an_event_orders_another_stream(transport):
    buffer, everyone = make(transport), batches(3)
    x, ids, weights = everyone[buffer.rank]
    rows, _, handle, event, _ = buffer.low_latency_dispatch(x, ids, M, E, use_fp8=False, async_finish=True)
    event.current_stream_wait()
    run_experts(rows)
    time.sleep(0.1 * buffer.rank)
    y, event, _ = buffer.low_latency_combine(rows, ids, weights, handle, async_finish=True)
    with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
        with event:
            pass
        check_combined(y, x, ids, weights)


@case(LOW_LATENCY)
def a_hook_may_leave_inference_mode_and_the_timeout_may_be_endless(transport):
    buffer, (x, ids, weights) = make(transport, timeout=1e18), batches(7)[dist.get_rank()]
    with torch.inference_mode():
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, M, E, use_fp8=False)
        y, _, hook = buffer.low_latency_combine(run_experts(rows), ids, weights, handle, return_recv_hook=True)
    hook()
    check_combined(y, x, ids, weights)


@case(LOW_LATENCY)
def bad_calls_are_refused_and_leave_the_buffer_usable(transport):
    buffer, everyone = make(transport, explicitly_destroy=True), batches(4)
    x, ids, weights = everyone[buffer.rank]
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, M, E, use_fp8=False)
    there, back = partial(buffer.low_latency_dispatch, x, ids), partial(buffer.low_latency_combine, rows, ids, weights)
    for call, error, message in [
        (partial(there, M - 1, E), ValueError, "has 6 tokens, but at most 5"),
        (partial(there, M + 1, E), ValueError, r"too small: 7 tokens of width 512 and 8 experts need num_rdma_bytes="),
        (partial(there, M, E - 1), ValueError, "ranks cannot share 7 experts"),
        (partial(there, M, E, async_finish=True, return_recv_hook=True), ValueError, "exclude each other"),
        (partial(buffer.low_latency_dispatch, x.float(), ids, M, E), TypeError, "x must be torch.bfloat16"),
        (partial(back, handle, use_logfmt=True), NotImplementedError, "use_logfmt"),
        (partial(back, handle, zero_copy=True), ValueError, "get_next_low_latency_combine_buffer"),
        (partial(back, handle[:4]), TypeError, "5-tuple"),
        (partial(make, transport, enable_shrink=True), NotImplementedError, "enable_shrink"),
        (partial(Buffer, None, comm=object()), TypeError, "MPI"),
    ]:
        with pytest.raises(error, match=message):
            call()
    buffer.clean_low_latency_buffer(M, H, E)
    run_experts(rows)
    check_combined(back(handle)[0], x, ids, weights)
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        there(M, E)


@case(LOW_LATENCY)
def it_gives_the_bits_of_the_other_transport_and_replays_from_a_graph(transport):
    buffer, plain, (x, ids, weights) = make(transport), make("collectives"), batches(0)[dist.get_rank()]

    def three_calls(buffer):
        (values, scales), counts, _, _, _ = buffer.low_latency_dispatch(x, ids, M, E)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, M, E, use_fp8=False)
        filled = torch.arange(rows.shape[1], device=x.device)[:, None] < counts[:, None, None]
        y = buffer.low_latency_combine(run_experts(rows), ids, weights, handle)[0]
        return y, values.view(torch.uint8).where(filled, 0), scales.where(filled, 0), handle[1]

    three_calls(buffer)
    gc.collect()  # freeing an earlier case's symmetric memory would spoil the capture
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = three_calls(buffer)
    for seed in range(1, 5):
        for old, new in zip((x, ids, weights), batches(seed)[buffer.rank], strict=True):
            old.copy_(new)
        graph.replay()
        buffer.check()
        check_combined(replayed[0], x, ids, weights)
        assert all(map(torch.equal, replayed, three_calls(plain)))


def normal_dispatch(buffer, x, ids, weights, **options):
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(ids, E, async_finish=True)
    layout = None, per_rank, per_node, in_rank, per_expert
    config = Buffer.get_dispatch_config(buffer.group_size)
    return buffer.dispatch(x, *layout, ids, weights, config=config, previous_event=event, **options)


def is_local(ids):
    return (ids >= local_experts().start) & (ids < local_experts().stop)


@case(NORMAL)
def the_layout_counts_tokens_and_routes(_):
    buffer, size = Buffer(dist.group.WORLD), dist.get_world_size()
    ids = torch.tensor([[0, 1, 0], [7, -1, 0], [-1, -1, -1]], device=rank_device())
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, E)
    assert (per_rank.dtype, per_expert.dtype, per_node) == (torch.int32, torch.int32, None)
    assert per_rank.tolist() == [2, *[0] * (size - 2), 1]
    assert per_expert.tolist() == [3, 1, 0, 0, 0, 0, 0, 1]
    assert in_rank.nonzero().tolist() == [[0, 0], [1, 0], [1, size - 1]]
    with pytest.raises(RuntimeError, match="without low_latency_mode"):
        buffer.low_latency_dispatch(torch.zeros(3, H, dtype=BF16, device=ids.device), ids, M, E)


@case(NORMAL)
def a_token_crosses_once_and_returns_as_a_plain_sum(_):
    buffer, everyone = Buffer(dist.group.WORLD, 1 << 20), batches(5, [40, 0, 3, 17])
    x, ids, weights = everyone[buffer.rank]
    all_x, all_ids, all_weights = map(torch.cat, zip(*everyone, strict=True))
    rows, local, got_weights, counts, handle, _ = normal_dispatch(buffer, x, ids, weights, expert_alignment=4)
    own, mine = is_local(all_ids), is_local(all_ids).any(1)
    assert torch.equal(rows, all_x[mine])
    assert torch.equal(local, torch.where(own, all_ids - local_experts().start, -1)[mine])
    assert torch.equal(got_weights, (all_weights * own)[mine])
    assert counts == [(int((all_ids == expert).sum()) + 3) // 4 * 4 for expert in local_experts()]

    again, *nothing, _ = buffer.dispatch(-x, handle)
    assert torch.equal(again, -rows)
    assert nothing == [None] * 4
    visits = sum((ids // (E // buffer.group_size) == rank).any(1) for rank in range(buffer.group_size))[:, None]
    for bias, extra in [(None, 0), (x, 1), ((x, 2 * x), 3)]:
        y, summed, _ = buffer.combine(rows, handle, got_weights, bias, deep_ep.Config(24, 8, 256))
        assert torch.equal(y, (x.float() * (visits + extra)).to(BF16))
        assert torch.equal(summed, weights * (ids >= 0))


@case(NORMAL)
def fp8_pairs_are_padded_to_the_worst_case(_):
    buffer, everyone = Buffer(dist.group.WORLD), batches(6)
    x, ids, weights = everyone[buffer.rank]
    all_x, all_ids, _ = map(torch.cat, zip(*everyone, strict=True))
    expected, pair = all_x[is_local(all_ids).any(1)], (x.to(FP8), x[:, :4].float().T.contiguous().T)
    (values, scales), local, _, counts, handle, _ = normal_dispatch(buffer, pair, ids, weights, num_worst_tokens=30)
    assert (values.shape, values.dtype, counts) == ((30, H), FP8, [])
    assert torch.equal(values[: len(expected)].float(), expected.to(FP8).float())
    assert torch.equal(scales[: len(expected)], expected[:, :4].float())
    assert (local >= 0).any(1).tolist() == [row < len(expected) for row in range(30)]
    y, nothing, _ = buffer.combine(torch.ones(30, 2, dtype=BF16, device=x.device), handle)
    assert (y[:, 0].tolist(), nothing) == (buffer.get_dispatch_layout(ids, E)[3].sum(1).tolist(), None)
    with pytest.raises(ValueError, match=f"received {len(expected)} tokens, but has room for 1"):
        normal_dispatch(buffer, x, ids, weights, num_worst_tokens=1)


@case(NORMAL)
def ranks_that_mix_up_their_handles_name_each_other(_):
    for method in ("dispatch", "combine"):
        buffer, trips = Buffer(dist.group.WORLD), []
        for count in (1, 2):
            x, ids, weights = batches(0, [count] * 4, top_k=E)[buffer.rank]
            rows, *_, handle, _ = normal_dispatch(buffer, x, torch.arange(E).to(ids).expand_as(ids), weights)
            trips.append((x if method == "dispatch" else rows, handle))
        with pytest.raises(PeerError, match="used another handle") as caught:
            getattr(buffer, method)(*trips[buffer.rank == 0])
        assert caught.value.ranks == ([0] if buffer.rank else list(range(1, buffer.group_size)))


def run_cases(transport):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "0" if NCCL else "1"
    passed = []
    for name in names(transport):
        (LOW_LATENCY | NORMAL)[name](transport)
        passed.append(name)
    return passed


def names(transport):
    return list(LOW_LATENCY) if transport == "kernels" else [*(n for n in LOW_LATENCY if "graph" not in n), *NORMAL]


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("transport", ["collectives", pytest.param("kernels", marks=pytest.mark.gpu)])
def test_every_case_holds_on_every_rank(transport, size):
    assert launch(run_cases, size, transport) == [names(transport)] * size


def test_the_size_hint_is_deepep_s_and_holds_our_layout_twice():
    hint = Buffer.get_low_latency_rdma_size_hint
    assert hint(64, 7168, 2, 64) == hint(64, 7168, 64, 64) == 238_551_680
    assert round(hint(128, 7168, 8, 256) / 1e9, 1) == 1.9
    for sizes in [(1, 1, 1, 1), (128, 2048, 256, 256), (3, 50, 4, 4), (1, 8192, 8, 8)]:
        assert hint(*sizes) >= 2 * bytes_needed(*sizes)


SIGNATURES = {
    "__init__": "group num_nvl_bytes=0 num_rdma_bytes=0 low_latency_mode=False num_qps_per_rank=24 "
    "allow_nvlink_for_low_latency_mode=True allow_mnnvl=False explicitly_destroy=False enable_shrink=False comm=None",
    "low_latency_dispatch": "x topk_idx num_max_dispatch_tokens_per_rank num_experts "
    "cumulative_local_expert_recv_stats=None dispatch_wait_recv_cost_stats=None use_fp8=True round_scale=False "
    "use_ue8m0=False async_finish=False return_recv_hook=False",
    "low_latency_combine": "x topk_idx topk_weights handle use_logfmt=False zero_copy=False async_finish=False "
    "return_recv_hook=False out=None combine_wait_recv_cost_stats=None",
    "get_dispatch_layout": "topk_idx num_experts previous_event=None async_finish=False allocate_on_comm_stream=False",
    "dispatch": "x handle=None num_tokens_per_rank=None num_tokens_per_rdma_rank=None is_token_in_rank=None "
    "num_tokens_per_expert=None topk_idx=None topk_weights=None expert_alignment=1 num_worst_tokens=0 config=None "
    "previous_event=None async_finish=False allocate_on_comm_stream=False",
    "combine": "x handle topk_weights=None bias=None config=None previous_event=None async_finish=False "
    "allocate_on_comm_stream=False",
}


@pytest.mark.parametrize("method", SIGNATURES)
def test_the_positional_arguments_are_deepep_s(method):
    _, *parameters = inspect.signature(getattr(Buffer, method)).parameters.values()
    found = [str(each.replace(annotation=each.empty)) for each in parameters if each.kind != each.KEYWORD_ONLY]
    assert found == SIGNATURES[method].split()


def test_megatrons_import():
    from moelab.compat.deep_ep.utils import EventHandle, EventOverlap

    assert (EventHandle, EventOverlap) == (deep_ep.EventHandle, deep_ep.EventOverlap)
