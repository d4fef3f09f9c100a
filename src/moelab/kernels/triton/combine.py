"""Each token gathers and sums its own rows, in slot order, so the result repeats bit for bit."""

import triton
import triton.language as tl
from torch import Tensor

from moelab.routing import Plan

_BLOCK = 1024  # output values per program


@triton.jit(do_not_specialize=["num_tokens"])
def _combine_kernel(
    source: tl.tensor,
    weights: tl.tensor,
    rows: tl.tensor,
    out: tl.tensor,
    num_tokens: int,
    width: int,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUNDED: tl.constexpr,
) -> None:
    across = tl.cdiv(width, COLUMNS)
    token = tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for slot in range(TOP_K):
        route = token * TOP_K + slot
        row = tl.load(rows + route, token < num_tokens, other=-1)
        term = tl.load(source + row.to(tl.int64) * width + column, (row >= 0) & (column < width), other=0.0)
        if weights is not None:
            term = term.to(tl.float32) * tl.load(weights + route, row >= 0, other=0.0)
        total += (term.to(out.dtype.element_ty) if ROUNDED else term).to(tl.float32)
    tl.store(out + token.to(tl.int64) * width + column, total, (token < num_tokens) & (column < width))


def combine(source: Tensor, weights: Tensor | None, plan: Plan) -> Tensor:
    return sum_rows(source, weights, plan.rows, rounded=False)


def sum_rows(source: Tensor, weights: Tensor | None, rows: Tensor, *, rounded: bool) -> Tensor:
    """If `rounded`, each weighted row is rounded to the dtype of `source` before it is added."""
    (num_tokens, top_k), width = rows.shape, source.shape[1]
    out = source.new_empty(num_tokens, width)
    columns = min(_BLOCK, max(64, triton.next_power_of_2(width)))
    tokens = _BLOCK // columns
    grid = triton.cdiv(num_tokens, tokens) * triton.cdiv(width, columns)
    _combine_kernel[(grid,)](source, weights, rows, out, num_tokens, width, top_k, tokens, columns, rounded)
    return out
