"""The checks that the block-sparse operations share."""

import torch
from torch import Tensor

from moelab.checks import check_choice, check_count, check_tensor
from moelab.ops.operands import FLOATS

BLOCK_SIZES = (64, 128)


def check_size(name: str, size: int) -> None:
    if not isinstance(size, torch.SymInt):
        check_count(name, size)


def check_block_size(block_size: int | None) -> None:
    if block_size is not None:
        check_count("block_size", block_size)
        check_choice("block_size", block_size, BLOCK_SIZES)


def check_floats(name: str, tensor: Tensor, device: torch.device, *sizes: tuple[str, int | None]) -> None:
    """`tensor` must be floating point, on `device`, with one dimension for each (letter, size). None is any size."""
    check_tensor(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the routes are on {device}")
    if tensor.dim() != len(sizes) or any(n is not None and n != tensor.shape[i] for i, (_, n) in enumerate(sizes)):
        expected = ", ".join(letter if n is None else f"{letter}={n}" for letter, n in sizes)
        raise ValueError(f"{name} must be [{expected}], got {list(tensor.shape)}")
