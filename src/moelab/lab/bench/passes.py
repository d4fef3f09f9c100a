"""One forward pass of a contender, and its backward pass."""

from collections.abc import Callable

import torch
from torch import Tensor

from moelab.lab.bench.cases import Inputs
from moelab.lab.bench.contenders import loop


def in_float32(inputs: Inputs) -> Inputs:
    return Inputs(*(tensor.float() if tensor.is_floating_point() else tensor for tensor in inputs))


def as_leaves(inputs: Inputs) -> Inputs:
    return Inputs(*(tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs))


def gradients(y: Tensor, leaves: Inputs, dy: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(y, [leaf for leaf in leaves if leaf.requires_grad], dy)


def results(function: Callable[..., Tensor], inputs: Inputs, dy: Tensor | None) -> list[Tensor]:
    """The output and, given `dy`, all four gradients."""
    if dy is None:
        return [function(*inputs)]
    leaves = as_leaves(inputs)
    y = function(*leaves)
    return [y.detach(), *gradients(y, leaves, dy)]


def reference(inputs: Inputs, dy: Tensor | None) -> list[Tensor]:
    """The `results` of the loop in float32.

    For bfloat16 inputs it multiplies in TF32, which holds them exactly and is several times as fast.
    """
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    if inputs.x.dtype == torch.bfloat16:
        settings.fp32_precision = "tf32"
    try:
        return results(loop, in_float32(inputs), None if dy is None else dy.float())
    finally:
        settings.fp32_precision = before
