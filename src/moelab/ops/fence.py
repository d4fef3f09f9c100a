"""A point in the backward pass across which a compiler fuses nothing."""

from typing import Any

import torch
from torch import Tensor

from moelab.ops.plain import is_transformed


def fenced(x: Tensor) -> Tensor:
    """`x`, whose gradient a compiler finishes in a kernel of its own.

    Inductor would fuse a sum over a token's slots into the backward pass of the norm before it. In torch 2.11 that
    kernel stores the sum in one loop and loads it in the next, in other warps and with no barrier between.
    """
    return _Fence.apply(x) if torch.compiler.is_compiling() and not is_transformed() else x


@torch.library.custom_op("moelab::opaque_copy", mutates_args=())
def _copy(grad: Tensor) -> Tensor:
    return grad.clone()


_copy.register_fake(torch.empty_like)


class _Fence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _copy(grad)
