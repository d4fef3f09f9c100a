"""Which experts to shadow, by FasterMoE's cost model (He et al., PPoPP 2022, section 4.1).

A shadowed expert's weights go to every rank, its tokens stay where they are, and its gradients are summed at its owner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moelab.checks import check_count, check_ids, check_number

_MOVES = 3  # of the local search; few, since the device waits for it on every call


@dataclass(frozen=True)
class Shadowing:
    """Shadows the experts whose weights are cheaper to send than their tokens are to wait for.

    `bandwidth` is the bytes a second that one rank exchanges with the others, and `flops` the floating-point
    operations a second that it sustains in the experts. Only their ratio affects the choice.
    """

    bandwidth: float
    flops: float

    def __post_init__(self) -> None:
        check_number("bandwidth", self.bandwidth, positive=True)
        check_number("flops", self.flops, positive=True)

    def choose(self, demand: Tensor, dim: int, expert_size: int, element_size: int) -> list[int]:
        """The experts to shadow, in ascending order: none, unless that lowers the cost of a training step.

        `demand` [R, E], on the CPU, counts the routes from each rank to each expert; expert e is on rank e // (E / R).
        An expert has `expert_size` parameters, and they and the tokens take `element_size` bytes an element.

        With r shadows a step costs c B + 2 r m, where B is the most routes that any rank then computes, c is the time
        of one route (three passes through the expert, four exchanges) and m that of sending one expert.
        """
        _check_demand(demand)
        check_count("dim", dim)
        check_count("expert_size", expert_size)
        check_count("element_size", element_size)
        route = 6 * expert_size / self.flops + 4 * dim * element_size / self.bandwidth
        transfer = expert_size * element_size / self.bandwidth

        with torch.device("cpu"):  # whatever the default device
            return _Search(demand.long(), 2 * transfer / route).best().nonzero()[:, 0].tolist()


class _Search:
    """For the set of shadows, bool [E], with the lowest cost in routes: the largest load, and `price` a shadow."""

    def __init__(self, demand: Tensor, price: float) -> None:
        (num_ranks, num_experts), self.price = demand.shape, price
        self.experts, self.totals = torch.arange(num_experts), demand.sum(0)
        self.by_owner, owners = self.experts.view(num_ranks, -1), self.experts // (num_experts // num_ranks)
        self.start, self.siblings = self.totals[self.by_owner].sum(1), self.by_owner[owners]
        self.changes = demand.T.clone(memory_format=torch.contiguous_format)  # [E, R]: what a shadow does to the loads
        self.changes[self.experts, owners] -= self.totals
        self.relief = -self.changes[self.experts, owners]

    def best(self) -> Tensor:
        chosen = self._greedy()
        for _ in range(_MOVES):
            if (better := self._neighbour(chosen)) is None:
                break
            chosen = better
        return chosen

    def _cost(self, loads: Tensor, count: Tensor) -> Tensor:
        return loads.amax(-1).double() + self.price * count.double()

    def _greedy(self) -> Tensor:
        """The best start of two orders.

        The paper's takes the busiest expert next. The other takes the one that draws the most routes from elsewhere
        to the rank that has the most left, which is better where a rank is busy with several.
        """
        relief, places = self.relief[self.by_owner].sort(dim=1, descending=True, stable=True)
        left = (self.start[:, None] - relief.cumsum(1) + relief).masked_fill(relief == 0, -1)
        priorities = torch.stack([self.totals, left.scatter(1, places, left).flatten()])
        orders = priorities.argsort(dim=1, descending=True, stable=True)
        # Every number of shadows is priced: where ranks tie for the largest load, the first shadow gains nothing.
        costs = self._cost(self.changes[orders].cumsum_(1).add_(self.start), self.experts + 1)
        last, order = divmod(int(costs.T.argmin()), len(orders))
        return torch.isin(self.experts, orders[order, : last + 1]) & (costs.min() < self.start.max())

    def _neighbour(self, chosen: Tensor) -> Tensor | None:
        """The best set with one expert more, one fewer, or another of the same owner, if it is cheaper."""
        held, signs = self.experts[chosen], 1 - 2 * chosen.long()
        loads, count = self.start + self.changes[held].sum(0), chosen.sum()
        rows, columns = (~chosen[self.siblings[held]]).nonzero().T
        out, into = held[rows], self.siblings[held[rows], columns]
        flips = self._cost(loads + signs[:, None] * self.changes, count + signs)
        costs = torch.cat([flips, self._cost(loads - self.changes[out] + self.changes[into], count)])
        if costs.min() >= self._cost(loads, count):
            return None
        moves = torch.stack([torch.cat([self.experts, out]), torch.cat([self.experts, into])], 1)
        return chosen ^ torch.isin(self.experts, moves[costs.argmin()])


def _check_demand(demand: Tensor) -> None:
    check_ids("demand", demand)
    if demand.dim() != 2 or demand.numel() == 0 or demand.shape[1] % demand.shape[0]:
        raise ValueError(f"demand must be [ranks, experts] with as many experts on each rank, got {list(demand.shape)}")
    if demand.device.type != "cpu":
        raise ValueError(f"demand must be on the CPU, got {demand.device}")
    if (least := int(demand.min())) < 0:
        raise ValueError(f"demand must not be negative, got {least}")
