"""Liger's fused experts."""

from liger_kernel.ops import fused_moe_kernels as kernels
from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

from moelab.lab.bench.contenders import Contender, with_int32_ids
from moelab.lab.bench.peers.tuning import hasten, narrow

# Its whole search compiles 240 kernels for each shape. These are the 24 with its widest tiles.
_ROWS = {"BLOCK_N": [128], "BLOCK_K": [64], "num_stages": [3, 4]}
_WEIGHTS = {"BLOCK_M": [128], "BLOCK_N": [128], "BLOCK_K": [32]}
_SEARCHES = {
    "_fused_up_proj_swiglu_kernel": _ROWS,
    "_fused_down_proj_kernel": _ROWS,
    "_moe_bwd_down_proj_kernel": _ROWS,
    "_moe_bwd_dX_expanded_kernel": _ROWS,
    "_moe_bwd_dW1_kernel": _WEIGHTS,
    "_moe_bwd_dW2_kernel": _WEIGHTS,
    "_token_gather_weighted_sum_kernel": {"BLOCK_H": [512], "BLOCK_K": [2, 8], "num_warps": [4]},
}
_TOLERANCE = 0.03  # it sums the routing weights' gradient in bfloat16


def contender() -> Contender:
    for name, allowed in _SEARCHES.items():
        tuner = getattr(kernels, name)
        narrow(tuner, **allowed)
        hasten(tuner)
        tuner.cache.clear()  # or the tiles that won at one token would serve every batch size
    # It reads the number of tiles on the host, so no graph captures it.
    return Contender(LigerFusedMoEFunction.apply, False, _TOLERANCE, arrange_batch=with_int32_ids)
