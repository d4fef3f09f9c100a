"""The modelled time of a sharded layer on a cluster. Notebook 09 states the model and checks it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.checks import check_count, check_number
from moelab.lab.traffic import Layout, Sizes, Traffic, between_nodes
from moelab.parallel.shadowing import Shadowing


class StepTime(NamedTuple):
    """Seconds of both passes: the busiest rank's experts, the four exchanges of tokens, and the two of experts."""

    compute: float
    tokens: float
    weights: float

    def total(self, stages: int = 1) -> float:
        """In a pipeline of so many equal stages, all but one stage's worth of the shorter part is hidden."""
        shorter, longer = sorted((self.compute, self.tokens))
        return longer + shorter / stages + self.weights


@dataclass(frozen=True)
class Cluster:
    """
    Attributes:
        ranks_per_node: neighbouring ranks share a node.
        inside: bytes a second between a rank and the rest of its node, in each direction.
        outside: bytes a second through a network card, in each direction.
        flops: what a rank sustains in the experts.
        ranks_per_card: the ranks that share a network card.
        latency: seconds that an exchange takes beyond its bytes.
    """

    ranks_per_node: int
    inside: float
    outside: float
    flops: float
    ranks_per_card: int = 1
    latency: float = 0.0

    def __post_init__(self) -> None:
        for name in ("ranks_per_node", "ranks_per_card"):
            check_count(name, getattr(self, name))
        for name in ("inside", "outside", "flops", "latency"):
            check_number(name, getattr(self, name), positive=name != "latency")

    def exchange(self, sent: Tensor) -> float:
        """Seconds for the bytes `sent` [R, R]: those of the slowest port. Switches never limit."""
        sent, far = sent.double().clone().fill_diagonal_(0), between_nodes(len(sent), self.ranks_per_node)
        if not sent.any():
            return 0.0
        near_ports, far_ports = (torch.stack([part.sum(0), part.sum(1)]) for part in (sent * ~far, sent * far))
        cards = F.pad(far_ports, (0, -len(sent) % self.ranks_per_card)).unflatten(1, (-1, self.ranks_per_card)).sum(2)
        return self.latency + max(float(near_ports.max()) / self.inside, float(cards.max()) / self.outside)

    def step(self, traffic: Traffic, sizes: Sizes) -> StepTime:
        there, back, weights = map(self.exchange, traffic.phases(sizes))
        compute = 6 * sizes.expert_size * float(traffic.routes.sum(0).max()) / self.flops
        return StepTime(compute, 2 * (there + back), 2 * weights)

    def shadows(self, demand: Tensor, sizes: Sizes) -> Layout:
        """What the layer would shadow for the routes `demand` [R, E], given the bandwidth of the slowest link."""
        num_ranks, num_experts = demand.shape
        policy = Shadowing(self.outside if num_ranks > self.ranks_per_node else self.inside, self.flops)
        chosen = policy.choose(demand.double().round().long(), sizes.dim, sizes.expert_size, sizes.element_size)
        return Layout.shadowed(num_ranks, num_experts, chosen)
