"""The three passes of a step of `moelab.optim.Muon`."""

import torch
from torch import Tensor

# a·s + b·s³ + c·s⁵, five times over, takes every singular value in [0.002, 1] to about [0.7, 1.2].
QUINTIC, ROUNDS = (3.4445, -4.7750, 2.0315), 5
LEAST_NORM = 1e-12


def look_ahead(grad: Tensor, velocity: Tensor, momentum: float, look: Tensor) -> None:
    """Add `grad` to the decayed `velocity`, and write Nesterov's direction to `look`."""
    torch.add(grad, velocity, alpha=momentum, out=velocity)
    torch.add(grad, velocity, alpha=momentum, out=look)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on each of [N, rows, columns]."""
    (a, b, c), wide = QUINTIC, matrices.shape[1] <= matrices.shape[2]
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=LEAST_NORM)
    for _ in range(ROUNDS):
        gram = x @ x.mT if wide else x.mT @ x  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        x = factor @ x if wide else x @ factor
    return x


def descend(weight: Tensor, remainder: Tensor | None, update: Tensor, rate: Tensor, size: float, decay: float) -> None:
    """weight ← weight - rate·(decay·weight + size·update). A 16-bit weight counts with its `remainder`."""
    exact = weight if remainder is None else weight.float().add_(remainder)
    if decay:
        exact.mul_(1 - rate * decay)
    exact.addcmul_(update, -size * rate)
    if remainder is not None:
        torch.sub(exact, weight.copy_(exact), out=remainder)
