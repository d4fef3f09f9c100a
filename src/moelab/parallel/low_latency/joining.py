"""Making buffers: one for each process of a group, or several in one process."""

import os
import socket

import torch
import torch.distributed as dist

from moelab.checks import check_choice, check_count, check_number
from moelab.kernels.cuda.exchange import flag_bytes
from moelab.ops.backends import extension_obstacle
from moelab.parallel.low_latency.buffer import Buffer
from moelab.parallel.low_latency.post import Boxes, GroupPost, VirtualPost
from moelab.parallel.low_latency.roll_call import RollCall
from moelab.parallel.low_latency.transports import Collectives, Kernels

TRANSPORTS = ("auto", "kernels", "collectives")
TIMEOUT = 100.0  # seconds


def join(
    group: dist.ProcessGroup, num_bytes: int, device: torch.device, *, transport: str = "auto", timeout: float = TIMEOUT
) -> Buffer:
    """This rank's buffer. All ranks of `group` call this together, and get the same transport.

    Args:
        num_bytes: at least `bytes_needed` for the calls to come. Only the kernels allocate it.
        transport: "kernels", "collectives", or "auto" for the kernels wherever they can serve.
        timeout: the most seconds that any wait for another rank may take.
    """
    device = _checked(num_bytes, device, transport, timeout)
    own = None if transport == "collectives" else extension_obstacle(device)  # before anyone waits: it may compile
    roll_call = RollCall(group, timeout)
    call = f"a buffer of {num_bytes} bytes on {device.type} with transport {transport!r}"
    places = roll_call.meet(call, [socket.gethostname(), device.index])
    if transport != "collectives":
        obstacles = roll_call.meet("choosing the transport", own or _sharing_obstacle(places, group.rank()))
        found = [f"on rank {rank}, {obstacle}" for rank, obstacle in enumerate(obstacles) if obstacle]
        if _uses_kernels(transport, found[0] if found else None):
            return Buffer(_share_memory(group, num_bytes, device, roll_call), num_bytes, device)
    return Buffer(Collectives(GroupPost(group, roll_call)), num_bytes, device)


def virtual_ranks(
    num_ranks: int, num_bytes: int, device: torch.device, *, transport: str = "auto", timeout: float = TIMEOUT
) -> list[Buffer]:
    """The buffers of `num_ranks` ranks on one device. On one stream, all must send before the first hook runs."""
    check_count("num_ranks", num_ranks)
    device, ranks = _checked(num_bytes, device, transport, timeout), range(num_ranks)
    if transport == "collectives" or not _uses_kernels(transport, extension_obstacle(device)):
        boxes: Boxes = {}
        return [Buffer(Collectives(VirtualPost(rank, num_ranks, boxes)), num_bytes, device) for rank in ranks]
    memories = [torch.full((max(num_bytes, 1),), 255, dtype=torch.uint8, device=device) for _ in ranks]  # NaN
    for memory in memories:
        memory[: flag_bytes(num_ranks)] = 0
    addresses = [memory.data_ptr() for memory in memories]
    return [Buffer(Kernels(rank, addresses, num_bytes, device, timeout, memories), num_bytes, device) for rank in ranks]


def _checked(num_bytes: int, device: torch.device, transport: str, timeout: float) -> torch.device:
    """`device` with the index that its tensors have."""
    check_count("the buffer's size", num_bytes, minimum=0)
    check_choice("transport", transport, TRANSPORTS)
    check_number("timeout", timeout, positive=True)
    return torch.empty(0, device=device).device


def _uses_kernels(transport: str, obstacle: str | None) -> bool:
    if obstacle and transport == "kernels":
        raise RuntimeError(f"the transport 'kernels' cannot serve: {obstacle}")
    return not obstacle


def _sharing_obstacle(places: list[list], rank: int) -> str | None:
    """Why this rank cannot map the others' memory, given each rank's host and device index."""
    host, index = places[rank]
    for other, (its_host, its_index) in enumerate(places):
        if its_host != host:
            return f"the host is not that of rank {other}"
        if its_index != index:
            if its_index >= torch.cuda.device_count() or not torch.cuda.can_device_access_peer(index, its_index):
                return f"the GPU has no peer access to that of rank {other}"
        elif other != rank and os.environ.get("TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES") != "1":
            return f"the GPU's index is that of rank {other}, without TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES=1"
    return None


def _share_memory(group: dist.ProcessGroup, num_bytes: int, device: torch.device, roll_call: RollCall) -> Kernels:
    from torch.distributed import _symmetric_memory as symmetric

    flags = flag_bytes(group.size())
    with torch.cuda.device(device):
        # Not `symmetric.empty`, whose pool may hand one rank a block that is already shared and another a new one.
        memory = symmetric._SymmetricMemory.empty_strided_p2p((max(num_bytes, flags),), (1,), torch.uint8, device)
        memory[:flags] = 0
        torch.cuda.synchronize()
        roll_call.meet("sharing memory")
        handle = symmetric.rendezvous(memory, group)
    addresses = [memory.data_ptr()] if group.size() == 1 else list(handle.buffer_ptrs)
    return Kernels(group.rank(), addresses, num_bytes, device, roll_call.timeout, (memory, handle))
