"""Splitting a batch that all ranks of a group hold, and joining the parts. Each is the other's gradient."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _part(whole: Tensor, rank: int, size: int) -> Tensor:
    length, rest = divmod(len(whole), size)
    if rest:
        raise ValueError(f"the {size} ranks of slice_group do not divide {len(whole)} tokens; pad the batch")
    return whole.narrow(0, rank * length, length)


def _whole(part: Tensor, size: int, group: "dist.ProcessGroup") -> Tensor:
    parts = [part.new_empty(part.shape) for _ in range(size)]
    dist.all_gather(parts, part.contiguous(), group=group)
    return torch.cat(parts)


class Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, rank: int, world_size: int, group: "dist.ProcessGroup") -> Tensor:
        ctx.size, ctx.group = world_size, group
        return _part(inp, rank, world_size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _whole(grad, ctx.size, ctx.group), None, None, None


class AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inp: Tensor, rank: int, world_size: int, group: "dist.ProcessGroup") -> Tensor:
        ctx.rank, ctx.size = rank, world_size
        return _whole(inp, world_size, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _part(grad, ctx.rank, ctx.size), None, None, None
