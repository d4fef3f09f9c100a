"""`fmoe.distributed`: data parallelism in which each parameter has a group of its own."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from moelab.compat.fastmoe.layers import FMoE
from moelab.gates.ranks import Ranks

_hooks = WeakTensorKeyDictionary()  # a model that is wrapped again must not be scaled twice


class DistributedGroupedDataParallel(nn.Module):
    """After `allreduce_params`, gradients are those of the mean of the losses over the ranks' batches.

    A parameter's `dp_comm` tag, by default "dp", names the ranks that hold copies of it. A tag without a group,
    such as "none", means that it has no copies. Untagged experts that all those ranks share out get "none".

    Args:
        module: the model.
        auto_allreduce: must be False.
        need_sync: whether to start by copying parameters and buffers from the first rank of their groups.
        groups: `<tag>_group`. Those of "dp", "gate", "moe" and "world" are all ranks unless given.
    """

    def __init__(self, module: nn.Module, auto_allreduce: bool = False, need_sync: bool = True, **groups: Any) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
        if auto_allreduce:
            raise ValueError(f"auto_allreduce must be False, got {auto_allreduce!r}; call allreduce_params() instead")
        if unknown := [name for name in groups if not name.endswith("_group")]:
            raise TypeError(f"the other arguments must be named <tag>_group, got {unknown}")
        if not dist.is_initialized():
            raise RuntimeError("DistributedGroupedDataParallel needs torch.distributed to be initialised")
        given = {name.removesuffix("_group"): Ranks.of(group).group for name, group in groups.items()}
        self.module = module
        self.comms: dict[str, Any] = dict.fromkeys(("dp", "gate", "moe", "world"), dist.group.WORLD)
        self.comms |= {tag: group for tag, group in given.items() if group is not None}
        self._scales = dict(self._find_scales())
        for parameter, scale in self._scales.items():
            _scale_gradients(parameter, scale)
        if need_sync:
            self._sync_params()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @torch.no_grad()
    def allreduce_params(
        self, no_scale: bool = False, reduce_after: bool = False, fp32_allreduce: bool = False
    ) -> None:
        """Average each gradient over its group. A missing one counts as zero, and stays None if no rank has it.

        Args:
            no_scale: give the sum of the ranks' own gradients instead.
            reduce_after: divide after adding, not before.
            fp32_allreduce: add in at least fp32.
        """
        buckets = defaultdict(list)
        for parameter in self.module.parameters():
            if no_scale and parameter.grad is not None and parameter in self._scales:
                parameter.grad.div_(self._scales[parameter])
            if parameter.requires_grad and _tag(parameter) in self.comms:
                buckets[_tag(parameter), parameter.dtype, parameter.device].append(parameter)
        for (tag, dtype, _), parameters in buckets.items():
            group, wide = self.comms[tag], torch.promote_types(dtype, torch.float32) if fp32_allreduce else dtype
            _reduce(parameters, group, wide, 1 if no_scale else group.size(), reduce_after)

    allreduce_gradients = allreduce_params

    @torch.no_grad()
    def _sync_params(self) -> None:
        tags = {parameter: _tag(parameter) for parameter in self.module.parameters()}
        for tensor, tag in (dict(_buffer_tags(self.module, "dp")) | tags).items():
            if tag in self.comms:
                first = tensor.detach().contiguous()
                dist.broadcast(first.view(-1).view(torch.uint8), group=self.comms[tag], group_src=0)
                tensor.copy_(first)

    def _find_scales(self) -> Iterator[tuple[Tensor, float]]:
        """For gates and experts, the factor after which a mean over the copies is a mean over the batches.

        An expert's gradient is already a sum over its `moe_group`, and the ranks of a `slice_group` each have a part
        of one batch's gradient.
        """
        alone = {dist.get_rank()}
        for layer in (module for module in self.module.modules() if isinstance(module, FMoE)):
            slices = alone if layer.slice_group is None else _members(layer.slice_group)
            sources = alone if layer.world_size == 1 else _members(layer.moe_group or dist.group.WORLD)
            for parameters, served in ((layer.gate.parameters(), alone), (layer._expert_parameters(), sources)):
                for parameter in parameters:
                    copies = _members(self.comms[tag]) if (tag := _tag(parameter)) in self.comms else alone
                    if len(copies & served) > 1:
                        if hasattr(parameter, "dp_comm") or not copies <= served:
                            raise ValueError(
                                f"the group of {tag!r} would make different experts of a layer equal; "
                                "give its mark_parallel_comm() the tag of the ranks that hold the same ones"
                            )
                        parameter.dp_comm, copies = "none", alone  # type: ignore[attr-defined]
                    batches = _span(copies, served) / _span(copies & slices, served & slices)
                    yield parameter, len(copies) / batches


def _members(group: Any) -> set[int]:
    return set(dist.get_process_group_ranks(group))


def _span(first: set[int], second: set[int]) -> int:
    """The number of ranks in the part of a grid that two of this rank's groups span."""
    return len(first) * len(second) // len(first & second)


def _tag(tensor: Tensor, default: str = "dp") -> str:
    return getattr(tensor, "dp_comm", default)


def _buffer_tags(module: nn.Module, outer: str) -> Iterator[tuple[Tensor, str]]:
    """A buffer goes with the parameters of the nearest module that has any, and with "dp" if their tags differ."""
    tags = {_tag(parameter) for parameter in module.parameters()} or {outer}
    tag = tags.pop() if len(tags) == 1 else "dp"
    yield from ((buffer, _tag(buffer, tag)) for buffer in module.buffers(recurse=False))
    for child in module.children():
        yield from _buffer_tags(child, tag)


def _scale_gradients(parameter: Tensor, scale: float) -> None:
    """In the backward pass, so that reducing after every micro-batch gives what reducing once does."""
    if parameter in _hooks:
        _hooks.pop(parameter).remove()
    if scale != 1 and parameter.is_floating_point():
        trained = parameter.requires_grad  # a frozen parameter takes no hook, but may thaw
        _hooks[parameter] = parameter.requires_grad_().register_hook(partial(_scaled, scale))
        parameter.requires_grad_(trained)


def _scaled(scale: float, grad: Tensor | None) -> Tensor | None:
    return None if grad is None else grad * scale


def _reduce(parameters: list[nn.Parameter], group: Any, dtype: torch.dtype, divisor: int, divide_last: bool) -> None:
    """One all-reduce, which also counts the ranks that have each gradient."""
    present = [parameter.grad is not None for parameter in parameters]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]
    flat = torch.cat([*(grad.flatten() for grad in grads), grads[0].new_tensor(present)]).to(dtype)
    dist.all_reduce(flat if divide_last else flat.div_(divisor), group=group)
    *parts, holders = (flat.div_(divisor) if divide_last else flat).split([*map(torch.numel, grads), len(grads)])
    anywhere = present if all(present) else holders.bool().tolist()
    for parameter, grad, part, used in zip(parameters, grads, parts, anywhere, strict=True):
        if used:
            parameter.grad = grad.copy_(part.view_as(grad))
