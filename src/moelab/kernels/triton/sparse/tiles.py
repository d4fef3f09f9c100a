"""Tile sizes of the block-sparse products. A tile spans as many of one expert's blocks as fit into it."""

import torch
from torch import Tensor

from moelab.kernels.interface import card_family
from moelab.kernels.triton.tiles import Tile

PRODUCTS = ("sdd", "dsd", "dsd_transposed", "dds")
_HOPPER = Tile(128, 256, 64, slice=128, warps=8, stages=4, resident=1, flatten=True, tma=True)
# The warps share a band by columns, so slicing it would move values between them. In a flattened loop, ptxas makes
# the bands' products wait for each other.
_TWO_BANDS = _HOPPER._replace(slice=256, flatten=False)

# By family and block size. With TMA a tile is one or two blocks tall, and its depth and sdd's slice are within one.
TABLE = {
    ("hopper", 128): dict.fromkeys(PRODUCTS, _HOPPER),
    ("hopper", 64): {
        "sdd": _HOPPER._replace(slice=64),
        "dsd": _TWO_BANDS._replace(stages=3),
        "dsd_transposed": _TWO_BANDS,
        "dds": _TWO_BANDS,
    },
    ("portable", 128): dict.fromkeys(PRODUCTS, Tile(128, 128, 32, 64, warps=8, stages=4)),
    ("portable", 64): dict.fromkeys(PRODUCTS, Tile(64, 128, 32, 64, stages=4)),
    ("fp32", 128): dict.fromkeys(PRODUCTS, Tile(64, 64, 16, 64)),
    ("fp32", 64): dict.fromkeys(PRODUCTS, Tile(64, 64, 16, 64)),
}


def _suits_tma(tensor: Tensor) -> bool:
    """Whether its rows or its columns are contiguous, and start at multiples of 16 bytes."""
    *outer, inner = (tensor if tensor.stride(-1) == 1 else tensor.mT).stride()
    return inner == 1 and tensor.data_ptr() % 16 == 0 and all(n > 0 and n * tensor.itemsize % 16 == 0 for n in outer)


def choose(product: str, block: int, width: int, *operands: Tensor) -> Tile:
    """The tile for a product's factors and result, where each expert has `width` sparse columns."""
    if operands[0].dtype == torch.float32:
        tile = TABLE["fp32", block][product]
        return tile._replace(precision="tf32") if torch.backends.cuda.matmul.fp32_precision == "tf32" else tile
    tile = TABLE[card_family(operands[0].device), block][product]
    # dsd sums over the sparse columns, and TMA cannot mask an edge that lies inside a block.
    suits = all(map(_suits_tma, operands)) and (product != "dsd" or width % tile.depth == 0)
    return tile if suits else TABLE["portable", block][product]
