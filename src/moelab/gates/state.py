"""Advancing the gates' state, once for each optimiser step.

Backward passes count (see `counting`), and an update turns the counts into the next bias. torch calls a hook of ours
after the step of every optimiser, and the hook updates the gates that this optimiser trains. `update_gates` does the
same on demand. Whichever comes first after a backward pass makes the update, and the others find it made.
"""

import inspect
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from moelab.gates.counting import Counter
from moelab.gates.ranks import all_ranks

Groups = Sequence["dist.ProcessGroup"]  # a sum goes over each in turn


@dataclass
class _Clock:
    """What the host knows of a gate's updates. It is not in the gate, since a copy or a pickle must start afresh.

    Attributes:
        layer: the module whose parameters tell which optimiser trains the gate.
        mover: who made the last update: an optimiser, or `update_gates`.
        group: the ranks that `update_gates` last named, or else those of the DDP around the gate.
        summed: the ranks of the last update.
        before: over ranks, the gate's state before the last update.
    """

    layer: weakref.ref[nn.Module]
    mover: weakref.ref[Any] | None = None
    group: "dist.ProcessGroup | None" = None
    summed: Groups = ()
    before: list[Tensor] = field(default_factory=list)


# In the order of their making, which is the same on all ranks.
_CLOCKS: weakref.WeakKeyDictionary[Any, _Clock] = weakref.WeakKeyDictionary()


def follow_optimizers(gate: nn.Module, layer: nn.Module) -> None:
    """From now on `gate` advances with the optimiser that trains `layer`. A `Gate` first names itself as its layer."""
    _install_hooks()
    if gate is layer:
        _CLOCKS[gate] = _Clock(weakref.ref(layer))
    for inner in filter(_CLOCKS.__contains__, gate.modules()):
        _CLOCKS[inner].layer = weakref.ref(layer)


