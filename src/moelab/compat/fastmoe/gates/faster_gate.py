"""FasterMoE's topology-aware gate (He et al. 2022, §4.3)."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import check_choice, check_count, check_number, check_tensor
from moelab.compat.fastmoe._comm import find_ranks, get_moe_group, own_rank, share
from moelab.compat.fastmoe.fastermoe.config import count_from_env, float_from_env
from moelab.compat.fastmoe.gates import _stages
from moelab.compat.fastmoe.gates.naive_gate import NaiveGate
from moelab.gates.factor import Factor
from moelab.gates.ids import tally
from moelab.gates.ranks import Ranks
from moelab.gates.reroute import limit_remote


class FasterGate(NaiveGate):
    """Top-k, where at most ⌊fraction·T⌋ routes leave the node. The others take local experts, or -1 if none is free.

    Building it reads `FMOE_TOPO_OUTGOING_FRACTION` (0.14) and `FMOE_TOPO_GPUS_PER_NODE` (8).

    Args:
        node_rank: this rank's node. By default it follows from the rank in `group`.
        rank_by: whether the largest "probability" or "logit" gets to leave first.
        shadow_mask: bool [E], or [W] for whole ranks: the experts that every node has a copy of. They count as local.
        policy_fn: returns more such experts on each call, which makes the gate a collective. It takes
            (sent, received, n, W, d_model, True), where row r of `sent` and `received` [W, W, n] holds
            the two counts that `count_by_gate` gives rank r for the unrestricted choices.

    Attributes:
        mask: bool [E], the experts of other nodes.
        ogn_ratio: the fraction.
        shadowed: bool [E], the experts that the last call took for shadowed. A layer that shadows copies these.
    """

    def __init__(
        self,
        d_model: int,
        n_expert: int,
        world_size: int,
        node_rank: int | None = None,
        gate_bias: bool = True,
        *,
        top_k: int = 2,
        rank_by: str = "probability",
        shadow_mask: Tensor | None = None,
        policy_fn: Callable[[Tensor, Tensor, int, int, int, bool], Tensor] | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__(d_model, n_expert, world_size, top_k, gate_bias)
        check_choice("rank_by", rank_by, ("probability", "logit"))
        per_node = _ranks_per_node()
        if node_rank is None:
            if world_size > per_node and group is None and get_moe_group() is None:
                raise ValueError(f"{world_size} ranks span several nodes: give node_rank, or initialise a group first")
            node_rank = own_rank(find_ranks(n_expert, world_size, group)) // per_node if world_size > per_node else 0
        last = math.ceil(world_size / per_node) - 1
        check_count(f"node_rank, with {world_size} ranks and {per_node} to a node,", node_rank, minimum=0, maximum=last)
        self.node_rank, self.ne_per_node = node_rank, per_node * n_expert
        self.ogn_ratio = float_from_env("FMOE_TOPO_OUTGOING_FRACTION", 0.14)
        check_number("FMOE_TOPO_OUTGOING_FRACTION", self.ogn_ratio)
        # Not a buffer: DistributedDataParallel would give every node the mask of the first.
        self.mask = torch.arange(self.tot_expert, device="cpu") // self.ne_per_node != node_rank
        self.rank_by, self.shadow_mask, self.policy_fn, self._given = rank_by, shadow_mask, policy_fn, Ranks.of(group)
        self.shadowed = torch.zeros_like(self.mask)

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scores = _stages.score(self.gate, self._tokens(inp))
        ids = _stages.choose(scores, self.top_k)
        self.set_loss(_stages.balance_loss(scores, ids))
        local = self._local(ids, inp.shape[-1]).expand(len(ids), -1)
        values = scores.logits if self.rank_by == "logit" else scores.probabilities
        budget = ids.new_full((1,), Factor(self.ogn_ratio).floor(len(ids)))
        ids = limit_remote(ids, values.detach(), local, ids.new_zeros(len(ids)), budget)
        weights = _stages.weigh(scores, ids).masked_fill(ids < 0, 0)
        _stages.warn_if_constant(weights)
        return ids, weights.to(inp.dtype)

    def _local(self, ids: Tensor, d_model: int) -> Tensor:
        """bool [E], the experts that a route reaches without leaving the node."""
        self.mask = self.mask.to(ids.device)
        self.shadowed = torch.zeros_like(self.mask)
        if self.shadow_mask is not None:
            self.shadowed |= self._as_mask("shadow_mask", self.shadow_mask)
        if self.policy_fn is not None:
            each, size = self.num_expert, self.world_size
            ranks = find_ranks(each, size, self._given.group)
            sent = share(ranks, ids, self.tot_expert, lambda: tally(ids.flatten(), self.tot_expert))
            sent = sent.contiguous().view(size, size, each)
            shadowed = self.policy_fn(sent, sent.transpose(0, 1).contiguous(), each, size, d_model, True)
            self.shadowed |= self._as_mask("the result of policy_fn", shadowed)
        return ~self.mask | self.shadowed

    def _as_mask(self, name: str, mask: Tensor) -> Tensor:
        check_tensor(name, mask)
        if mask.dtype != torch.bool or mask.numel() not in (self.tot_expert, self.world_size):
            wanted = f"bool [{self.tot_expert}] or [{self.world_size}]"
            raise ValueError(f"{name} must be {wanted}, got {mask.dtype} {list(mask.shape)}")
        return mask.to(self.mask.device).flatten().repeat_interleave(self.tot_expert // mask.numel())


def gen_faster_gate(rank: int) -> Callable[..., FasterGate]:
    """A `gate` for `FMoE` that builds the `FasterGate` of the node which holds `rank`."""
    check_count("rank", rank, minimum=0)
    return partial(_build, rank)


def _build(
    rank: int, d_model: int, n_expert: int, world_size: int, top_k: int = 2, gate_bias: bool = True
) -> FasterGate:
    return FasterGate(d_model, n_expert, world_size, rank // _ranks_per_node(), gate_bias, top_k=top_k)


def _ranks_per_node() -> int:
    return count_from_env("FMOE_TOPO_GPUS_PER_NODE", 8)
