"""DeepEP's normal mode, for batches of any size: a rank gets each token once, with its choices among the local experts.

It runs on collectives everywhere, and the host waits for the counts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.checks import check_count, check_ids
from moelab.gates.ids import tally
from moelab.kernels.reference.exchange import FP8, Parcel
from moelab.ops.ids import checked_ids
from moelab.parallel.dispatch import routes_by_rank
from moelab.parallel.low_latency.buffer import DTYPES, check_experts, check_like
from moelab.parallel.low_latency.post import Post
from moelab.parallel.low_latency.roll_call import Breaker, PeerError, named
from moelab.parallel.low_latency.transports import refuse_capture


class Journey(NamedTuple):
    """Where a dispatch took its rows, so that more can follow them or come back."""

    in_rank: Tensor  # bool [T, R]
    received: list[int]  # rows from each rank
    num_rows: int  # with any padding


class NormalMode:
    """All ranks make the same calls in the same order. Rows arrive in order of sender, then token."""

    def __init__(self, post: Post, device: torch.device) -> None:
        self._post, self._device, self._num_ranks, self._breaker = post, device, post.num_ranks, Breaker()

    def layout(self, ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
        """From `ids` [T, K]: int32 [E] the routes to each expert, and bool [T, R] the ranks that need each token."""
        self._check_ids(ids, "T")
        check_experts(num_experts, self._num_ranks)
        ids = checked_ids("expert ids", ids, num_experts).long()
        routes = routes_by_rank(ids, num_experts // self._num_ranks, self._num_ranks)
        return tally(ids.flatten(), num_experts).int(), routes > 0

    def dispatch(
        self,
        parts: Sequence[Tensor],
        in_rank: Tensor,
        counts: Tensor,
        ids: Tensor | None,
        weights: Tensor | None,
        pad_to: int,
    ) -> tuple[list[Tensor], Tensor | None, Tensor | None, list[int], Journey]:
        """The received `parts`, ids and weights, the routes to each local expert, and the journey.

        Args:
            parts: tensors [T, ·] that travel together, such as FP8 values and their scales.
            in_rank: from `layout`.
            counts: from `layout`.
            ids: [T, K]. They arrive as local ids, with -1 for another rank's expert.
            weights: float32 [T, K]. They arrive as 0 there.
            pad_to: if not 0, the rows to return. The extra ones are zero, with ids of -1.
        """
        self._check_parts(parts, in_rank)
        check_like("the experts' counts", counts, ["E"], [torch.int32, torch.int64], self._device)
        check_experts(len(counts), self._num_ranks)
        check_count("the padded number of rows", pad_to, minimum=0)
        routes = []
        if ids is not None:
            self._check_ids(ids, len(in_rank))
            routes.append(checked_ids("expert ids", ids, len(counts)))
        if weights is not None:
            if ids is None:
                raise ValueError("weights travel only with their ids, which are None")
            check_like("the weights", weights, ids.shape, [torch.float32], self._device)
            routes.append(weights)

        table = self._exchange("counts", [counts.long().view(self._num_ranks, -1)], [1] * self._num_ranks).parts[0]
        arrived, received = self._scatter([*parts, *routes], in_rank)
        if pad_to and sum(received) > pad_to:
            raise ValueError(f"rank {self._post.rank} received {sum(received)} tokens, but has room for {pad_to}")
        journey, num_local = Journey(in_rank.clone(), received, pad_to or sum(received)), table.shape[1]
        if ids is not None:
            local = arrived[len(parts)] - self._post.rank * num_local
            own = (local >= 0) & (local < num_local)
            ids = _padded(torch.where(own, local, -1), journey.num_rows, -1)
            weights = None if weights is None else _padded(torch.where(own, arrived[-1], 0), journey.num_rows)
        return (
            [_padded(part, journey.num_rows) for part in arrived[: len(parts)]],
            ids,
            weights,
            table.sum(0).tolist(),
            journey,
        )

    def follow(self, parts: Sequence[Tensor], journey: Journey) -> list[Tensor]:
        """Dispatch other `parts` of the same tokens."""
        self._check_parts(parts, journey.in_rank)
        arrived, counts = self._scatter(parts, journey.in_rank)
        self._check_counts(counts, journey.received)
        return [_padded(part, journey.num_rows) for part in arrived]

    def combine(
        self, x: Tensor, journey: Journey, weights: Tensor | None, biases: Sequence[Tensor]
    ) -> tuple[Tensor, Tensor | None]:
        """For each token, the sums over the ranks of its rows of `x` [N, H] and `weights` [N, K], in float32."""
        num_tokens = len(journey.in_rank)
        check_like("x", x, (journey.num_rows, "H"), DTYPES, self._device)
        if weights is not None:
            check_like("the weights", weights, (journey.num_rows, "K"), [torch.float32], self._device)
        for bias in biases:
            check_like("a bias", bias, (num_tokens, x.shape[1]), [x.dtype], self._device)
        parts = [part[: sum(journey.received)] for part in (x, weights) if part is not None]
        arrived, counts = self._exchange("combine", parts, journey.received)
        self._check_counts(counts, journey.in_rank.sum(0).tolist())
        sums = [part.new_zeros(num_tokens, part.shape[1], dtype=torch.float32) for part in parts]
        for bias in biases:
            sums[0] += bias.detach()
        for total, part in zip(sums, arrived, strict=True):
            for tokens, rows in zip(journey.in_rank.T, part.split(counts), strict=True):
                total[tokens] += rows
        return sums[0].to(x.dtype), None if weights is None else sums[1]

    def _scatter(self, parts: Sequence[Tensor], in_rank: Tensor) -> Parcel:
        refuse_capture(in_rank)
        tokens = in_rank.T.nonzero()[:, 1]
        return self._exchange("dispatch", [part[tokens] for part in parts], in_rank.sum(0).tolist())

    def _exchange(self, name: str, parts: list[Tensor], counts: list[int]) -> Parcel:
        refuse_capture(parts[0])
        call = f"{name} of {', '.join(f'{part.shape[1]} {part.dtype}' for part in parts)}"
        with self._breaker:
            return self._post.send(call, Parcel([part.detach() for part in parts], counts))(None)

    def _check_counts(self, counts: list[int], expected: list[int]) -> None:
        if others := [rank for rank in range(self._num_ranks) if counts[rank] != expected[rank]]:
            with self._breaker:
                sizes = f"{counts[others[0]]} rows came, and not {expected[others[0]]}"
                raise PeerError(f"{named(others)} used another handle than rank {self._post.rank}: {sizes}", others)

    def _check_ids(self, ids: Tensor, num_tokens: int | str) -> None:
        check_ids("the ids", ids)
        check_like("the ids", ids, (num_tokens, "K"), [ids.dtype], self._device)

    def _check_parts(self, parts: Sequence[Tensor], in_rank: Tensor) -> None:
        check_like("the tokens' ranks", in_rank, ("T", self._num_ranks), [torch.bool], self._device)
        for name, part in zip(("x", "the scales"), parts, strict=False):
            check_like(name, part, (len(in_rank), "H"), [*DTYPES, FP8, torch.int32], self._device)


def _padded(rows: Tensor, num_rows: int, value: int = 0) -> Tensor:
    return rows if len(rows) == num_rows else F.pad(rows, (0, 0, 0, num_rows - len(rows)), value=value)
