"""SonicMoE: the steps of its top-K layer that follow the router.

Its public call for given ids allows any number of experts for each token, and so sums their rows more slowly.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

from quack import autotuner, gemm_interface
from sonicmoe import functional
from sonicmoe.enums import ActivationType
from sonicmoe.functional.reduction_over_k_gather import token_gather_sum_kernel
from torch import Tensor

from moelab.lab.bench.contenders import Contender, interleaved, with_int32_ids
from moelab.lab.bench.peers.tuning import hasten


def _layer(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    (tokens, top_k), routes, num_experts = experts.shape, experts.numel(), len(w1)
    counts, offsets = experts.new_empty(num_experts), experts.new_empty(num_experts + 1)
    indices = [experts.new_empty(routes) for _ in range(3)]
    functional.TC_topk_router_metadata_triton(experts, num_experts, counts, offsets, *indices)
    fixed_k = top_k, *indices, None, False, ActivationType.SWIGLU
    inference, concatenated = not x.requires_grad, False
    hidden, pre = functional._UpProjection.apply(
        x, w1.permute(1, 2, 0), None, offsets, routes, *fixed_k, inference, concatenated
    )
    return functional._DownProjection.apply(hidden, pre, w2.permute(1, 2, 0), None, weights, offsets, tokens, *fixed_k)


def contender() -> Contender:
    # QuACK would start eight compilers, one after the other, for each search. The warm-up does their work sooner.
    os.environ.setdefault("QUACK_COMPILE_WORKERS", "1")
    hasten(token_gather_sum_kernel)
    return Contender(_layer, False, arrange_w1=interleaved, arrange_batch=with_int32_ids)


@contextmanager
def share_of_search(index: int, count: int) -> Iterator[None]:
    """Try only every `count`-th config from `index` on, so that so many processes compile them all between them."""

    def share(prune: Callable[..., list[Any]], *arguments: Any, **options: Any) -> list[Any]:
        configs = prune(*arguments, **options)
        return configs[index % len(configs) :: count]

    products = gemm_interface.gemm_tuned, gemm_interface.gemm_gated_tuned, gemm_interface.gemm_dgated_tuned
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(autotuner, "_gpu_warmup"))
        for tuner in (*products, token_gather_sum_kernel):
            prune = partial(share, tuner.early_config_prune)
            stack.enter_context(mock.patch.multiple(tuner, early_config_prune=prune, cache={}, cache_results=False))
        yield
