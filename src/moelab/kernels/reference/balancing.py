"""Routes over a limit, dropped or sent elsewhere. Ids are int64, and -1 is an empty slot. None reads the device."""

import torch
from torch import Tensor


def places(keys: Tensor, order: Tensor | None = None) -> Tensor:
    """Each entry's place in the queue of those with its key, if `keys` [N] arrive in `order` [N]."""
    queue, arrival = (keys if order is None else keys[order]).sort(stable=True)
    ahead = torch.arange(keys.shape[0], device=keys.device) - torch.searchsorted(queue, queue)
    return torch.empty_like(ahead).scatter(0, arrival if order is None else order[arrival], ahead)


def prune(ids: Tensor, limits: Tensor, order: Tensor | None) -> Tensor:
    """`ids` [T, K] with -1 for all but each expert's first `limits` [E] routes.

    The routes arrive in `order` [T·K]. With None, first choices come in token order, then second choices, and so on.
    """
    place = places(ids.T.flatten()).view(ids.T.shape).T if order is None else places(ids.flatten(), order).view_as(ids)
    return torch.where(place < limits[ids], ids, -1).contiguous()


def swipe(
    ids: Tensor, room: Tensor, lower: Tensor, total: Tensor, experts_each: int, local_expert: int
) -> tuple[Tensor, Tensor]:
    """One slot of SWIPE: the new ids [T], and the room [W] that is left.

    Each rank serves its routes in order of source and token while it has `room` [W]. The others, in the
    same order, fill the lowest ranks that still have some, at their `local_expert`. `lower` and `total`
    [W] count the routes to each rank from the lower processes and from all. The room must hold the total.
    """
    target = ids // experts_each
    displaced = (ids >= 0) & (places(target) + lower[target] >= room[target])
    spare = (room - total).clamp(min=0)
    ends = spare.cumsum(0)
    refuge = torch.searchsorted(ends, (lower - room).clamp(min=0).sum() + displaced.cumsum(0))
    left = torch.minimum(spare, ends - (total - room).clamp(min=0).sum()).clamp(min=0)
    return torch.where(displaced, refuge * experts_each + local_expert, ids), left
