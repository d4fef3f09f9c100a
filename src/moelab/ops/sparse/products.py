"""`Layout`, `sdd`, `dsd` and `dds`. The letters say whether the result, left and right factor are sparse or dense.

The sparse matrix S is [R, E·N]. A dense matrix that spans the E·N is a stack of one matrix for each expert, as the
experts' weights are. Dense factors have any strides. Under autocast a product runs in the autocast dtype.
"""

from torch import Tensor

from moelab.ops.operands import follow_autocast
from moelab.ops.plain import refuse_transforms
from moelab.ops.sparse import product_passes
from moelab.ops.sparse.arguments import check_floats, check_size
from moelab.ops.sparse.placement import Placement, check_placement
from moelab.routing import Topology

Size = tuple[str, int | None]


class Layout:
    """The blocks of a matrix S [R, E·N] in which each expert's rows meet only its own N = `width` columns.

    S's values are a plain tensor [B, block_size, block_size] in the order of `topology`, so any elementwise function
    applies to them. No product reads the columns past an expert's N, or the blocks past the last.
    """

    def __init__(self, placement: Placement, width: int) -> None:
        check_placement(placement)
        check_size("width", width)
        if placement.block_size is None:
            raise ValueError("a Layout needs rows that are padded to blocks: give place() a block_size")
        self.placement, self.width, self.block_size = placement, width, placement.block_size
        height, span = placement.routes.shape[0] // self.block_size, (width + self.block_size - 1) // self.block_size
        indices = product_passes.topology(placement.ends, self.block_size, height, span, placement.backend)
        self.topology = Topology(*indices)


def sdd(left: Tensor, right: Tensor, layout: Layout, *, bias: Tensor | None = None) -> Tensor:
    """The values of `layout`'s blocks in `left` [R, M] times `right` [E, M, N], plus `bias` [E, N]."""
    experts, rows, width = _sizes(layout)
    inner = _check_dense("left", left, layout, rows, ("M", None))
    _check_dense("right", right, layout, experts, inner, width)
    left, right = _alike(left=left, right=right)
    bias = _checked_bias(bias, right, layout, experts, width)
    return product_passes.sdd(left, right, bias, list(layout.topology), layout.block_size, layout.placement.backend)


def dsd(data: Tensor, right: Tensor, layout: Layout, *, bias: Tensor | None = None, transpose: bool = False) -> Tensor:
    """S times `right` [E, N, M] plus `bias` [E, M]: [R, M]. With `transpose`, Sᵀ times `right` [R, M]: [E, N, M]."""
    experts, rows, width = _sizes(layout)
    _check_data(data, layout)
    outer = _check_dense("right", right, layout, *([rows] if transpose else [experts, width]), ("M", None))
    data, right = _alike(data=data, right=right)
    indices, backend = list(layout.topology), layout.placement.backend
    if not transpose:
        return product_passes.dsd(data, right, _checked_bias(bias, right, layout, experts, outer), indices, backend)
    if bias is not None:
        raise ValueError("bias is added to each expert's rows, so it cannot go with transpose=True")
    return product_passes.dsd_transposed(data, right, indices, layout.width, backend)


def dds(left: Tensor, data: Tensor, layout: Layout, *, transpose: bool = False) -> Tensor:
    """`left` [M, R] times S: [E, M, N]. With `transpose`, `left` [E, M, N] times Sᵀ: [M, R], column by column."""
    experts, rows, width = _sizes(layout)
    _check_data(data, layout)
    _check_dense("left", left, layout, *([experts, ("M", None), width] if transpose else [("M", None), rows]))
    left, data = _alike(left=left, data=data)
    indices, backend = list(layout.topology), layout.placement.backend
    if transpose:
        return product_passes.dsd(data, left.mT, None, indices, backend).T
    return product_passes.dds(left, data, indices, layout.width, backend)


def _sizes(layout: Layout) -> tuple[Size, Size, Size]:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout must be a Layout, got {type(layout).__name__}")
    return ("E", layout.placement.ends.shape[0]), ("R", layout.placement.routes.shape[0]), ("N", layout.width)


def _check_data(data: Tensor, layout: Layout) -> None:
    side, listed = ("block_size", layout.block_size), layout.topology.rows
    check_floats("data", data, listed.device, ("B", listed.shape[0]), side, side)


def _check_dense(name: str, tensor: Tensor, layout: Layout, *sizes: Size) -> Size:
    """Check it, and give the size of its last dimension as M."""
    check_floats(name, tensor, layout.placement.ends.device, *sizes)
    if tensor.numel() == 0:
        raise ValueError(f"{name} must not be empty, got {list(tensor.shape)}")
    return "M", tensor.shape[-1]


def _alike(**given: Tensor) -> tuple[Tensor, Tensor]:
    """Two tensors after autocast, which must then have one dtype."""
    (name, other), (first, second) = given.keys(), (follow_autocast(tensor) for tensor in given.values())
    refuse_transforms("a block-sparse product", first, second)
    if first.dtype != second.dtype:
        raise TypeError(f"{other} is {second.dtype} but {name} is {first.dtype}; cast one of them or use autocast")
    return first, second


def _checked_bias(bias: Tensor | None, right: Tensor, layout: Layout, *sizes: Size) -> Tensor | None:
    if bias is None:
        return None
    _check_dense("bias", bias, layout, *sizes)
    return _alike(right=right, bias=bias)[1].contiguous()
