"""FastMoE's gates (He et al. 2021), as that library meant them. `num_experts` counts those of all ranks."""

import math
import warnings
from collections.abc import Iterable

from moelab.gates.balance import FirstChoiceBalanceLoss
from moelab.gates.blind import FirstExpert
from moelab.gates.capacity import DropSharedOverflow, RandomRouting
from moelab.gates.gate import Gate
from moelab.gates.presets.options import GROUPS, ROUTER, SELECTION, Options
from moelab.gates.presets.registry import Refusals, preset
from moelab.gates.ranks import Ranks
from moelab.gates.reroute import NodeBudget, Swipe

_REROUTES: Refusals = {GROUPS: "it reroutes tokens to experts of any group"}


@preset(router_bias=True, balance_weight=0.0)
def naive(options: Options) -> Gate:
    """Top-k with a softmax over the chosen logits, and no loss."""
    return options.gate(select=options.selection(by_logit=True))


@preset(capacity_factor=1.2, router_bias=True)
def dc(options: Options, *, random_routing: bool = True) -> Gate:
    """GShard's gate, with a capacity that all the ranks of `group` share."""
    drops = None
    if options.group is not None and options.capacity_factor != math.inf:
        if options.drop_order != "position":
            raise ValueError(f"drop_order={options.drop_order!r} makes no sense over a group: ranks share counts only")
        drops = [DropSharedOverflow(options.capacity_factor, Ranks.of(options.group), top_k=options.top_k)]
    skips = [RandomRouting()] if random_routing else []
    return options.gate(before_drops=skips, drops=drops, balance=FirstChoiceBalanceLoss)


@preset({(*ROUTER, *SELECTION): "it has no router"}, balance_weight=0.0)
def zero(options: Options) -> Gate:
    """Every slot goes to expert 0 with weight 1/k: a test of the worst load."""
    return options.without_router(FirstExpert(options.top_k))


@preset(_REROUTES, router_bias=True, balance_weight=0.0)
def swipe(options: Options, *, num_ranks: int | None = None) -> Gate:
    """SWIPE (Ma et al. 2022): a route to a full rank moves to one with room."""
    ranks = _ranks(options, num_ranks)
    if ranks.size == 1:
        warnings.warn("swipe balances ranks, so with one rank it is plain top-k; set num_ranks", stacklevel=3)
    return options.gate(before_drops=[Swipe(options.num_experts, ranks)], weigh=options.weights(default="after"))


@preset(_REROUTES, router_bias=True)
def faster(
    options: Options,
    *,
    num_ranks: int | None = None,
    ranks_per_node: int | None = None,
    outgoing_fraction: float = 0.14,
    rank_by: str = "probability",
    shadowed: Iterable[int] = (),
) -> Gate:
    """FasterMoE's topology-aware gate (He et al. 2022): a budget on the routes that leave a node."""
    ranks = _ranks(options, num_ranks)
    if ranks_per_node is None:
        ranks_per_node = max(ranks.size // 2, 1) if ranks.group is None else 8
    budget = NodeBudget(
        options.num_experts, ranks, ranks_per_node, outgoing_fraction, rank_by=rank_by, shadowed=shadowed
    )
    if ranks.size <= ranks_per_node:
        warnings.warn(
            f"{ranks.size} ranks fit one node of ranks_per_node={ranks_per_node}, so faster is plain top-k",
            stacklevel=3,
        )
    return options.gate(before_drops=[budget], weigh=options.weights(default="after"), balance=FirstChoiceBalanceLoss)


def _ranks(options: Options, num_ranks: int | None) -> Ranks:
    """The group's ranks, or else virtual ones: by default four, or as many of them as divide the experts."""
    if options.renormalize in (True, "before"):
        raise ValueError('a rerouted token must be renormalised over its final experts: use renormalize="after"')
    if options.group is None:
        return Ranks(math.gcd(options.num_experts, 4) if num_ranks is None else num_ranks)
    if num_ranks is not None:
        raise ValueError("num_ranks makes virtual ranks and group names real ones; give one of them")
    return Ranks.of(options.group)