@torch.no_grad()
def update_gates(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> None:
    """Update each gate in `model` from what its backward passes counted, unless an optimiser's step just has.

    If torch.distributed is initialised, the counts are first summed over the ranks that train the gate, so all of them
    must call. `group` names those ranks, for the optimiser's later steps too.
    """
    gates = [module for module in model.modules() if module in _CLOCKS and _has_state(module)]
    for gate in gates if group is not None else ():
        clock = _CLOCKS[gate]
        clock.group = group
        if clock.before and _made_by_another(gate, update_gates) and list(clock.summed) != [group]:
            for tensor, old in zip(_state(gate), clock.before, strict=True):  # the step could not know the ranks
                tensor.copy_(old)
    _update([gate for gate in gates if not _made_by_another(gate, update_gates)], update_gates)


@cache
def _install_hooks() -> None:
    register_optimizer_step_post_hook(_after_step)
    register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(wrapper: nn.Module, name: str, model: nn.Module | None) -> None:
    """Neither wrapper tells the modules inside of itself."""
    ddp, peft = isinstance(wrapper, nn.parallel.DistributedDataParallel), type(wrapper).__module__.startswith("peft.")
    for gate in filter(_CLOCKS.__contains__, model.modules()) if (ddp or peft) and model is not None else ():
        if peft:
            gate.adapted = True  # type: ignore[assignment]
        elif _CLOCKS[gate].group is None:
            _CLOCKS[gate].group = getattr(wrapper, "process_group", None)


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    gates = [gate for gate in list(_CLOCKS) if _has_state(gate) and not _made_by_another(gate, optimizer)]
    if gates and not _within_another_step():
        held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        ids, kinds = set(map(id, held)), set(map(_kind, held))
        trained = [gate for gate in gates if _trains(optimizer, gate, ids, kinds)]
        _update(trained, optimizer, overflow=getattr(optimizer, "found_inf", None))


def _within_another_step() -> bool:
    """An optimiser may step others. Inside ZeRO's, each rank steps different parameters."""
    frame, steps = inspect.currentframe(), 0
    while frame := frame and frame.f_back:
        steps += frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper"
    return steps > 1


def _kind(tensor: Tensor) -> tuple[torch.dtype, torch.device]:
    return tensor.dtype, tensor.device


def _trains(optimizer: Optimizer, gate: nn.Module, ids: set[int], kinds: set[Any]) -> bool:
    """Whether it is the optimiser of the gate's layer. One that is frozen, or trained in copies, goes with any."""
    clock = _CLOCKS[gate]
    own = [parameter for parameter in (clock.layer() or gate).parameters() if parameter.requires_grad]
    last = clock.mover and clock.mover()
    if not ids.isdisjoint(map(id, own)):
        return True
    # Master copies are of another dtype or device. Otherwise, a gradient shows that the layer awaits its own optimiser.
    awaits = any(parameter.grad is not None and _kind(parameter) in kinds for parameter in own)
    unclaimed = gate.training and _has_counted(gate) and not isinstance(last, Optimizer)
    return not awaits and (last is optimizer or unclaimed)


def _counters(gate: nn.Module) -> list[Counter]:
    return [module for module in gate.modules() if isinstance(module, Counter)]


def _state(gate: Any) -> list[Tensor]:
    return [*gate.buffers(), *(counter.on(gate.balance_bias.device) for counter in _counters(gate))]


def _has_state(gate: Any) -> bool:
    return gate.update is not None or len(_counters(gate)) > 1


def _has_counted(gate: nn.Module) -> bool:
    return any(counter.touched for counter in _counters(gate))


def _made_by_another(gate: nn.Module, mover: object) -> bool:
    """The same mover always goes again: the host does not see a CUDA graph count, and an idle rank must join in."""
    last = _CLOCKS[gate].mover
    return last is not None and last() not in (mover, None) and not _has_counted(gate)


def _ranks(gate: Any) -> Groups:
    """Those that average the gate's gradients, as far as they show."""
    if (everyone := all_ranks()) is None:
        return []
    if group := _CLOCKS[gate].group or gate.pool.group:
        return [group]
    mesh = getattr(next(gate.parameters(), None), "device_mesh", None)  # FSDP2's
    return [everyone] if mesh is None else mesh.get_all_groups()


def _is_held(gate: Any) -> bool:
    """An adapter saves only what PEFT trains, so the state of a gate that it has frozen would be lost."""
    return gate.adapted and not min((parameter.requires_grad for parameter in gate.parameters()), default=False)


@torch.no_grad()
def _update(gates: Iterable[Any], mover: object, overflow: Tensor | None = None) -> None:
    """Nothing is read on the host. `overflow` is 1 if GradScaler has told a fused optimiser to skip this step."""
    counters = {gate: _counters(gate) for gate in gates}
    moving = [gate for gate in counters if gate.update is not None and not _is_held(gate)]
    pools: dict[str, list[Tensor]] = defaultdict(list)
    for gate in moving:
        if gate.balance_bias.itemsize < 4:  # a loader has cast it without asking the gate
            gate.balance_bias = gate.balance_bias.float()
        clock, state = _CLOCKS[gate], _state(gate)
        clock.summed = _ranks(gate)
        clock.before = [tensor.clone() for tensor in state] if clock.summed else []
        for counter in counters[gate]:
            for group in clock.summed:
                dist.all_reduce(counter.total, group=group)
            if counter.pool is not None:
                pools[counter.pool].append(counter.total)
    for members in pools.values():
        pooled = torch.stack([total.to(members[0].device) for total in members]).sum(0)
        for total in members:
            total.copy_(pooled)
    for gate in moving:
        # Without tokens there was no step, whatever the gate's own rule would make of no counts.
        stepped = gate.pending_demand.any()
        for counter in counters[gate]:
            stepped = stepped if counter is gate.counter else stepped | counter.total.any()
        stepped = stepped if overflow is None else stepped & (overflow.to(stepped.device) == 0).all()
        others = [(buffer, buffer.clone()) for buffer in gate.buffers() if buffer is not gate.balance_bias]
        bias = gate.update(gate.balance_bias.clone(), gate.pending_demand)
        gate.balance_bias.copy_(torch.where(stepped, bias, gate.balance_bias))
        for buffer, old in others:
            buffer.copy_(torch.where(stepped, buffer, old))
    for gate, own in counters.items():
        _CLOCKS[gate].mover = weakref.ref(mover)
        for counter in own:
            counter.reset_parameters()
