"""From tokens to sorted rows, and back."""

from torch import Tensor

from moelab.kernels import extension, triton
from moelab.kernels.cuda.operands import suit_rows
from moelab.kernels.extension import hopper
from moelab.kernels.triton.plan import BlockedPlan
from moelab.kernels.triton.tiles import block_height
from moelab.routing import Plan


def make_plan(experts: Tensor, num_experts: int, num_rows: int) -> BlockedPlan:
    if num_experts > extension.MAX_EXPERTS:
        return triton.make_plan(experts, num_experts, num_rows)
    height = block_height(num_rows, num_experts)
    routes, tokens, rows, offsets, blocks, num_blocks = extension.blocked_plan(experts, num_experts, num_rows, height)
    return BlockedPlan(routes, tokens, rows, offsets, blocks, num_blocks, height)


def combine(source: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
    return hopper.sum_rows(source, weights, plan.rows) if suit_rows(source) else triton.combine(source, weights, plan)
