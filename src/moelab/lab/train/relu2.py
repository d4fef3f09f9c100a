"""A dense feed-forward layer whose ReLU² is fused into its products, as the experts' activations are into theirs.

The slope of ReLU² is twice the root of its value, so the pre-activation is never written.
"""

from typing import Any

import torch
from torch import Tensor

from moelab.layers.experts import FeedForward
from moelab.ops.backends import running_on
from moelab.ops.operands import aligned, follow_autocast
from moelab.ops.select import choose_twin


@torch.library.custom_op("moelab::relu2_product", mutates_args=())
def _product(rows: Tensor, weight: Tensor, hidden: Tensor | None, backend: str) -> Tensor:
    with running_on(rows.device):
        return choose_twin("relu2", "product", backend, rows)(aligned(rows.contiguous()), weight, hidden)


@_product.register_fake
def _(rows: Tensor, weight: Tensor, hidden: Tensor | None, backend: str) -> Tensor:
    return rows.new_empty(len(rows), len(weight))


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, up: Tensor, down: Tensor, backend: str) -> Tensor:
        ctx.backend = backend
        ctx.save_for_backward(x, up, down, hidden := _product(x, up, None, backend))
        return hidden @ down.T

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down, hidden = ctx.saved_tensors
        d_pre = _product(dy, down.T, hidden, ctx.backend)
        return d_pre @ up, d_pre.T @ x, dy.T @ hidden, None


class Relu2FeedForward(FeedForward):
    def __init__(self, dim: int, hidden_dim: int, backend: str) -> None:
        super().__init__(dim, hidden_dim, activation="relu2")
        self.backend = backend

    def forward(self, x: Tensor) -> Tensor:
        factors = map(follow_autocast, (x.flatten(0, -2), self.up.weight, self.down.weight))
        return _Layer.apply(*factors, self.backend).view(x.shape)
