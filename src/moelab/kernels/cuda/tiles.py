"""How Hopper's kernels cut and order their work: a fixed rule, so that nobody waits for a search."""

from typing import Literal, NamedTuple

from moelab.kernels.interface import Product


class Schedule(NamedTuple):
    cluster: int  # blocks that share each load of the weights
    ticketed: bool  # a counter hands out the tiles, which keeps neighbours in step; or else blocks take turns


class Tile(NamedTuple):
    narrow: bool  # 128 columns by up to 48 rows, and not 256 by up to 144
    schedule: Schedule
    copies_tokens: bool = False  # into sorted order first, in place of gathering them

    @property
    def label(self) -> str:
        cluster, ticketed = self.schedule
        return ("48 × 128" if self.narrow else "144 × 256") + ", clustered" * (cluster > 1) + ", ticketed" * ticketed


# By the largest mean load of an expert. No call has more routes than the last.
TABLE = {
    24: Tile(True, Schedule(1, False)),
    96: Tile(False, Schedule(1, False)),
    288: Tile(False, Schedule(2, False)),
    2**30: Tile(False, Schedule(2, True)),
}
WEIGHT_GRAD = Schedule(2, True)
_THIN = 64  # columns, of which even a narrow tile is half empty
LONG = 32768  # rows, from which a thin product gains more on Triton's kernels than their launch costs
_STREAMED_LOAD = 4  # an even load of 8 would still pay, but a busy expert's weights are read once for each 16 rows
_MOST_SLOTS, _MOST_ROUTES = 64, 1024  # of decode.cu and stream.cu


def choose(product: Product) -> Tile:
    """Gathering slows a product by some 5%, which is more than a sorted copy costs if the product is wide."""
    num_experts, width, depth = product.shape
    tile = next(tile for load, tile in TABLE.items() if product.num_rows <= load * num_experts)
    if product.scheme and product.scheme.packed:
        # Under a large load so few bytes are not worth the waits of sharing them.
        tile = Tile(False, Schedule(1, True) if tile.schedule.ticketed else tile.schedule)
    elif width < depth and is_thin(product):
        tile = TABLE[min(TABLE)]
    in_16_bits = not product.scheme or product.scheme.packed
    return tile._replace(copies_tokens=in_16_bits and width >= 8192 and product.num_rows >= 512 * num_experts)


def is_thin(product: Product) -> bool:
    """As an adapter's factors are. Reading the rows is then all the work."""
    side, other = sorted(product.shape[1:])
    return not product.scheme and side <= _THIN and other >= 8 * side


def decoding_method(tokens: int, top_k: int, num_experts: int) -> Literal["by route", "by expert"] | None:
    """Who reads the weights if the tokens are too few to be worth a plan."""
    routes = tokens * top_k
    if routes > min(_MOST_ROUTES, _STREAMED_LOAD * num_experts):
        return None
    return "by route" if top_k <= _MOST_SLOTS and (tokens == 1 or 4 * routes <= num_experts) else "by expert"
