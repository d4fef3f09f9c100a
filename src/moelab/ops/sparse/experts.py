"""`fused_moe`'s result, computed as MegaBlocks' dMoE computes it."""

from torch import Tensor

from moelab.kernels.activations import Activation, find_activation
from moelab.ops.operands import check_kinds, check_shapes, in_one_dtype
from moelab.ops.sparse.placement import gather, place, scatter
from moelab.ops.sparse.products import Layout, dsd, sdd


def sparse_moe(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    experts: Tensor,
    weights: Tensor,
    *,
    block_size: int,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    activation: str = "swiglu",
    backend: str = "auto",
    max_routes: int | None = None,
    weigh_inputs: bool = False,
) -> Tensor:
    """Padded gather, sdd, activation, dsd and padded scatter. The other arguments are `fused_moe`'s."""
    check_kinds(check_shapes(x, w1, w2, experts, weights, b1, b2, activation))
    x, w1, w2, b1, b2 = in_one_dtype(x, w1, w2, b1, b2)

    placement = place(experts, w1.shape[0], block_size=block_size, max_routes=max_routes, backend=backend)
    layout = Layout(placement, w2.shape[2])
    before, after = (weights, None) if weigh_inputs else (None, weights)
    hidden = _up_project(gather(x, placement, before), w1, b1, layout, find_activation(activation))
    return scatter(dsd(hidden, w2.mT, layout, bias=b2), placement, after)


def _up_project(rows: Tensor, w1: Tensor, b1: Tensor | None, layout: Layout, activation: Activation) -> Tensor:
    if not activation.gated:
        return activation(sdd(rows, w1.mT, layout, bias=b1))
    if activation.interleaved:
        raise ValueError("block-sparse experts take no interleaved weights")
    # The gate and up halves get a product each, so that their blocks line up whatever I is.
    (w_gate, w_up), (b_gate, b_up) = w1.chunk(2, 1), (None, None) if b1 is None else b1.chunk(2, 1)
    return activation.gating(sdd(rows, w_gate.mT, layout, bias=b_gate), sdd(rows, w_up.mT, layout, bias=b_up))
