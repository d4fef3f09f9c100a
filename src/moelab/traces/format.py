"""What a trace looks like on disk; docs/formats.md describes it."""

import re
from typing import NamedTuple

import pyarrow as pa

VERSION = 1
HEADER_KEY, CHECKSUM_KEY = b"moelab", b"moelab.crc32"
LABELS = {"step": -1, "phase": "", "domain": ""}  # the columns whose values a header lists, and what stands for none
PHASES = ("training", "prefill", "decoding")
PART_NAME = re.compile(r"rank(\d+)of(\d+)-(\d+)\.parquet")
SCHEMA = pa.schema(
    {
        "layer": pa.int32(),
        "rank": pa.int32(),
        "call": pa.int64(),
        "step": pa.int64(),
        "phase": pa.string(),
        "domain": pa.string(),
        "sequence": pa.int64(),
        "position": pa.int64(),
        "token": pa.int64(),
        "experts": pa.list_(pa.int32()),
        "weights": pa.list_(pa.float32()),
        "chosen": pa.list_(pa.int32()),
        "identity_weight": pa.float32(),
    }
)


class Layer(NamedTuple):
    """A recorded layer: its name in the model, its E experts, and the identity experts whose ids follow theirs."""

    name: str
    num_experts: int
    identity_experts: int = 0


def part_name(rank: int, ranks: int, number: int) -> str:
    return f"rank{rank}of{ranks}-{number:06}.parquet"
