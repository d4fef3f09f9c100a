"""How Hopper's kernels cut and order their work: a fixed rule, so that nobody waits for a search."""

from typing import NamedTuple


class Schedule(NamedTuple):
    cluster: int  # blocks that share each load of the weights
    group: int  # blocks of rows that are walked together, to stay in L2
    ticketed: bool  # a counter hands out the tiles, which keeps neighbours in step; or else blocks take turns


class Tile(NamedTuple):
    narrow: bool  # 128 columns by up to 48 rows, and not 256 by up to 144
    schedule: Schedule


DECODED_TOKENS = 4  # up to here each route streams its own weights, and nothing is sorted
DECODED_SLOTS = 64
KNOBS = None
COPIED_WIDTH, COPIED_LOAD = 8192, 512

# By the largest mean load of an expert.
TABLE = {
    40: Tile(True, Schedule(1, 4, False)),
    144: Tile(False, Schedule(1, 4, False)),
    512: Tile(False, Schedule(2, 4, False)),
    2**30: Tile(False, Schedule(2, 4, True)),
}
WEIGHT_GRAD = Schedule(2, 4, True)


def choose(num_rows: int, num_experts: int) -> Tile:
    return next(tile for load, tile in TABLE.items() if num_rows <= load * num_experts)
