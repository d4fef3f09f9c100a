"""The two products of a dense layer that ReLU² follows, forward and backward."""

import torch
from torch import Tensor


def product(rows: Tensor, weight: Tensor, hidden: Tensor | None) -> Tensor:
    """With z = `rows` [T, M] · `weight` [N, M]ᵀ: relu(z)². Or z times that function's slope where it gave `hidden`."""
    sums = rows @ weight.T
    return sums.relu_().square_() if hidden is None else sums.mul_(2 * torch.sqrt(hidden))
