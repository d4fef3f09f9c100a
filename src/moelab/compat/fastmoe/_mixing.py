"""Running the experts that are on this rank, on tensors or nests of them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from moelab.checks import check_tensor
from moelab.compat.fastmoe.functions import prepare_forward

Nest = Any  # a tensor, or lists, tuples and dicts of tensors that have as many rows
ExpertFn = Callable[[Nest, Tensor], Nest]  # from rows that are sorted by expert, and their counts
Mix = Callable[[Nest, Tensor, Tensor, int | None], Nest]  # from tokens, ids, weights and a bound on the routes


def mix(expert_fn: ExpertFn, num_experts: int, x: Nest, ids: Tensor, weights: Tensor, max_routes: int | None) -> Nest:
    """Σₖ weights[t, k]·expert(x[t]) over the filled slots of `ids` [T, K]. It counts them, so needs no bound."""
    slots, _, _, counts, _ = prepare_forward(ids, num_experts, 1)
    routes = (slots // ids.shape[1], slots % ids.shape[1])
    # A row for each slot: were a token's rows gathered from one, their gradients would be added atomically.
    rows = tree_map(lambda tokens: tokens[:, None].expand(*ids.shape, *tokens.shape[1:])[routes], x)
    outputs = expert_fn(rows, counts)
    if (returned := num_rows("the experts' output", outputs)) != len(slots):
        raise ValueError(f"the experts took {len(slots)} rows but returned {returned}")

    def combine(output: Tensor) -> Tensor:
        scale = weights[routes].to(torch.promote_types(output.dtype, torch.float32))
        terms = output * scale.view(-1, *[1] * (output.dim() - 1))
        return terms.new_zeros(*ids.shape, *terms.shape[1:]).index_put(routes, terms).sum(1).to(output.dtype)

    return tree_map(combine, outputs)


def one_by_one(run: Callable[[Nest, Tensor, int], Nest], rows: Nest, counts: Tensor) -> Nest:
    """Join what `run(its rows, its count [1], j)` returns for each expert j."""
    parts = tree_map(lambda leaf: iter(leaf.split(counts.tolist())), rows)
    outputs = [run(tree_map(next, parts), count, j) for j, count in enumerate(counts.split(1))]
    return tree_map(lambda *pieces: torch.cat(pieces), *outputs)


def num_rows(name: str, nest: Nest) -> int:
    leaves = tree_leaves(nest)
    for leaf in leaves:
        check_tensor(f"each part of {name}", leaf)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].dim() == 0:
        raise ValueError(f"{name} must be tensors with as many rows, got {[list(leaf.shape) for leaf in leaves]}")
    return len(leaves[0])


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *sources: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def tie(nest: Nest, sources: Iterable[Tensor]) -> Nest:
    """`nest`, whose backward pass reaches all of `sources` but adds nothing to their gradients.

    An expert may ignore an input, or return a constant for zero rows. Its rank must still join the backward pass's
    collectives.
    """
    needed = [source for source in sources if source.requires_grad] if torch.is_grad_enabled() else []
    return tree_map(lambda leaf: _Tie.apply(leaf, *needed), nest) if needed else nest
