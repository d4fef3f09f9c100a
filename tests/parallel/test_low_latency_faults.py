"""Real processes that die, come late or disagree. The others raise an error that names them, and never hang."""

import os
import signal
import socket
from functools import cache
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from processes import NCCL, launch, rank_device

from moelab.parallel.low_latency import PeerError, bytes_needed, join

pytestmark = [pytest.mark.xdist_group("low_latency_faults"), pytest.mark.usefixtures("extension_loaded")]
transports = pytest.mark.parametrize("transport", ["collectives", pytest.param("kernels", marks=pytest.mark.gpu)])
SIZE, PATIENCE = bytes_needed(4, 64, 3, 6), 2.0


def outcome(call, *args, **options):
    try:
        call(*args, **options)
    except PeerError as error:
        return error.ranks, str(error)


def there_and_back(buffer, max_tokens=4, between=lambda: None):
    x, ids = torch.randn(3, 64).bfloat16().to(rank_device()), torch.arange(6, device=rank_device()).view(3, 2)
    got, hook = buffer.dispatch(x, ids, max_tokens, 6)
    hook()
    between()
    y, _ = buffer.combine(got.rows, ids, torch.ones(3, 2, device=x.device), got.sources, got.ranges)
    buffer.check()
    assert torch.equal(y, 2 * x)


def working_buffer(transport):
    """One that waits briefly, made after another has paid for everything that is slow the first time."""
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "0" if NCCL else "1"
    for timeout in (100, PATIENCE):
        there_and_back(buffer := join(dist.group.WORLD, SIZE, rank_device(), transport=transport, timeout=timeout))
    return buffer


def die():
    if rank_device().type == "cuda":
        torch.cuda.synchronize()
    os.kill(os.getpid(), signal.SIGKILL)


def misbehave(transport):
    rank, world, found = dist.get_rank(), dist.group.WORLD, {}
    buffer = working_buffer(transport)
    found["sizes"] = outcome(join, world, SIZE + 128 * (rank == 2), rank_device(), transport=transport)
    found["calls"] = outcome(there_and_back, buffer, 3 if rank == 2 else 4)

    buffer, store = working_buffer(transport), world.get_group_store()
    if rank == 1:
        store.wait(["gave up/0", "gave up/2"])
    found["late"] = outcome(there_and_back, buffer)
    store.set(f"gave up/{rank}", "")
    assert found["late"], "even the late rank must not go on as if all were well"
    found["after"] = outcome(there_and_back, buffer)

    with patch.object(socket, "gethostname", lambda: f"node {rank // 2}"):
        there_and_back(buffer := join(world, SIZE, rank_device()))
        found["across nodes"] = buffer.transport.name
        with pytest.raises(RuntimeError, match=r"'kernels' cannot serve: on rank 0, the (host|tensors)"):
            join(world, SIZE, rank_device(), transport="kernels")

    buffer = working_buffer(transport)
    found["dead"] = outcome(there_and_back, buffer, between=die if rank == 1 else lambda: None)
    found["joining"] = outcome(join, world, SIZE, rank_device(), transport=transport, timeout=PATIENCE / 2)
    return found


@cache
def survivors(transport):
    return launch(misbehave, 3, transport, dying=[1])[::2]


@transports
def test_a_killed_rank_is_named(transport):
    for found in survivors(transport):
        assert found["dead"] == ([1], "rank 1 did not arrive within 2 s: dead, or too late")
        assert found["joining"][0] == [1]


@transports
def test_a_late_rank_is_named_and_the_buffer_refuses_further_use(transport):
    for found in survivors(transport):
        assert found["late"] == ([1], "rank 1 did not arrive within 2 s: dead, or too late")
        assert found["after"] == ([1], f"the buffer is unusable, because {found['late'][1]}")


@transports
def test_ranks_that_disagree_name_each_other(transport):
    first, last = survivors(transport)
    for fault in ("sizes", "calls"):
        assert (first[fault][0], last[fault][0]) == ([2], [0, 1])
    assert f"{SIZE + 128} bytes" in first["sizes"][1]


@transports
def test_ranks_on_several_nodes_choose_collectives(transport):
    assert [found["across nodes"] for found in survivors(transport)] == ["collectives"] * 2


def die_in_the_collective():
    buffer = working_buffer("collectives")
    if dist.get_rank() == 1:
        dist.all_to_all_single = lambda *args, **options: die()
    return outcome(there_and_back, buffer)


@pytest.mark.skipif(NCCL, reason="NCCL's watchdog ends a process whose collective has timed out")
def test_a_rank_that_dies_after_the_roll_call_is_named():
    for ranks, message in launch(die_in_the_collective, 3, dying=[1])[::2]:
        assert ranks == [1], message
