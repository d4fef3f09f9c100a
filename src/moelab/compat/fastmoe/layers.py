"""`fmoe.layers`: the layer that takes any gate and any experts."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from moelab.checks import check_count, check_ids, check_tensor
from moelab.compat.fastmoe._crossing import Crossing
from moelab.compat.fastmoe._mixing import ExpertFn, Mix, Nest, mix, num_rows, one_by_one, tie
from moelab.compat.fastmoe.functions import AllGather, MOEGather, MOEScatter, Slice, ensure_comm, prepare_forward
from moelab.compat.fastmoe.gates import FasterGate, NaiveGate
from moelab.compat.fastmoe.linear import FMoELinear
from moelab.gates.ranks import Ranks
from moelab.ops.ids import checked_ids

__all__ = ["FMoE", "FMoELinear", "mark_module_parallel_comm"]

Factory = Callable[..., nn.Module]


def mark_module_parallel_comm(module: nn.Module, comm: str) -> None:
    """Tag each parameter with `dp_comm`, the name of the group that averages its gradient."""
    for parameter in module.parameters():
        parameter.dp_comm = comm  # type: ignore[attr-defined]


def _fmoe_general_global_forward(
    inp: Nest, gate: Tensor, expert_fn: ExpertFn, num_expert: int, world_size: int, **kwargs: Any
) -> Nest:
    """The unweighted output [T·K, ...] for each slot of the ids `gate` [T, K]; zero for -1. It is a collective.

    Subclasses with a `forward` of their own import it. Of `kwargs`, only the modules `experts` are used.
    """
    slots, sent, received, counts, total = prepare_forward(gate, num_expert, world_size)
    tokens = slots // (gate.shape[1] if gate.dim() == 2 else 1)
    rows = tree_map(lambda leaf: MOEScatter.apply(leaf, tokens, sent, received, total, world_size), inp)
    experts = kwargs.get("experts", getattr(expert_fn, "__self__", None))
    outputs = tie(expert_fn(rows, counts), [*tree_leaves(rows), *_parameters_of(experts)])
    return tree_map(lambda leaf: MOEGather.apply(leaf, slots, sent, received, gate.numel(), world_size), outputs)


class FMoE(nn.Module):
    """Gate the tokens, run each one's experts, and add up their weighted outputs.

    Above one rank a call is a collective, and so is its backward pass. Building it reads `FMOE_FASTER_*`.

    Args:
        num_expert: the number of this rank's experts, unless `expert` is a list.
        d_model: the width that the gate and the experts are built for.
        world_size: the ranks that share out the experts.
        mp_group: the old name of `slice_group`.
        slice_group: ranks that hold the same tokens. Each computes an equal part, and all get the whole.
        moe_group: those ranks, by default all. The layer gives it to `ensure_comm`, for its gate.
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
            ensure_comm(None, moe_group)
        self._crossing = Crossing(num_expert, d_model, world_size)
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

    @property
    def shadowed(self) -> list[int]:
        """The experts that the last call shadowed."""
        return list(self._crossing.shadows)

    def mark_parallel_comm(self, expert_dp_comm: str = "none") -> None:
        for parameter in self._expert_parameters():
            parameter.dp_comm = expert_dp_comm  # type: ignore[attr-defined]
        mark_module_parallel_comm(self.gate, "gate")

    def expert_fn(self, inp: Nest, fwd_expert_count: Tensor) -> Nest:
        """Run the experts on rows that are sorted by expert. Their counts [n] are on the CPU."""
        if not hasattr(self, "experts"):
            raise ValueError("this FMoE has no experts: pass expert=, or set self.experts in a subclass")
        if self.experts_fused:
            return self.experts(inp, fwd_expert_count)
        return one_by_one(self.expert_fn_single, inp, torch.as_tensor(fwd_expert_count))

    def expert_fn_single(self, inp: Nest, fwd_expert_count: Tensor, idx: int) -> Nest:
        return self.experts[idx](inp, fwd_expert_count)

    def forward(self, moe_inp: Nest) -> Nest:
        """[T, D] to [T, O], or a nest of such tensors if the gate and the experts take one."""
        num_tokens = num_rows("the input", moe_inp)
        mask = self._token_mask(num_tokens)
        if self.world_size > 1:
            ensure_comm(None, self.moe_group)
        x = self._over_slices(Slice, moe_inp)
        ids, weights = self.gate(x)
        if self.gate_hook is not None:
            self.gate_hook(ids, weights, None)
        ids, weights = _by_token(ids, weights, num_tokens // self.slice_size, self.top_k)
        if mask is None:
            y = self._mix(x, ids, weights)
        else:
            mask = mask.to(ids.device).view(self.slice_size, len(ids), 1)[self.slice_rank]
            y = self._mix(x, ids.masked_fill(mask != 0, -1), weights)
            y = tree_map(lambda output: self._fill_masked(output, mask, weights), y)
        return self._over_slices(AllGather, y)

    def _mix(self, x: Nest, ids: Tensor, weights: Tensor) -> Nest:
        """Σₖ weights[t, k]·expert(x[t]) over the filled slots of `ids` [T, K]."""
        if self.world_size == 1:
            return self._mixer(None)(x, ids, weights, None)
        ids = checked_ids("the gate's ids", ids, self.num_expert * self.world_size)
        # Whether the result has a gradient must not depend on which experts get rows.
        weights = tie(weights, self._expert_parameters())
        named = self.gate.shadowed if isinstance(self.gate, FasterGate) else None
        return self._crossing(x, ids, weights, self._mixer, self._plain_experts(), named)

    def _mixer(self, copies: Sequence[nn.Module] | None) -> Mix:
        """`_mix` over this rank's experts alone, or over `copies` of shadowed ones."""
        if copies is None:
            return partial(mix, self.expert_fn, self.num_expert)
        return partial(mix, partial(one_by_one, lambda rows, count, j: copies[j](rows, count)), len(copies))

    def _plain_experts(self) -> list[nn.Module]:
        """The experts, if all that `expert_fn` does is to call each on its rows; and else none."""
        methods = [getattr(method, "__func__", None) for method in (self.expert_fn, self.expert_fn_single)]
        return [] if self.experts_fused or methods != [FMoE.expert_fn, FMoE.expert_fn_single] else list(self.experts)

    def _expert_parameters(self) -> Iterator[nn.Parameter]:
        return _parameters_of(getattr(self, "experts", None))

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
    names = _arguments(factory) - ({"top_k", "topk"} if _takes_k_by_position(factory) else set())
    offered = {"top_k": top_k, "topk": top_k, "gate_bias": gate_bias}
    bound = getattr(factory, "keywords", {})  # by functools.partial
    options = {name: value for name, value in offered.items() if name in names and name not in bound}
    return factory(*sizes, **options) if names & {"top_k", "topk"} else factory(*sizes, top_k, **options)


def _takes_k_by_position(factory: Factory) -> bool:
    """FastMoE passes it so, whatever the gate calls it, and whatever names its `**kwargs` would pass on."""
    own = inspect.signature(factory).parameters
    fourth = next(iter(list(own.values())[3:]), None)
    if fourth is None or fourth.kind is not fourth.POSITIONAL_OR_KEYWORD or own.keys() & {"top_k", "topk"}:
        return False
    return fourth.name == "k" or (fourth.default is fourth.empty and "node_rank" not in _arguments(factory))


def _arguments(factory: Factory) -> set[str]:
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


def _parameters_of(experts: object) -> Iterator[nn.Parameter]:
    for module in experts if isinstance(experts, list | tuple) else [experts]:
        if isinstance(module, nn.Module):
            yield from module.parameters()


def _by_token(ids: Tensor, weights: Tensor, num_tokens: int, top_k: int) -> tuple[Tensor, Tensor]:
    """A gate's results as [T, K]. Gates written for early FastMoE return flat ids and weights [T, 1, K]."""
    check_ids("the gate's ids", ids)
    check_tensor("the gate's weights", weights)
    if ids.dim() == 2:
        top_k = ids.shape[1]
    elif num_tokens:
        top_k = max(ids.numel() // num_tokens, 1)
    elif weights.dim() > 1:  # a rank without tokens needs the K of the others
        top_k = weights.shape[-1]
    if not ids.numel() == weights.numel() == num_tokens * top_k:
        raise ValueError(
            f"the gate must return ids and weights [{num_tokens}, K], got {list(ids.shape)} and {list(weights.shape)}"
        )
    return ids.reshape(num_tokens, top_k), weights.reshape(num_tokens, top_k)
