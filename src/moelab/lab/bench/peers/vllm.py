"""vLLM's fused experts, with the tiles that it ships or chooses."""

from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

from moelab.lab.bench.contenders import Contender, with_int32_ids


def _forward(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    return fused_experts(x, w1, w2, weights, experts)


def contender() -> Contender:
    return Contender(_forward, True, arrange_batch=with_int32_ids)
