"""csrc/exchange: the schemas of the operators that reach into peers' memory. `reference.exchange` has their twins.

They take addresses, so they have no CPU kernel and no fake. `moelab.parallel.low_latency` checks their arguments.
"""

import torch

from moelab.kernels.cuda.routing import Operator
from moelab.kernels.reference.exchange import GROUP

LATE, DISAGREES = 1, 2  # the faults that a wait records
LINE = 128

_LIBRARY = torch.library.Library("moelab", "FRAGMENT")
_LINK = "Tensor peers, Tensor(a!) state, int rank, int slot_bytes, int call"
_WATCH = "Tensor(b!) faults, Tensor(c!)? waited, int timeout"


def _operator(name: str, arguments: str) -> Operator:
    return getattr(torch.ops.moelab, _LIBRARY.define(f"{name}({_LINK}, {arguments}) -> ()")).default


send_tokens = _operator(
    "send_tokens", "Tensor x, Tensor ids, int max_tokens, int num_experts, bool fp8, bool round_scale"
)
receive_tokens = _operator(
    "receive_tokens",
    f"{_WATCH}, Tensor(d!) x, Tensor(e!)? scales, Tensor(f!) counts, Tensor(g!) sources, Tensor(h!) layout, "
    "Tensor(i!)? totals, bool fp8, int max_blocks",
)
send_results = _operator("send_results", "Tensor x, Tensor sources, Tensor layout, int max_blocks")
receive_results = _operator(
    "receive_results", f"{_WATCH}, Tensor(d!) y, Tensor ids, Tensor weights, int max_tokens, int num_experts"
)


def _whole_lines(size: int) -> int:
    return size + -size % LINE


def flag_bytes(num_ranks: int) -> int:
    """What precedes the two slots in a rank's memory."""
    return _whole_lines(2 * num_ranks * 8)


def slot_bytes(max_tokens: int, width: int, num_ranks: int, num_experts: int, element_size: int) -> int:
    """The most that a round writes into a slot, as tokens.cu and results.cu lay it out."""
    row, fp8_row = _whole_lines(width * element_size), _whole_lines(-(-width // GROUP) * (GROUP + 4))
    marks = _whole_lines(num_experts * -(-max_tokens // 32) * 4)
    return max(marks + num_ranks * max_tokens * max(row, fp8_row), _whole_lines(num_experts * max_tokens * (row + 8)))
