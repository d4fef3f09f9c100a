"""BASE's balanced assignment: prices that nearly even the load, and an auction that finishes. None reads the device."""

import torch
from torch import Tensor

from moelab.kernels.reference.balancing import places
from moelab.kernels.reference.router import best


def prices(gains: Tensor, shares: Tensor, rounds: int) -> Tensor:
    """Prices [E] at which the columns of `gains` [E, N] that prefer an expert have `shares` [N] of about 1 together.

    These are Sinkhorn's rounds at a falling temperature, with momentum.
    """
    gains = gains.contiguous()
    found = velocity = gains.new_zeros(len(gains))
    for step in range(rounds):
        temperature = 2 * 0.001 ** (step / rounds)
        load = ((gains - found[:, None]) / temperature).softmax(0) @ shares
        velocity = torch.add(0.8 * velocity, load.clamp(min=0.01).log(), alpha=2 * temperature)
        found = found + velocity
    return found


def auction(gains: Tensor, real: Tensor, limit: Tensor, rounds: int) -> Tensor:
    """An int32 expert [T] for each `real` token of `gains` [T, E], or -1 if it is still outbid (Bertsekas 1988).

    In each round the waiting tokens bid, and each expert keeps its `limit` highest bids. The earlier token wins a tie.
    """
    experts = torch.arange(gains.shape[1], device=gains.device)
    ids, waiting = torch.full_like(real, -1, dtype=torch.int64), real
    bids, costs = torch.zeros_like(gains[:, 0]), torch.zeros_like(gains[0])
    for _ in range(rounds):
        offers = gains - costs
        first, favourite = offers.max(1)
        second = offers.scatter(1, favourite[:, None], -torch.inf).amax(1)
        ids = torch.where(waiting, favourite, ids)
        bids = torch.where(waiting, costs[ids] + first - second + 0.01, bids)
        place = places(ids, best(bids))
        lowest_kept = (ids[:, None] == experts) & (place == limit - 1)[:, None]
        costs = torch.where(lowest_kept, bids[:, None], costs).amax(0)
        waiting = real & (place >= limit)
        ids = ids.masked_fill(waiting, -1)
    return ids.int()
