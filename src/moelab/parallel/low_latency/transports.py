"""The two transports. Each sends, and returns the function that receives. Arguments are checked and contiguous."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moelab.kernels.cuda import exchange as extension
from moelab.kernels.reference import exchange as reference
from moelab.kernels.reference.exchange import Delivery
from moelab.parallel.low_latency.post import Post
from moelab.parallel.low_latency.roll_call import PeerError, missing, named

Hook = Callable[[], None]


class Call(NamedTuple):
    """What all ranks must agree on in a round."""

    name: str
    max_tokens: int
    width: int
    num_experts: int
    dtype: torch.dtype
    fp8: bool = False
    round_scale: bool = False
    compact_rows: int | None = None


class Kernels:
    """The extension's kernels, on the current stream.

    Args:
        addresses: of each rank's zeroed memory, as this process sees it.
        owner: whatever keeps that memory alive.
    """

    name = "kernels"

    def __init__(
        self, rank: int, addresses: list[int], num_bytes: int, device: torch.device, timeout: float, owner: object
    ) -> None:
        self.rank, self.num_ranks, self.timeout, self._owner = rank, len(addresses), timeout, owner
        self._device = device
        self.max_blocks = 4 * torch.cuda.get_device_properties(device).multi_processor_count
        slot_bytes = (num_bytes - extension.flag_bytes(self.num_ranks)) // (2 * extension.LINE) * extension.LINE
        state = torch.zeros(3, dtype=torch.int32, device=device)
        self._link = torch.tensor(addresses, device=device), state, rank, slot_bytes
        # The kernels write here, where the host reads without waiting for them.
        self._faults = torch.zeros(self.num_ranks, dtype=torch.int32, device="cpu", pin_memory=True)

    def dispatch(
        self, call: Call, x: Tensor, ids: Tensor, delivery: Delivery, totals: Tensor | None, waited: Tensor | None
    ) -> Hook:
        link = self._link_for(call)
        extension.send_tokens(*link, x, ids, call.max_tokens, call.num_experts, call.fp8, call.round_scale)
        return partial(
            extension.receive_tokens, *link, *self._watch(waited), *delivery, totals, call.fp8, self.max_blocks
        )

    def combine(
        self,
        call: Call,
        x: Tensor,
        handle: tuple[Tensor, Tensor],
        routes: tuple[Tensor, Tensor],
        y: Tensor,
        waited: Tensor | None,
    ) -> Hook:
        link = self._link_for(call)
        extension.send_results(*link, x, *handle, self.max_blocks)
        return partial(
            extension.receive_results, *link, *self._watch(waited), y, *routes, call.max_tokens, call.num_experts
        )

    def check(self) -> None:
        if not any(self._faults.tolist()):
            return
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.synchronize(self._device)  # the wait that failed may have more ranks to report
        faults = self._faults.tolist()
        if late := [rank for rank, fault in enumerate(faults) if fault == extension.LATE]:
            raise missing(late, self.timeout)
        others = [rank for rank, fault in enumerate(faults) if fault == extension.DISAGREES]
        raise PeerError(f"{named(others)} made another call than rank {self.rank}, or one with other sizes", others)

    def _link_for(self, call: Call) -> tuple[object, ...]:
        return *self._link, zlib.crc32(repr(call).encode())

    def _watch(self, waited: Tensor | None) -> tuple[object, ...]:
        return self._faults, waited, min(round(self.timeout * 1e9), 2**62)


class Collectives:
    """The kernels' twins, with a `post` between them."""

    name = "collectives"

    def __init__(self, post: Post) -> None:
        self.rank, self.num_ranks, self._post = post.rank, post.num_ranks, post

    def dispatch(
        self, call: Call, x: Tensor, ids: Tensor, delivery: Delivery, totals: Tensor | None, waited: Tensor | None
    ) -> Hook:
        refuse_capture(x)
        parcel = reference.send_tokens(x, ids, call.num_experts, self.num_ranks, call.fp8, call.round_scale)
        collect = self._post.send(repr(call), parcel)
        delivery.counts.fill_(-1)
        delivery.ranges.zero_()

        def receive() -> None:
            reference.receive_tokens(collect(waited), delivery)
            if totals is not None:
                totals.add_(delivery.counts)

        return receive

    def combine(
        self,
        call: Call,
        x: Tensor,
        handle: tuple[Tensor, Tensor],
        routes: tuple[Tensor, Tensor],
        y: Tensor,
        waited: Tensor | None,
    ) -> Hook:
        refuse_capture(x)
        collect = self._post.send(repr(call), reference.send_results(x, *handle, self.rank))

        def receive() -> None:
            y.fill_(torch.nan)
            reference.receive_results(collect(waited), y, *routes, call.max_tokens, call.num_experts)

        return receive

    def check(self) -> None:
        """A wait that fails raises at once."""


def refuse_capture(x: Tensor) -> None:
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot capture an exchange over collectives, which reads counts on the host")
