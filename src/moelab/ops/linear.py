"""One product with the experts' weights, for callers that cannot use the fused pair."""

from dataclasses import replace

import torch
from torch import Tensor

from moelab.checks import check_tensor
from moelab.ops.backends import load_kernels, running_on
from moelab.ops.operands import check_kinds
from moelab.ops.plain import refuse_transforms


def expert_linear(x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, tokens: Tensor) -> Tensor:
    """y[r] = weight[e]·x[tokens[r]] + bias[e], with e = experts[r]; zero for id -1 or no such token. Forward only.

    `x` is [T, M], `weight` [E, N, M], `bias` [E, N], and `experts` and `tokens` [R]. The result is [R, N].
    """
    given = {"x": x, "weight": weight, "experts": experts, "tokens": tokens} | ({} if bias is None else {"bias": bias})
    for name, tensor in given.items():
        check_tensor(name, tensor)
    check_kinds(given, {"weight": (x.dtype,), "bias": (x.dtype,), "tokens": (torch.int32, torch.int64)})
    if x.dim() != 2 or weight.dim() != 3 or weight.shape[2] != x.shape[1] or weight.numel() == 0:
        raise ValueError(f"x must be [T, M] and the weight [E, N, M], got {list(x.shape)} and {list(weight.shape)}")
    if bias is not None and bias.shape != weight.shape[:2]:
        raise ValueError(f"the bias must be [E, N] = {list(weight.shape[:2])}, got {list(bias.shape)}")
    if experts.dim() != 1 or tokens.shape != experts.shape:
        raise ValueError(f"experts and tokens must both be [R], got {list(experts.shape)} and {list(tokens.shape)}")
    refuse_transforms("expert_linear", x, weight, bias)
    real = (tokens >= 0) & (tokens < x.shape[0])
    experts, tokens = torch.where(real, experts, -1), torch.where(real, tokens, 0).int()
    with torch.no_grad():
        return _forward(x.contiguous(), weight, None if bias is None else bias.contiguous(), experts, tokens)


@torch.library.custom_op("moelab::expert_linear", mutates_args=())
def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, tokens: Tensor) -> Tensor:
    kernels = load_kernels("auto", x.device, x.dtype)
    if len(experts) == 0 or len(x) == 0:
        return x.new_zeros(len(experts), weight.shape[1])
    with running_on(x.device):
        plan = kernels.make_plan(experts[:, None], len(weight), len(experts))
        plan = replace(plan, tokens=tokens.index_select(0, plan.routes))
        return kernels.combine(kernels.matmul(x, weight, bias, plan, gather=True), None, plan)


@_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, experts: Tensor, tokens: Tensor) -> Tensor:
    return x.new_empty(experts.shape[0], weight.shape[1])
