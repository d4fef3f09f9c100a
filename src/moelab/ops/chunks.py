"""Inference on a few tokens at a time, which bounds the experts' buffers."""

from collections.abc import Callable
from typing import TypeGuard

from torch import Tensor

from moelab.checks import check_count


def check_chunk_tokens(chunk_tokens: int | None) -> None:
    if chunk_tokens is not None:
        check_count("chunk_tokens", chunk_tokens)


def takes_chunks(chunk_tokens: int | None, x: Tensor) -> TypeGuard[int]:
    """A loop over chunks would fix the number of tokens in a traced program."""
    fixed = isinstance(x.shape[0], int)
    return chunk_tokens is not None and fixed and x.shape[0] > chunk_tokens


def in_chunks(
    run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, experts: Tensor, weights: Tensor, chunk_tokens: int
) -> Tensor:
    """`run(x, experts, weights)` for at most `chunk_tokens` tokens at a time, written into one output.

    Not for training: autograd would keep every chunk's pre-activation all the same, and would add up the
    chunks' weight gradients in the weights' own precision.
    """
    y, start = None, 0
    for chunk in zip(x.split(chunk_tokens), experts.split(chunk_tokens), weights.split(chunk_tokens), strict=True):
        part = run(*chunk)
        if y is None:
            y = part.new_empty(x.shape[0], part.shape[1])
        y[start : start + chunk_tokens] = part
        start += chunk_tokens
        del part
    assert y is not None  # even no tokens split into one chunk
    return y
