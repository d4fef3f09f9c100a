"""Sorting the routes by expert."""

import torch
from torch import Tensor

from moelab.kernels.reference.indices import assert_within
from moelab.routing import Plan


def make_plan(experts: Tensor, num_experts: int, num_rows: int) -> Plan:
    """Sort the routes `experts` [T, K] by expert into `num_rows` ≤ T·K rows. An id must be in [0, E), or -1."""
    experts = assert_within("expert ids", experts, num_experts)
    filled = experts >= 0
    keys, routes = torch.where(filled, experts, num_experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(keys[:num_rows], torch.arange(num_experts + 1, device=keys.device), out_int32=True)
    rows = torch.empty_like(routes).scatter_(0, routes, torch.arange(len(routes), device=keys.device))
    rows, routes = rows.view(experts.shape), routes[:num_rows]
    rows = torch.where(filled & (rows < num_rows), rows, -1)
    return Plan(routes.int(), (routes // experts.shape[1]).int(), rows.int(), offsets)


def blocked_plan(experts: Tensor, num_experts: int, num_rows: int, height: int) -> tuple[Tensor, ...]:
    """The tensors of `make_plan`, then the `blocks` and `counters` of a `BlockedPlan`. Spare blocks are zero."""
    plan = make_plan(experts, num_experts, num_rows)
    ends = plan.offsets.tolist()
    blocks = [[e, first, ends[e + 1]] for e in range(num_experts) for first in range(ends[e], ends[e + 1], height)]
    spare = [[0, 0, 0]] * (min(num_rows, num_rows // height + num_experts) - len(blocks))
    listed = plan.offsets.new_tensor(blocks + spare).view(-1, 3), plan.offsets.new_tensor([len(blocks), 0, 0])
    return plan.routes, plan.tokens, plan.rows, plan.offsets, *listed
