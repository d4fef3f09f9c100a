"""`fmoe.layers`: the layer that takes any gate and any experts."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from moelab.checks import check_count, check_ids, check_tensor
from moelab.compat.fastmoe.functions import AllGather, Slice, prepare_forward
from moelab.compat.fastmoe.gates import NaiveGate
from moelab.compat.fastmoe.linear import FMoELinear
from moelab.gates.ranks import Ranks

__all__ = ["FMoE", "FMoELinear", "mark_module_parallel_comm"]

Nest = Any  # a tensor, or lists, tuples and dicts of tensors that have as many rows
Factory = Callable[..., nn.Module]


def mark_module_parallel_comm(module: nn.Module, comm: str) -> None:
    """Tag each parameter with `dp_comm`, the name of the group that averages its gradient."""
    for parameter in module.parameters():
        parameter.dp_comm = comm  # type: ignore[attr-defined]


class FMoE(nn.Module):
    """Gate the tokens, run each one's experts, and add up their weighted outputs.

    Args:
        num_expert: the number of experts, unless `expert` is a list.
        d_model: the width that the gate and the experts are built for.
        world_size: must be 1.
        mp_group: the old name of `slice_group`.
        slice_group: ranks that hold the same tokens. Each computes an equal part, and all get the whole.
        moe_group: only stored.
        top_k: experts per token.
        gate: a class or function, called with (d_model, num_expert, world_size, top_k).
        expert: a function from `d_model` to a module that is called as (rows, count [1]), or a list of
            them. With None, a subclass sets `experts` to one module that is called as (rows, counts [n]).
        gate_hook: called with (ids, weights, None).
        mask: [T]. A token with a value m other than 0 skips the experts, and `mask_dict[m]`, or else
            zero, stands for their outputs.
        mask_dict: without it the mask is ignored.
        gate_bias: goes to a gate that takes it.
    """

    experts: Any

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        world_size: int = 1,
        mp_group: "dist.ProcessGroup | None" = None,
        slice_group: "dist.ProcessGroup | None" = None,
        moe_group: "dist.ProcessGroup | None" = None,
        top_k: int = 2,
        gate: Factory = NaiveGate,
        expert: Factory | Sequence[Factory] | None = None,
        gate_hook: Callable[[Tensor, Tensor, None], object] | None = None,
        mask: Tensor | None = None,
        mask_dict: Mapping[int, Tensor | float] | None = None,
        gate_bias: bool = True,
    ) -> None:
        super().__init__()
        num_expert = len(expert) if isinstance(expert, Sequence) else num_expert
        for name, count in (("num_expert", num_expert), ("d_model", d_model), ("world_size", world_size)):
            check_count(name, count)
        if world_size > 1:
            raise NotImplementedError(f"FMoE keeps all experts on one rank, so world_size must be 1, got {world_size}")
        self.num_expert, self.d_model, self.world_size, self.top_k = num_expert, d_model, world_size, top_k
        self.slice_group, self.moe_group = slice_group if mp_group is None else mp_group, moe_group
        self.slice_size = Ranks.of(self.slice_group).size
        self.slice_rank = 0 if self.slice_group is None else self.slice_group.rank()
        self.gate_hook, self.mask, self.mask_dict = gate_hook, mask, mask_dict
        self.experts_fused = expert is None
        if expert is not None:
            factories = expert if isinstance(expert, Sequence) else [expert] * num_expert
            self.experts = nn.ModuleList(_factory("expert", factory)(d_model) for factory in factories)
        self.gate = _build_gate(_factory("gate", gate), (d_model, num_expert, world_size), top_k, gate_bias)

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        experts = getattr(self, "experts", None) or []
        for module in experts if isinstance(experts, list) else [experts]:
            mark_module_parallel_comm(module, expert_dp_comm)
        mark_module_parallel_comm(self.gate, "gate")

    def expert_fn(self, inp: Nest, fwd_expert_count: Tensor) -> Nest:
        """Run the experts on rows that are sorted by expert. Their counts [n] are on the CPU."""
        if not hasattr(self, "experts"):
            raise ValueError("this FMoE has no experts: pass expert=, or set self.experts in a subclass")
        if self.experts_fused:
            return self.experts(inp, fwd_expert_count)
        counts = torch.as_tensor(fwd_expert_count)
        parts = tree_map(lambda rows: iter(rows.split(counts.tolist())), inp)
        outputs = [self.expert_fn_single(tree_map(next, parts), count, j) for j, count in enumerate(counts.split(1))]
        return tree_map(lambda *pieces: torch.cat(pieces), *outputs)

    def expert_fn_single(self, inp: Nest, fwd_expert_count: Tensor, idx: int) -> Nest:
        return self.experts[idx](inp, fwd_expert_count)

    def forward(self, moe_inp: Nest) -> Nest:
        """[T, D] to [T, O], or a nest of such tensors if the gate and the experts take one."""
        num_tokens = _num_rows("the input", moe_inp)
        mask = self._token_mask(num_tokens)
        x = self._over_slices(Slice, moe_inp)
        ids, weights = self.gate(x)
        if self.gate_hook is not None:
            self.gate_hook(ids, weights, None)
        ids, weights = _by_token(ids, weights, num_tokens // self.slice_size)
        if mask is None:
            y = self._mix(x, ids, weights)
        else:
            mask = mask.to(ids.device).view(self.slice_size, len(ids), 1)[self.slice_rank]
            y = self._mix(x, ids.masked_fill(mask != 0, -1), weights)
            y = tree_map(lambda output: self._fill_masked(output, mask, weights), y)
        return self._over_slices(AllGather, y)

    def _mix(self, x: Nest, ids: Tensor, weights: Tensor) -> Nest:
        """Σₖ weights[t, k]·expert(x[t]) over the filled slots of `ids` [T, K]."""
        slots, _, _, counts, num_rows = prepare_forward(ids, self.num_expert, self.world_size)
        routes = (slots // ids.shape[1], slots % ids.shape[1])
        # A row for each slot: were a token's rows gathered from one, their gradients would be added atomically.
        rows = tree_map(lambda tokens: tokens[:, None].expand(*ids.shape, *tokens.shape[1:])[routes], x)
        outputs = self.expert_fn(rows, counts)
        if (returned := _num_rows("the experts' output", outputs)) != num_rows:
            raise ValueError(f"the experts took {num_rows} rows but returned {returned}")

        def combine(output: Tensor) -> Tensor:
            scale = weights[routes].to(torch.promote_types(output.dtype, torch.float32))
            terms = output * scale.view(-1, *[1] * (output.dim() - 1))
            return terms.new_zeros(*ids.shape, *terms.shape[1:]).index_put(routes, terms).sum(1).to(output.dtype)

        return tree_map(combine, outputs)

    def _over_slices(self, function: type[torch.autograd.Function], nest: Nest) -> Nest:
        if self.slice_size == 1:
            return nest
        return tree_map(lambda rows: function.apply(rows, self.slice_rank, self.slice_size, self.slice_group), nest)

    def _token_mask(self, num_tokens: int) -> Tensor | None:
        if self.mask is None:
            return None
        if self.mask_dict is None:
            warnings.warn("mask is ignored without a mask_dict; with mask_dict={} masked tokens get zero", stacklevel=2)
            return None
        check_tensor("mask", self.mask)
        if self.mask.numel() != num_tokens:
            raise ValueError(f"mask must have an entry for each of {num_tokens} tokens, got {list(self.mask.shape)}")
        return self.mask.flatten()

    def _fill_masked(self, y: Tensor, mask: Tensor, weights: Tensor) -> Tensor:
        for key, value in (self.mask_dict or {}).items():
            filler = weights.sum(1, keepdim=True).to(y.dtype) * torch.as_tensor(value, dtype=y.dtype, device=y.device)
            y = torch.where(mask == key, filler, y)
        return y


def _factory(name: str, factory: Factory) -> Factory:
    if isinstance(factory, nn.Module) or not callable(factory):
        raise TypeError(f"{name} must be a class or a function that builds a module, got {type(factory).__name__}")
    return factory


def _build_gate(factory: Factory, sizes: tuple[int, int, int], top_k: int, gate_bias: bool) -> nn.Module:
    """Options go by name where the gate has one for them, since `FasterGate`'s fourth argument is its node."""
    names = _parameters(factory)
    offered = {"top_k": top_k, "topk": top_k, "gate_bias": gate_bias}
    bound = getattr(factory, "keywords", {})  # by functools.partial
    options = {name: value for name, value in offered.items() if name in names and name not in bound}
    return factory(*sizes, **options) if names & {"top_k", "topk"} else factory(*sizes, top_k, **options)


