"""OpenAI's triton_kernels: its sort, and two `matmul_ogs` that gather, activate and scatter."""

import triton
import triton.language as tl
from torch import Tensor
from triton_kernels.matmul_ogs import FnSpecs, FusedActivation, matmul_ogs
from triton_kernels.routing import routing_from_bitmatrix
from triton_kernels.topk import topk_forward

from moelab.lab.bench.cases import Inputs
from moelab.lab.bench.contenders import Contender, interleaved, with_int32_ids


# Its own SwiGLU is GPT-OSS's, which adds 1 to the up half. `repr` becomes part of the kernel's name.
@triton.jit(repr=lambda _: "swiglu")
def _plain_swiglu(pre: tl.tensor) -> tl.tensor:
    gate, up = tl.split(tl.reshape(pre, (pre.shape[0], pre.shape[1] // 2, 2)))
    return gate / (1 + tl.exp(-gate)) * up


_SWIGLU = FusedActivation(FnSpecs("plain_swiglu", _plain_swiglu, ()), (), 2)


def _with_scores(inputs: Inputs) -> Inputs:
    """It reads the routing weights from a row of scores for each token, as a router leaves them."""
    scores = inputs.weights.new_zeros(len(inputs.x), len(inputs.w1)).scatter_(1, inputs.experts, inputs.weights)
    return with_int32_ids(inputs._replace(weights=scores))


def _forward(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, scores: Tensor) -> Tensor:
    top_k = experts.shape[1]
    weights, _, bits = topk_forward(scores, top_k, apply_softmax=False, y_indx=experts)  # given ids, it selects nothing
    routes, gather, scatter = routing_from_bitmatrix(bits, weights, experts, len(w1), top_k)
    hidden = matmul_ogs(x, w1.mT, None, routes, gather_indx=gather, fused_activation=_SWIGLU)
    return matmul_ogs(hidden, w2.mT, None, routes, scatter_indx=scatter, gammas=routes.gate_scal)


def contender() -> Contender:
    return Contender(_forward, True, arrange_w1=interleaved, arrange_batch=_with_scores)
