"""The four phases of the low-latency exchange, bit for bit as the extension computes them.

Where a kernel writes into a peer's memory, its twin returns a `Parcel` for someone else to carry.
R counts the ranks here, L = E/R the experts on each, M the most tokens that one may send, and H is the width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.kernels.reference.indices import assert_within

GROUP = 128  # channels that share a scale
FP8 = torch.float8_e4m3fn
_LARGEST, _LEAST_MAXIMUM = 448.0, 1e-4


class Parcel(NamedTuple):
    """Tensors of equal length, whose first `counts[0]` rows are for or from rank 0, and so on."""

    parts: list[Tensor]
    counts: list[int]


class Delivery(NamedTuple):
    """What a rank's experts receive. An expert's rows are in order of sender, then token; the rest is undefined.

    Attributes:
        rows: [L, R·M, H]; or compact, [N, H], where each expert's rows follow those of the one before.
        scales: of FP8 rows: float32 [L, R·M, ⌈H/128⌉], or int32 [L, R·M, ⌈H/512⌉] with four exponents in each.
            The middle dimension is the contiguous one.
        counts: int32 [L] the filled rows.
        sources: int32 [L, R·M] each row's token at its sender.
        ranges: int64 [L, R] each sender's first row times 2³², plus its number of rows.
    """

    rows: Tensor
    scales: Tensor | None
    counts: Tensor
    sources: Tensor
    ranges: Tensor


def chosen(ids: Tensor, num_experts: int) -> Tensor:
    """bool [T, E]: whether the token names the expert."""
    columns = assert_within("expert ids", ids, num_experts) % (num_experts + 1)  # -1 is a spare column
    return ids.new_zeros(len(ids), num_experts + 1, dtype=torch.bool).scatter_(1, columns, True)[:, :-1]


def quantize(x: Tensor, round_scale: bool) -> tuple[Tensor, Tensor]:
    """FP8 values [T, H] and float32 scales [T, ⌈H/128⌉]. A group that is not finite becomes NaN."""
    groups = F.pad(x.float(), (0, -x.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=_LEAST_MAXIMUM)
    scales, factors = largest * (1 / _LARGEST), torch.full_like(largest, _LARGEST) / largest
    if round_scale:
        scales = (scales.view(torch.int32) + 0x007FFFFF & 0x7F800000).view(torch.float32)
        factors = scales.reciprocal()
    values, scales = (torch.where(largest.isfinite(), part, torch.nan) for part in (groups * factors, scales))
    return values.flatten(1)[:, : x.shape[1]].to(FP8), scales[..., 0]


def send_tokens(x: Tensor, ids: Tensor, num_experts: int, num_ranks: int, fp8: bool, round_scale: bool) -> Parcel:
    marks = chosen(ids, num_experts).unflatten(1, (num_ranks, -1)).transpose(0, 1)
    ranks, tokens = marks.any(2).nonzero(as_tuple=True)
    payload = [part.view(torch.uint8) for part in map(_dense, quantize(x, round_scale))] if fp8 else [x]
    parts = [marks[ranks, tokens], tokens.int(), *(part[tokens] for part in payload)]
    return Parcel(parts, ranks.bincount(minlength=num_ranks).tolist())


def _dense(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(tensor.shape)


def receive_tokens(parcel: Parcel, delivery: Delivery) -> None:
    (marks, tokens, rows, *scales), ranges = parcel.parts, delivery.ranges
    senders = torch.repeat_interleave(ranges.new_tensor(parcel.counts))
    experts, arrivals = marks.T.nonzero(as_tuple=True)
    places = (marks.cumsum(0) - 1)[arrivals, experts]
    sizes = (experts * ranges.shape[1] + senders[arrivals]).bincount(minlength=ranges.numel()).view_as(ranges)
    ranges.copy_(sizes.cumsum(1) - sizes << 32 | sizes)
    delivery.counts.copy_(sizes.sum(1))
    delivery.sources[experts, places] = tokens[arrivals]
    if delivery.scales is not None:
        words = scales[0].view(torch.int32)
        if delivery.scales.dtype == torch.int32:
            words = _dense(F.pad(words >> 23, (0, -words.shape[1] % 4)).to(torch.uint8)).view(torch.int32)
        delivery.scales.view(torch.int32)[experts, places] = words[arrivals]
    elif scales:
        spread = scales[0].view(torch.float32).repeat_interleave(GROUP, 1)[:, : rows.shape[1]]
        rows = (rows.view(FP8).float() * spread).to(delivery.rows.dtype)
    where = (experts, places) if delivery.rows.dim() == 3 else slice(len(experts))
    delivery.rows.view(rows.dtype)[where] = rows[arrivals]


def send_results(x: Tensor, sources: Tensor, ranges: Tensor, rank: int) -> Parcel:
    (num_local, num_ranks), sizes = ranges.shape, ranges & 0xFFFFFFFF
    pairs, counts = torch.repeat_interleave(sizes.flatten()), sizes.sum(1)
    numbers = (pairs % num_ranks).argsort(stable=True)
    experts = pairs[numbers] // num_ranks
    places = numbers - (counts.cumsum(0) - counts)[experts]
    rows = x[experts, places] if x.dim() == 3 else x[numbers]
    return Parcel([rank * num_local + experts, sources[experts, places], rows], sizes.sum(0).tolist())


def receive_results(parcel: Parcel, y: Tensor, ids: Tensor, weights: Tensor, max_tokens: int, num_experts: int) -> None:
    experts, tokens, rows = parcel.parts
    arrivals = ids.new_full((max_tokens, num_experts), len(rows))
    arrivals[tokens, experts] = torch.arange(len(rows), device=rows.device)
    rows = F.pad(rows, (0, 0, 0, 1))  # for an empty slot
    filled = (ids >= 0) & (ids < num_experts)
    arrivals = arrivals[: len(ids)].gather(1, torch.where(filled, ids, 0))
    if len(strays := ((ids != -1) & ~(filled & (arrivals < len(experts)))).nonzero()):
        token, slot = strays[0].tolist()
        raise ValueError(
            f"combine names expert {int(ids[token, slot])} for token {token}, which was not dispatched to it"
        )
    sums = torch.zeros_like(y, dtype=weights.dtype)
    for k in range(ids.shape[1]):
        sums += torch.where(filled[:, k, None], weights[:, k, None] * rows[arrivals[:, k]], 0)
    y.copy_(sums)
