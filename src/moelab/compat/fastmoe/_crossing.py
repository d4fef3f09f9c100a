"""A layer's call over several ranks: FastMoE's nests, experts and settings, on `moelab.parallel`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import astuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from moelab.compat.fastmoe._comm import find_ranks
from moelab.compat.fastmoe._copies import fingerprint, with_parameters
from moelab.compat.fastmoe._mixing import Mix, Nest, tie
from moelab.compat.fastmoe._settings import Costs, ranks_per_step
from moelab.compat.fastmoe.fastermoe.config import switch_from_env
from moelab.gates.ids import tally
from moelab.ops.operands import follow_autocast
from moelab.parallel.dispatch import Dispatcher, Trip
from moelab.parallel.exchange import check_same, gather_counts
from moelab.parallel.experts import lend, shadow_numbers

Mixer = Callable[[Sequence[nn.Module] | None], Mix]  # for the given copies of experts, or else the rank's own


class Crossing:
    """Building it reads the `FMOE_FASTER_*` variables. `shadows` are the experts that the last call shadowed."""

    def __init__(self, num_expert: int, d_model: int, world_size: int) -> None:
        self.each, self.d_model, self.world_size = num_expert, d_model, world_size
        self.ranks_per_step = ranks_per_step(world_size)
        self.costs = Costs.from_env() if switch_from_env("FMOE_FASTER_SHADOW_ENABLE") else None
        self.shadows: list[int] = []
        self._agreed = False

    def __call__(
        self, x: Nest, ids: Tensor, weights: Tensor, mixer: Mixer, experts: Sequence[nn.Module], named: Tensor | None
    ) -> Nest:
        """Σₖ weights[t, k]·expert(x[t]), wherever the experts `ids` [T, K] are.

        `experts` are this rank's, or none if copies cannot stand in for them. `named`, bool [E], are the experts that
        the gate wants shadowed.
        """
        group = find_ranks(self.each, self.world_size, None).group
        assert group is not None
        self._agree(group, ids.device)
        ids = torch.where((ids >= 0) & (ids < self.each * self.world_size), ids.long(), -1)
        self.shadows, num_local = self._choose(ids, experts, named, group)
        local = shadow_numbers(ids, self.shadows) if self.shadows else None
        leaves, form = tree_flatten(x)
        dispatcher = Dispatcher(group, ranks_per_step=self.ranks_per_step)
        slots = ids if local is None else ids.masked_fill(local >= 0, -1)
        trip = Trip(dispatcher, list(map(_to_floats, leaves)), slots, weights, self.each)
        by_parameter = zip(*(expert.parameters() for expert in experts), strict=True) if self.shadows else ()
        lent = [lend(torch.stack(parameters), self.shadows, group) for parameters in by_parameter]
        own, forms = mixer(None), []

        def compute(tokens: list[Tensor], slots: Tensor, weights: Tensor, max_routes: int | None) -> list[Tensor]:
            arrived = tree_unflatten(list(map(_from_floats, tokens, leaves)), form)
            results, result_form = tree_flatten(own(arrived, slots, weights, max_routes))
            forms.append(result_form)
            return _settled(results, [*tokens, weights])

        trip.compute(compute)
        if local is None:
            return tree_unflatten(trip.combine(), forms[0])
        values = [wait() for wait in lent]
        copies = [with_parameters(experts[0], parameters) for parameters in zip(*values, strict=True)]
        at_home = _settled(tree_leaves(mixer(copies)(x, local, weights, num_local)), values)
        return tree_unflatten(list(map(torch.add, trip.combine(), at_home)), forms[0])

    def _agree(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """A launcher may not hand the variables to every node, and ranks with different schedules would hang."""
        if self._agreed:
            return
        own = [self.each, self.ranks_per_step, *((0, 0, 0, 0) if self.costs is None else astuple(self.costs))]
        table = gather_counts(torch.tensor(own, dtype=torch.float64, device=device), group)
        check_same("num_expert", table[:, 0].long().tolist())
        check_same("the ranks in a step (FMOE_FASTER_SCHEDULE_ENABLE and _GROUP_SIZE)", table[:, 1].long().tolist())
        check_same("FMOE_FASTER_SHADOW_ENABLE and the FMOE_FASTER_GLBPLC_* figures", table[:, 2:].tolist())
        self._agreed = True

    def _choose(
        self, ids: Tensor, experts: Sequence[nn.Module], named: Tensor | None, group: dist.ProcessGroup
    ) -> tuple[list[int], int]:
        """The experts that every rank copies for this call, and this rank's routes to them."""
        if self.costs is None:
            return [], 0
        counts = tally(ids.flatten(), total := self.each * self.world_size)
        wishes = torch.zeros_like(counts) if named is None else named.to(counts)
        table = gather_counts(torch.cat([counts, wishes, counts.new_full((1,), fingerprint(experts))]), group)
        demand, wishes, kinds = table.split(total, 1)
        if kinds.min() < 0 or kinds.min() != kinds.max():
            warnings.warn(
                "FMOE_FASTER_SHADOW_ENABLE is ignored: shadowing needs experts from expert= that differ only in the "
                "values of their parameters, with no buffers, hooks or overridden expert_fn",
                stacklevel=2,
            )
            return [], 0
        parameters = list(experts[0].parameters())
        sizes = self.d_model, sum(parameter.numel() for parameter in parameters), parameters[0].element_size()
        shadows = wishes.any(0).nonzero()[:, 0].tolist() or self.costs.choose(demand, *sizes)
        return shadows, int(demand[group.rank(), shadows].sum())


def _settled(results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """`results` in the same dtype and graph on every rank, even one whose experts handed back their zero rows."""
    return tie(list(map(follow_autocast, results)), inputs)


def _to_floats(leaf: Tensor) -> Tensor:
    """Only floats travel. An integer goes as two halves, which float64 holds exactly."""
    return leaf if leaf.is_floating_point() else torch.stack([leaf.long() >> 32, leaf.long() % 2**32], -1).double()


def _from_floats(rows: Tensor, leaf: Tensor) -> Tensor:
    return rows if leaf.is_floating_point() else ((rows[..., 0].long() << 32) + rows[..., 1].long()).to(leaf.dtype)
