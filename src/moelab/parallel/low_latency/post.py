"""Two ways to carry parcels: a process group's all-to-all, and a dictionary that virtual ranks share."""

import math
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.kernels.reference.exchange import Parcel
from moelab.parallel.low_latency.roll_call import PeerError, RollCall, check_agreement, missing

_SHORTEST_WAIT, _LONGEST_WAIT = 1e-3, 1e6  # seconds. To torch 0 ms means for ever, and centuries overflow.


class Post(Protocol):
    rank: int
    num_ranks: int

    def send(self, call: str, parcel: Parcel) -> Callable[[Tensor | None], Parcel]:
        """Returns the function that waits for this rank's parcel, and adds the nanoseconds for each rank to [R]."""


class GroupPost:
    """A collective is entered only once all ranks are known to be there, and to agree on its sizes."""

    def __init__(self, group: dist.ProcessGroup, roll_call: RollCall) -> None:
        self.rank, self.num_ranks, self._group, self._roll_call = group.rank(), group.size(), group, roll_call

    def send(self, call: str, parcel: Parcel) -> Callable[[Tensor | None], Parcel]:
        return partial(self._exchange, call, parcel)

    def _exchange(self, call: str, parcel: Parcel, waited: Tensor | None) -> Parcel:
        columns = [_as_bytes(part) for part in parcel.parts]
        rows, ones = torch.cat(columns, 1), [1] * self.num_ranks
        self._roll_call.meet(call)
        if waited is not None:
            waited += waited.new_tensor(self._roll_call.waited)
        counts = self._all_to_all(torch.tensor(parcel.counts, device=rows.device), ones, ones).tolist()
        arrived = self._all_to_all(rows, parcel.counts, counts).split([each.shape[1] for each in columns], 1)
        return Parcel([_from_bytes(*pair) for pair in zip(arrived, parcel.parts, strict=True)], counts)

    def _all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        try:
            work = dist.all_to_all_single(arrived, rows, received, sent, self._group, async_op=True)
            work.wait(timedelta(seconds=min(max(self._roll_call.timeout, _SHORTEST_WAIT), _LONGEST_WAIT)))
        except RuntimeError as error:
            # Who does not come has died on the way. The others may first have to sit out their own wait.
            self._roll_call.meet("an all-to-all that failed", patience=2)
            raise PeerError(f"an all-to-all failed, although all ranks are alive: {error}") from error
        return arrived


def _as_bytes(part: Tensor) -> Tensor:
    width = math.prod(part.shape[1:])
    flat = part.new_empty(len(part) * width)
    flat.view(part.shape).copy_(part)
    return flat.view(torch.uint8).view(len(part), width * part.element_size())


def _from_bytes(rows: Tensor, like: Tensor) -> Tensor:
    flat = like.new_empty(rows.numel() // like.element_size())
    flat.view(torch.uint8).view(rows.shape).copy_(rows)
    return flat.view(len(rows), *like.shape[1:])


Boxes = dict[tuple[int, int, int], tuple[str, list[Tensor]]]  # by round, sender and receiver


class VirtualPost:
    """Nothing else runs while a virtual rank waits, so what has not been sent is missed at once."""

    def __init__(self, rank: int, num_ranks: int, boxes: Boxes) -> None:
        self.rank, self.num_ranks, self._boxes, self._round = rank, num_ranks, boxes, 0

    def send(self, call: str, parcel: Parcel) -> Callable[[Tensor | None], Parcel]:
        self._round += 1
        for receiver, parts in enumerate(zip(*(part.split(parcel.counts) for part in parcel.parts), strict=True)):
            self._boxes[self._round, self.rank, receiver] = call, list(parts)
        return self._collect

    def _collect(self, waited: Tensor | None) -> Parcel:
        keys = [(self._round, sender, self.rank) for sender in range(self.num_ranks)]
        if absent := [sender for sender, key in enumerate(keys) if key not in self._boxes]:
            raise missing(absent, 0)
        calls, parcels = zip(*map(self._boxes.pop, keys), strict=True)
        check_agreement(list(calls), self.rank)
        return Parcel([torch.cat(parts) for parts in zip(*parcels, strict=True)], [len(parts[0]) for parts in parcels])
