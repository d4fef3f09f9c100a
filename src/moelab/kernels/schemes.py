"""The 8-bit formats, and their meaning in plain torch.

A number is its 8-bit value times a float32 scale. A row has one scale; or, if blocked, activations
have one for each 128 columns of a row and weights one for each 128 × 128 block.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
TINY = 1e-30  # stands in for the maximum of an all-zero row, and still gives a normal float32 scale


class Scheme(NamedTuple):
    dtype: torch.dtype
    blocked: bool


SCHEMES = {
    "int8": Scheme(torch.int8, blocked=False),
    "fp8": Scheme(torch.float8_e4m3fn, blocked=False),
    "fp8_block": Scheme(torch.float8_e4m3fn, blocked=True),
}


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def scale_of(maximum: Tensor, dtype: torch.dtype, eps: float = 0.0) -> Tensor:
    # By a tensor, because a GPU multiplies by a number's reciprocal and would round unlike the CPU.
    return maximum.clamp(min=max(eps, TINY)) / maximum.new_full((), LARGEST[dtype])


def block_maxima(matrix: Tensor) -> Tensor:
    """The largest magnitude in each 128 columns of `matrix` [..., M]: [..., ⌈M/128⌉]."""
    return F.pad(matrix.abs(), (0, -matrix.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK)).amax(-1)


def spread(scales: Tensor, width: int) -> Tensor:
    """The rows' `scales` [..., 1 or ⌈M/128⌉] in a shape that broadcasts over their `width` M."""
    return scales if scales.shape[-1] == 1 else scales.repeat_interleave(BLOCK, -1)[..., :width]


def spread_weight(scales: Tensor, shape: torch.Size, blocked: bool, parts: int) -> Tensor:
    """One expert's `scales` in a shape that broadcasts over its weight's `shape` [parts·N, M]."""
    if not blocked:
        return scales
    by_row = scales.unflatten(0, (parts, -1)).repeat_interleave(BLOCK, 1)[:, : shape[0] // parts]
    return spread(by_row.flatten(0, 1), shape[1])


def weight_scale_shape(shape: torch.Size, blocked: bool, parts: int) -> list[int]:
    experts, rows, width = shape
    return [experts, parts * count_blocks(rows // parts), count_blocks(width)] if blocked else [experts, rows, 1]
