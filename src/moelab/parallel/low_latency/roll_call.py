"""Meeting the other ranks through the group's store, which unlike a collective can tell who is missing."""

import json
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch.distributed as dist


class PeerError(RuntimeError):
    """Other ranks are dead, late, or doing something else. `ranks` lists them by their number in the group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


def named(ranks: list[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


class Breaker:
    """A context that, once a `PeerError` has passed through it, raises on every entry: the ranks are out of step."""

    def __init__(self) -> None:
        self._failure: tuple[str, list[int]] | None = None

    def __enter__(self) -> None:
        if self._failure:
            raise PeerError(f"the buffer is unusable, because {self._failure[0]}", self._failure[1])

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, PeerError):
            self._failure = str(error), error.ranks


def missing(ranks: list[int], timeout: float) -> PeerError:
    return PeerError(f"{named(ranks)} did not arrive within {timeout:g} s: dead, or too late", ranks)


def check_agreement(calls: list[str], rank: int) -> None:
    if others := [other for other, call in enumerate(calls) if call != calls[rank]]:
        theirs = f"{named(others)} made another call than rank {rank}: {calls[others[0]]}"
        raise PeerError(f"{theirs}, against {calls[rank]}", others)


class RollCall:
    """Each rank of `group` must make its roll calls in the same order.

    A rank is at most one meeting ahead of another, so two keys for each serve any number of meetings.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: float) -> None:
        self.rank, self.num_ranks, self.timeout = group.rank(), group.size(), timeout
        self.waited = [0] * self.num_ranks  # nanoseconds for each rank, in the last meeting
        self._store, self._meeting = group.get_group_store(), 0
        self._prefix = f"moelab/roll_call/{self._store.add(f'moelab/roll_calls/{self.rank}', 1)}"

    def meet(self, call: str, note: Any = None, patience: float = 1) -> list[Any]:
        """Every rank's `note`, which JSON must carry, once all have come with the same `call`."""
        self._meeting += 1
        try:
            self._post(call=call, note=note)
            posts = self._await(patience * self.timeout)
        except dist.DistError as error:
            raise PeerError(f"the group's store is gone; rank 0 holds it unless a launcher does: {error}") from error
        if gone := [rank for rank, post in enumerate(posts) if "gave_up" in post]:
            raise PeerError(f"{named(gone)} gave up, because {posts[gone[0]]['gave_up']}", gone)
        check_agreement([post["call"] for post in posts], self.rank)
        return [post["note"] for post in posts]

    def _key(self, rank: int) -> str:
        return f"{self._prefix}/{self._meeting % 2}/{rank}"

    def _post(self, **fields: Any) -> None:
        self._store.set(self._key(self.rank), json.dumps({"meeting": self._meeting, **fields}))

    def _await(self, timeout: float) -> list[dict[str, Any]]:
        start, awaited, posts = time.monotonic(), list(range(self.num_ranks)), {}
        while True:
            waited = time.monotonic() - start
            for rank, post in self._read(awaited).items():
                if post["meeting"] == self._meeting:
                    posts[rank], self.waited[rank] = post, round(waited * 1e9)
            if not (awaited := [rank for rank in awaited if rank not in posts]):
                return [posts[rank] for rank in range(self.num_ranks)]
            if waited >= timeout:
                error = missing(awaited, timeout)
                with suppress(dist.DistError):
                    self._post(gave_up=str(error))  # so that a late rank enters no collective
                raise error
            time.sleep(min(waited / 8, 0.01))

    def _read(self, ranks: list[int]) -> dict[int, dict[str, Any]]:
        """Reading a key that is not there would block."""
        if not self._store.check([self._key(rank) for rank in ranks]):
            ranks = [rank for rank in ranks if self._store.check([self._key(rank)])]
        values = self._store.multi_get([self._key(rank) for rank in ranks]) if ranks else []
        return dict(zip(ranks, map(json.loads, values), strict=True))