def _parameters(factory: Factory) -> set[str]:
    """The names that `factory` takes. A gate class is taken to hand its `**kwargs` to its parent."""
    while isinstance(factory, partial):
        factory = factory.func
    if not isinstance(factory, type):
        return set(inspect.signature(factory).parameters)
    names: set[str] = set()
    for constructor in (vars(parent)["__init__"] for parent in factory.__mro__ if "__init__" in vars(parent)):
        names |= set(inspect.signature(constructor).parameters)
        if not inspect.getfullargspec(constructor).varkw:
            break
    return names


def _num_rows(name: str, nest: Nest) -> int:
    leaves = tree_leaves(nest)
    for leaf in leaves:
        check_tensor(f"each part of {name}", leaf)
    if len({leaf.shape[:1] for leaf in leaves}) != 1 or leaves[0].dim() == 0:
        raise ValueError(f"{name} must be tensors with as many rows, got {[list(leaf.shape) for leaf in leaves]}")
    return len(leaves[0])


def _by_token(ids: Tensor, weights: Tensor, num_tokens: int) -> tuple[Tensor, Tensor]:
    """A gate's results as [T, K]. Gates written for early FastMoE return flat ids and weights [T, 1, K]."""
    check_ids("the gate's ids", ids)
    check_tensor("the gate's weights", weights)
    top_k = ids.shape[1] if ids.dim() == 2 else max(ids.numel() // max(num_tokens, 1), 1)
    if not ids.numel() == weights.numel() == num_tokens * top_k:
        raise ValueError(
            f"the gate must return ids and weights [{num_tokens}, K], got {list(ids.shape)} and {list(weights.shape)}"
        )
    return ids.reshape(num_tokens, top_k), weights.reshape(num_tokens, top_k)
