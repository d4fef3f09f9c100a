"""Which operands Hopper's kernels take. They move 16 bytes at a time, from addresses that are multiples of 16."""

import torch
from torch import Tensor

from moelab.kernels.schemes import Scales
from moelab.kernels.triton.tiles import card_family

_HALVES = (torch.bfloat16, torch.float16)
_EIGHTHS = (torch.int8, torch.float8_e4m3fn)


def is_dense(tensor: Tensor | None) -> bool:
    return tensor is None or (
        tensor.is_contiguous() and (tensor.data_ptr() | tensor.shape[-1] * tensor.itemsize) % 16 == 0
    )


def suit_rows(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these are contiguous, aligned 16-bit rows on a Hopper card."""
    return first.dtype in _HALVES and card_family(first.device) == "hopper" and all(map(is_dense, (first, *others)))


def suit_product(source: Tensor, weight: Tensor, scales: Scales | None = None, parts: int = 1) -> bool:
    """Whether `source` [R, M] and `weight` [E, parts·N, M] suit. Only 16-bit weights may be transposed."""
    by_expert, by_row, by_column = weight.stride()
    if scales is None:
        suit = suit_rows(source) and 1 in (by_row, by_column)
    else:
        suit = source.dtype in _EIGHTHS and scales.dtype == torch.bfloat16 and not scales.blocked and by_column == 1
        suit = suit and card_family(source.device) == "hopper" and is_dense(source)
    strides = by_expert * weight.itemsize, by_row * by_column * weight.itemsize
    aligned = (weight.data_ptr() | strides[0] | strides[1]) % 16 == 0 and weight.shape[1] % (8 * parts) == 0
    return suit and aligned and min(strides) > 0
