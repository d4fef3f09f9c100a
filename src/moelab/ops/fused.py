"""`fused_moe`, the public call."""

from functools import partial

import torch
from torch import Tensor

from moelab.ops.backends import check_backend
from moelab.ops.chunks import check_chunk_tokens, in_chunks, takes_chunks
from moelab.ops.operands import check_kinds, check_shapes, count_rows, in_one_dtype, with_weighed_inputs
from moelab.ops.passes import compute_output, forward, plain_forward, twin
from moelab.ops.plain import is_plain, is_transformed, wants_grad


def fused_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    backend: str = "auto",
    max_routes: int | None = None,
    weigh_inputs: bool = False,
    chunk_tokens: int | None = None,
) -> Tensor:
    """y[t] = Σₖ weights[t, k]·(w2[e]·activation(w1[e]·x[t] + b1[e]) + b2[e]), with e = experts[t, k].

    Differentiable in everything but `experts`. Under autocast it runs in the autocast dtype.

    Args:
        x: [T, D] tokens.
        w1: [E, 2I, D] with the gate half first, or [E, I, D] for an ungated activation.
        w2: [E, O, I].
        experts: int32 or int64 [T, K]. Ids may repeat. -1 is an empty slot, and any other outside [0, E) an error.
        weights: [T, K] of any floating dtype, applied in fp32.
        b1: [E, 2I] or [E, I].
        b2: [E, O].
        activation: "swiglu", "geglu", "geglu_tanh", "gelu", "gelu_tanh", "relu" or "relu2".
        backend: "auto", "reference", "triton" or "cuda".
        max_routes: a bound on the filled slots, which then sizes the buffers in place of T·K. Should there
            be more, the last in order of expert and token are treated as empty.
        weigh_inputs: apply each weight to the expert's input, as Llama 4 does, instead of its output.
        chunk_tokens: when no gradient is wanted, take at most so many tokens at a time, so that no buffer but
            the output grows with T. `max_routes` then bounds each chunk's filled slots, as a bound on all does.

    Returns:
        [T, O] in the dtype of `x`.
    """
    check_backend(backend)
    given = check_shapes(x, w1, w2, experts, weights, b1, b2, activation)
    check_kinds(given)
    num_rows = count_rows(experts, max_routes)
    check_chunk_tokens(chunk_tokens)
    keep = wants_grad(x, w1, w2, weights, b1, b2)

    if not keep and takes_chunks(chunk_tokens, x):
        _, w1, w2, b1, b2 = in_one_dtype(x[:0], w1, w2, b1, b2)  # autocast casts these once, and the tokens by chunks
        whole = partial(
            fused_moe,
            b1=b1,
            b2=b2,
            activation=activation,
            backend=backend,
            max_routes=max_routes,
            weigh_inputs=weigh_inputs,
        )
        return in_chunks(lambda x, *routes: whole(x, w1, w2, *routes), x, experts, weights, chunk_tokens)

    x, w1, w2, b1, b2 = in_one_dtype(x, w1, w2, b1, b2)
    weights = (weights.double() if x.dtype == torch.float64 else weights.float()).contiguous()

    def run(x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        tensors = x.contiguous(), w1, w2, experts.contiguous(), weights, b1, b2
        if is_transformed():
            return twin(*tensors, activation, num_rows)
        call = (plain_forward if keep else compute_output) if is_plain(*tensors) else forward
        return call(*tensors, activation, backend, num_rows, keep)[0]

    return with_weighed_inputs(run, x, experts, weights) if weigh_inputs else run(x, experts, weights)
