"""What one call of a sharded layer puts on the links between R ranks, counted from its routing or expected of it."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moelab.parallel.dispatch import routes_by_rank
from moelab.parallel.hosts import Hosts, home_table


class Sizes(NamedTuple):
    """A layer's width, the parameters of one expert, a token's slots, and the bytes of an element."""

    dim: int
    expert_size: int
    top_k: int
    element_size: int


class Layout(NamedTuple):
    """The ranks that run each expert, bool [R, E], and the experts [R, R] whose weights go from rank to rank for it."""

    table: Tensor
    copies: Tensor

    @classmethod
    def placed(cls, table: Tensor) -> Self:
        """A rank fetches each of its experts from the owner."""
        return cls(table, table.unflatten(1, (len(table), -1)).sum(2).T.clone().fill_diagonal_(0))

    @classmethod
    def shadowed(cls, num_ranks: int, num_experts: int, shadows: Iterable[int] = ()) -> Self:
        """Without shadows, the plain layout. A broadcast is taken to pass along a ring, from the owner on."""
        table, ranks = home_table(num_ranks, num_experts), torch.arange(num_ranks)
        chosen = torch.tensor(list(shadows), dtype=torch.int64)
        arriving = (~table[:, chosen]).sum(1)
        copies = (ranks[:, None] == (ranks - 1) % num_ranks) * arriving
        return cls(table.index_fill(1, chosen, True), copies)


class Traffic(NamedTuple):
    """Counts [R, R] from rank to rank: `rows` of tokens, the `routes` that they carry, and `copies` of experts."""

    rows: Tensor
    routes: Tensor
    copies: Tensor

    @classmethod
    def counted(cls, ids: list[Tensor], layout: Layout) -> Self:
        """From each rank's `ids` [T, K], by the layer's own rules."""
        hosts = [Hosts(layout.table, rank) for rank in range(len(layout.table))]
        routes = [routes_by_rank(own.slots(part), own.each, len(hosts)) for own, part in zip(hosts, ids, strict=True)]
        rows = torch.stack([part.count_nonzero(0) for part in routes])
        return cls(rows, torch.stack([part.sum(0) for part in routes]), layout.copies)

    @classmethod
    def expected(cls, demand: Tensor, tokens: float, layout: Layout) -> Self:
        """Modelled, from the routes [R, E] of each rank's `tokens`, which choose every expert independently."""
        everywhere = layout.table.all(0)
        hosts = (layout.table & ~everywhere).double().T
        shared = demand.double() / layout.table.sum(0)
        missed = torch.log1p(-(shared / tokens).clamp(max=1 - 1e-12)) @ hosts
        at_home = torch.diag(demand[:, everywhere].double().sum(1))
        return cls(-tokens * missed.expm1(), shared @ hosts + at_home, layout.copies)

    def phases(self, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
        """The bytes [R, R] of a forward pass: tokens with their slots and weights, results, and experts.

        The backward pass sends as many the other way. A rank's own rows cross no link.
        """
        rows, row = self.rows.double().clone().fill_diagonal_(0), sizes.dim * sizes.element_size
        labels = 2 * sizes.top_k * max(sizes.element_size, 4)
        return rows * (row + labels), rows.T * row, self.copies.double() * sizes.expert_size * sizes.element_size

    def step_bytes(self, sizes: Sizes) -> Tensor:
        """[R, R], for both passes."""
        forward = torch.stack(self.phases(sizes)).sum(0)
        return forward + forward.T


def between_nodes(num_ranks: int, ranks_per_node: int) -> Tensor:
    """bool [R, R]: the pairs of ranks on different nodes."""
    nodes = torch.arange(num_ranks) // ranks_per_node
    return nodes[:, None] != nodes
