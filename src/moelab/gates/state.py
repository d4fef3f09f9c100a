"""Advancing the gates' state, once per optimiser step."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moelab.gates.counting import Counter
from moelab.gates.gate import Gate
from moelab.gates.ranks import all_ranks


@torch.no_grad()
def update_gates(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> None:
    """Update each gate in `model` from what its backward passes counted since the last call.

    Call it after `optimizer.step()`. If torch.distributed is initialised, the counts are first summed
    over `group` (by default a sharded gate's pool, and else all ranks), so every rank of it must call.
    """
    gates = [module for module in model.modules() if isinstance(module, Gate)]
    totals: list[Tensor] = []
    pools: dict[str, list[Tensor]] = defaultdict(list)
    for gate in gates:
        for counter in (module for module in gate.modules() if isinstance(module, Counter)):
            if gate.update is not None:
                total = counter.on(gate.balance_bias.device)
                if ranks := group or gate.pool.group or all_ranks():
                    dist.all_reduce(total, group=ranks)
            if gate.update is not None or counter is not gate.counter:
                totals.append(counter.total)
            if counter.pool is not None:
                pools[counter.pool].append(counter.total)
    for members in pools.values():
        pooled = torch.stack([total.to(members[0].device) for total in members]).sum(0)
        for total in members:
            total.copy_(pooled)
    for gate in gates:
        if gate.update is not None:
            gate.balance_bias.copy_(gate.update(gate.balance_bias, gate.pending_demand))
    for total in totals:
        total.zero_()
