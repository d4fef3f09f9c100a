"""Tile sizes: a fixed table, so that nobody waits for a search."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import next_power_of_2

from moelab.kernels.activations import IDENTITY
from moelab.kernels.interface import Product, block_height, card_family
from moelab.kernels.schemes import BLOCK


class Tile(NamedTuple):
    """How a matrix kernel cuts its work."""

    rows: int
    columns: int
    depth: int  # step along the summed dimension
    slice: int  # columns that the epilogue handles at a time
    warps: int = 4
    stages: int = 3
    group: int = 8  # row blocks walked together
    resident: int = 0  # persistent programs per SM; 0 starts one for each tile
    flatten: bool = False  # load the next tile during this one's epilogue
    tma: bool = False
    precision: str = "ieee"  # or "tf32"; or "int8", which sums in int32
    block: int = 0  # 8-bit values in each direction that share a scale; 0 for a whole row
    packed: int = 0  # 4-bit values that share a scale; 0 in other formats
    transposed: bool = False  # whether those lie along the columns

    @property
    def options(self) -> dict[str, Any]:
        """Launch arguments. A kernel sees the fields as compile-time constants of `TILE`."""
        return _options(self)

    @property
    def label(self) -> str:
        return f"{self.rows} × {self.columns}" + ", TMA" * self.tma + ", tf32" * (self.precision == "tf32")

    def grid(self, num_tiles: int, device: torch.device) -> tuple[int]:
        return (min(num_tiles, self.resident * _processors(device)) if self.resident else num_tiles,)


@cache
def _options(tile: Tile) -> dict[str, Any]:
    return {"TILE": Tile(*map(tl.constexpr, tile)), "num_warps": tile.warps, "num_stages": tile.stages}


def _uniform(row_tile: Tile, grad_tile: Tile) -> dict[str, Tile]:
    return {"activated": row_tile, "matmul": row_tile, "activation_grad": row_tile, "weight_grad": grad_tile}


_HOPPER = Tile(128, 256, 64, slice=128, warps=8, resident=1, flatten=True, tma=True)

# By family and block height. "portable" fits the 99 KiB of shared memory of sm_86 and sm_89.
# "activated" is `matmul` with an activation.
# weight_grad spends stages on its index load as well: five stages make three buffers.
TABLE = {
    ("hopper", 128): {
        "activated": _HOPPER,
        "matmul": _HOPPER._replace(stages=4),
        "activation_grad": _HOPPER._replace(slice=32, stages=4),  # wider slices spill registers
        "weight_grad": _HOPPER._replace(slice=256, stages=5, flatten=False),
    },
    ("portable", 128): _uniform(Tile(128, 128, 32, 32, warps=8, stages=4), Tile(128, 128, 32, 64, stages=5)),
    ("portable", 64): _uniform(Tile(64, 128, 64, 32, stages=4), Tile(128, 128, 32, 64, stages=5)),
    ("portable", 16): _uniform(Tile(16, 64, 128, 32, stages=4), Tile(64, 128, 16, 64)),
    ("fp32", 128): _uniform(Tile(128, 64, 16, 32, warps=8), Tile(64, 64, 16, 32)),
    ("fp32", 64): _uniform(Tile(64, 64, 16, 32), Tile(64, 64, 16, 32)),
    ("fp32", 16): _uniform(Tile(16, 64, 16, 32), Tile(64, 64, 16, 32)),
}


def _eight_bit(by_row: Tile, by_block: Tile) -> dict[tuple[str, str], Tile]:
    schemes = {"int8": by_row._replace(precision="int8"), "fp8": by_row, "fp8_block": by_block._replace(block=BLOCK)}
    return {(scheme, kernel): tile for scheme, tile in schemes.items() for kernel in ("activated", "matmul")}


# Twice as deep, so a step moves as many bytes. Block scales need a second accumulator, which halves the width.
TABLE_8BIT = {
    ("hopper", 128): _eight_bit(
        _HOPPER._replace(depth=128, stages=4), _HOPPER._replace(columns=128, depth=128, slice=64, stages=4)
    )
    | {("fp8_block", "activated"): Tile(128, 128, 128, 64, warps=8, stages=4, resident=1, tma=True, block=BLOCK)},
    ("portable", 128): _eight_bit(Tile(128, 128, 64, 32, warps=8, stages=4), Tile(128, 128, 128, 32, warps=8)),
    ("portable", 64): _eight_bit(Tile(64, 128, 128, 32, stages=4), Tile(64, 128, 128, 32)),
    ("portable", 16): _eight_bit(Tile(16, 64, 256, 32, stages=4), Tile(16, 64, 128, 32, stages=5)),
}


# Nothing here uses TMA, so Hopper takes the portable ones. A step is at least one run of 32 codes in either direction.
TABLE_4BIT = {
    ("portable", 128): Tile(128, 128, 64, 32),
    ("portable", 64): Tile(64, 128, 64, 32, stages=4),
    ("portable", 16): Tile(16, 64, 256, 32, stages=4),
    ("fp32", 128): Tile(128, 64, 32, 32, warps=8),
    ("fp32", 64): Tile(64, 64, 32, 32),
    ("fp32", 16): Tile(16, 64, 32, 32),
}

# For a side of up to NARROW, such as an adapter's rank, to which `columns` is cut. Reading the rows is all the work.
NARROW = 64
TABLE_NARROW = {
    128: {"matmul": Tile(128, NARROW, 64, 16, stages=4), "weight_grad": Tile(128, NARROW, 64, 16, stages=5)},
    64: {"matmul": Tile(64, NARROW, 128, 16), "weight_grad": Tile(128, NARROW, 32, 16, stages=5)},
    16: {"matmul": Tile(16, NARROW, 256, 16, warps=2), "weight_grad": Tile(128, NARROW, 16, 16)},
}

# For `relu2` on Hopper. Its sums are short, so two programs share an SM: one multiplies during the other's epilogue.
TABLE_RELU2 = {
    "forward": Tile(128, 128, 64, 32, warps=8, resident=2, flatten=True, tma=True),
    "backward": Tile(128, 128, 64, 64, resident=2, tma=True),
}


@cache
def _processors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def choose(kernel: str, product: Product) -> Tile:
    tile = _look_up(kernel, product)
    if product.tf32 and (tile.packed or not product.scheme or kernel != "matmul"):
        tile = tile._replace(precision="tf32")
    # An adapter's terms are a second loop, with buffers of its own.
    return tile._replace(flatten=False) if product.rank else tile


def _look_up(kernel: str, product: Product) -> Tile:
    height, scheme = block_height(product.num_rows, product.shape[0]), product.scheme
    suits = _suits_tma(kernel, product)
    entry, portable = (card_family(product.device), height), ("portable", height)
    kernel = "activated" if kernel == "matmul" and product.activation != IDENTITY else kernel
    wide = product.dtype == torch.float32
    if scheme and scheme.packed and kernel != "weight_grad":
        tile = TABLE_4BIT[("fp32", height) if wide else portable]
        return tile._replace(packed=scheme.group, transposed=product.strides[2] != 1)
    if scheme and kernel in ("activated", "matmul"):
        # Hopper cannot transpose 8-bit weights, and its tiles leave no room for float32 results.
        suits = suits and product.strides[2] == 1 and product.dtype.itemsize == 2
        name = "int8" if scheme.dtype == torch.int8 else "fp8_block" if scheme.blocked else "fp8"
        return TABLE_8BIT[entry if suits and entry in TABLE_8BIT else portable][name, kernel]
    side, other = sorted(product.shape[1:]) if kernel == "weight_grad" else product.shape[1:]
    if kernel in TABLE_NARROW[height] and side <= NARROW < other:
        tile = TABLE_NARROW[height][kernel]._replace(columns=max(16, next_power_of_2(side)))
        return tile._replace(depth=16, stages=3) if wide else tile
    if wide:
        return TABLE["fp32", height][kernel]
    tile = TABLE[entry if suits and entry in TABLE else portable][kernel]
    paired = kernel == "activation_grad" and product.activation.interleaved  # its slices of `pre` are twice as wide
    return tile._replace(slice=tile.slice // 2) if paired else tile


def choose_relu2(product: Product, backward: bool) -> Tile:
    if product.dtype == torch.float32:
        return TABLE["fp32", 128]["matmul"]
    if _suits_tma("matmul", product) and card_family(product.device) == "hopper":
        return TABLE_RELU2["backward" if backward else "forward"]
    return TABLE["portable", 128]["matmul"]


def _suits_tma(kernel: str, product: Product) -> bool:
    """Triton proves 16-byte loads only from divisibility by 16. Without them Hopper's tiles overflow shared memory."""
    (_, width, depth), (by_expert, *inner) = product.shape, product.strides
    if kernel == "weight_grad":  # which reads only rows
        return width % 16 == depth % 16 == 0
    sizes = by_expert, max(inner), width // (product.activation.parts if kernel == "matmul" else 1), depth
    return product.aligned and min(inner) == 1 and all(size > 0 and size % 16 == 0 for size in sizes)
