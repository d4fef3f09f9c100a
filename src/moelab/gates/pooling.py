"""Statistics of a batch that is spread over the ranks of a group. None reads a value on the host."""

import torch
import torch.distributed as dist
from torch import Tensor


def pooled_sum(own: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """The sum of every rank's `own`.

    All ranks make the same loss of it, and their gradients are then averaged. So each passes back R times its
    own part, and the backward pass needs no collective.
    """
    total = own.detach().clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total + (own - own.detach()) * group.size() if own.requires_grad else total


def nth_largest(values: Tensor, n: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """In each row of `values` [E, T], joined over `group`, the value that `n` others precede.

    Ranks find it a byte at a time from histograms, so they exchange E·256 counts a byte, whatever T is.
    """
    if group is None:
        return values.sort(descending=True).values.index_select(1, n[None])[:, 0]
    integer = torch.int64 if values.dtype == torch.float64 else torch.int32
    largest = torch.iinfo(integer).max
    bits = values.contiguous().view(integer)
    keys = torch.where(bits < 0, bits, bits ^ largest)  # read without a sign, these rise as the values fall
    found, left, running = keys.new_zeros(len(keys), 1), n.expand(len(keys), 1), torch.ones_like(keys).long()
    for shift in reversed(range(0, 8 * values.element_size(), 8)):
        digits = ((keys >> shift) & 255).long()
        ends = pooled_sum(running.new_zeros(len(keys), 256).scatter_add(1, digits, running), group).cumsum(1)
        passed = ends <= left
        digit = passed.sum(1, keepdim=True).clamp(max=255)
        left, running = left - (ends * passed).amax(1, keepdim=True), running * (digits == digit)
        found = found | (digit.to(integer) << shift)
    return torch.where(found < 0, found, found ^ largest).view(values.dtype)[:, 0]
