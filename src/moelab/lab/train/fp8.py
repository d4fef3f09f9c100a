"""A dense feed-forward layer whose products take FP8, with one scale for each tensor (Micikevicius et al. 2022).

The compiler fuses the scaling and the transposes into the passes around the products.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.kernels.schemes import scale_of
from moelab.layers.experts import FeedForward
from moelab.ops.operands import follow_autocast

_MULTIPLE = 16  # of every size of a product


def _rounded(values: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> tuple[Tensor, Tensor]:
    scale = scale_of(values.abs().amax().float(), dtype)
    return (values.float() / scale).to(dtype), scale


def _product(left: Tensor, left_scale: Tensor, right: Tensor, right_scale: Tensor, **options: Any) -> Tensor:
    """left·rightᵀ. The tensor cores take FP8 only in lines that run along the sum."""
    return torch._scaled_mm(left.contiguous(), right.contiguous().T, left_scale, right_scale, **options)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(*(factors := (*_rounded(x), *_rounded(weight))))
        return _product(*factors, out_dtype=x.dtype, use_fast_accum=True)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        (x, x_scale, weight, weight_scale), (grad, scale) = ctx.saved_tensors, _rounded(dy, torch.float8_e5m2)
        dx = _product(grad, scale, weight.T, weight_scale, out_dtype=dy.dtype)
        return dx, _product(grad.T, scale, x.T, x_scale, out_dtype=dy.dtype)


def _padded(matrix: Tensor) -> Tensor:
    rows, columns = (-size % _MULTIPLE for size in matrix.shape)
    return F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix


def _linear(rows: Tensor, weight: Tensor) -> Tensor:
    return _Linear.apply(_padded(rows), _padded(weight))[: len(rows), : len(weight)]


class Fp8FeedForward(FeedForward):
    """Without biases."""

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(_linear(follow_autocast(x).flatten(0, -2), self.up.weight))
        return _linear(follow_autocast(hidden), self.down.weight).view(x.shape)
