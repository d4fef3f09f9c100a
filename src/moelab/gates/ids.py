"""Small operations on expert ids, where -1 is an empty slot. None reads a value on the host."""

import torch
from torch import Tensor

from moelab.kernels.reference.balancing import places as places
from moelab.kernels.reference.router import best

__all__ = ["best", "pick", "tally"]


def best_of(values: Tensor, allowed: Tensor, k: int | None = None) -> Tensor:
    """As `best`, among the `allowed` [T, E]. A row with too few is padded with -1."""
    ids = best(torch.where(allowed, values.detach().nan_to_num(), -torch.inf), k)
    return torch.where(allowed.gather(-1, ids), ids, -1)


def _sorts_to_scatter() -> bool:
    """In deterministic mode the compiler leaves a scatter to a sort. Comparing each id with each expert it fuses."""
    return torch.compiler.is_compiling() and torch.are_deterministic_algorithms_enabled()


def _is_expert(ids: Tensor, num_experts: int) -> Tensor:
    return ids[..., None] == torch.arange(num_experts, device=ids.device)


def pick(values: Tensor, ids: Tensor) -> Tensor:
    """`values` [T, E] at `ids` [T, K]; 0 in an empty slot."""
    if _sorts_to_scatter():  # which is a gather's backward pass
        return torch.where(_is_expert(ids, values.shape[1]), values[:, None], 0).sum(-1, dtype=values.dtype)
    return torch.where(ids >= 0, values.gather(1, ids.clamp(min=0)), 0)


def tally(ids: Tensor, num_experts: int, amounts: Tensor | None = None) -> Tensor:
    """Count `ids` [..., N] by expert, or add up their `amounts`: [..., E]."""
    amounts = torch.ones_like(ids) if amounts is None else amounts
    if _sorts_to_scatter():
        return torch.where(_is_expert(ids, num_experts), amounts[..., None], 0).sum(-2, dtype=amounts.dtype)
    return amounts.new_zeros(*ids.shape[:-1], num_experts + 1).scatter_add(-1, ids + 1, amounts)[..., 1:]


def standings(values: Tensor) -> Tensor:
    """For `values` [T, E], how many tokens each expert prefers to this one. The earlier token wins a tie."""
    order = best(values.T)
    return (
        torch.empty_like(order).scatter(1, order, torch.arange(values.shape[0], device=order.device).expand_as(order)).T
    )
