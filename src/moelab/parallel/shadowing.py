"""Which experts to shadow, by FasterMoE's cost model (He et al., PPoPP 2022, section 4.1).

A shadowed expert's weights go to every rank, its tokens stay where they are, and its gradients are summed at its owner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moelab.checks import check_count, check_ids, check_number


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

        orders, peaks = _candidates(demand.long())
        # Every number of shadows is priced: where ranks tie for the largest load, the first shadow gains nothing.
        costs = route * peaks.double() + 2 * transfer * torch.arange(peaks.shape[1], device="cpu").double()
        count, order = divmod(int(costs.T.argmin()), len(orders))
        return sorted(orders[order, :count].tolist())


def _candidates(demand: Tensor) -> tuple[Tensor, Tensor]:
    """Two orders [2, E] in which to shadow the experts, and the largest load [2, E + 1] with the first 0, 1, ... done.

    The paper's takes the busiest expert next. The other takes the one that draws the most routes from elsewhere to
    the rank that has the most left, which is better where a rank is busy with several.
    """
    num_ranks, num_experts = demand.shape
    experts = torch.arange(num_experts, device="cpu")
    owners, totals = experts // (num_experts // num_ranks), demand.sum(0)
    start = totals.view(num_ranks, -1).sum(1)

    relief, places = (totals - demand[owners, experts]).view(num_ranks, -1).sort(dim=1, descending=True, stable=True)
    left = (start[:, None] - relief.cumsum(1) + relief).masked_fill(relief == 0, -1)
    priorities = torch.stack([totals, left.scatter(1, places, left).flatten()])
    orders = priorities.argsort(dim=1, descending=True, stable=True)

    changes = demand.T.clone(memory_format=torch.contiguous_format)
    changes[experts, owners] -= totals
    peaks = changes[orders].cumsum_(1).add_(start).amax(2)
    return orders, torch.cat([start.max().expand(2, 1), peaks], 1)


def _check_demand(demand: Tensor) -> None:
    check_ids("demand", demand)
    if demand.dim() != 2 or demand.numel() == 0 or demand.shape[1] % demand.shape[0]:
        raise ValueError(f"demand must be [ranks, experts] with as many experts on each rank, got {list(demand.shape)}")
    if demand.device.type != "cpu":
        raise ValueError(f"demand must be on the CPU, got {demand.device}")
    if (least := int(demand.min())) < 0:
        raise ValueError(f"demand must not be negative, got {least}")
