"""lmdeploy's fused experts: in 16 bits, and W8A8 with a scale for each token and channel."""

from lmdeploy.pytorch.kernels.cuda.moe.fused_moe import fused_moe, fused_moe_kernel
from lmdeploy.pytorch.kernels.cuda.moe.w8a8 import fused_moe_w8a8, fused_moe_w8a8_kernel
from lmdeploy.pytorch.kernels.cuda.w8a8_triton_kernels import per_token_quant_int8
from torch import Tensor

from moelab.kernels.weight import Weight
from moelab.lab.bench.contenders import Contender
from moelab.lab.bench.eight_bit import eight_bit_contender
from moelab.lab.bench.peers.tuning import hasten


def _plain(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    return fused_moe(x, w1, w2, weights, experts, experts.shape[1])


def _w8a8(x: Tensor, w1: Weight, w2: Weight, experts: Tensor, weights: Tensor) -> Tensor:
    """With the arguments of `routed_experts`. It quantises the tokens too, as moelab's call does."""
    factors, dtype = (w1.values, w1.scales, w2.values, w2.scales), w1.values.dtype
    tokens = per_token_quant_int8(x, 1e-7, quant_dtype=dtype)
    return fused_moe_w8a8(*tokens, *factors, weights, experts, experts.shape[1], out_dtype=x.dtype, quant_dtype=dtype)


def contender() -> Contender:
    hasten(fused_moe_kernel)
    return Contender(_plain, True)


def quantized_contender(scheme: str, w1: Tensor, w2: Tensor) -> Contender:
    hasten(fused_moe_w8a8_kernel)
    return eight_bit_contender(scheme, w1, w2, _w8a8)
