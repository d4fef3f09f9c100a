"""What gates, kernels and layers hand to each other.

Shape letters, here and everywhere: T tokens, E experts, K choices per token, R rows (T·K routes,
or a bound on the filled ones), D model width, I expert width, O output width.
Route t·K + k is token t's k-th choice.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Routing:
    """A gate's decision for T tokens.

    Attributes:
        experts: int64 [T, K] expert ids, best first; -1 is an empty slot.
        weights: [T, K] weight of each route; 0 in an empty slot.
        logits: [T, E] router output, without noise or selection bias. Any identity experts' follow.
        demand: int64 [E] routes asking for each expert, before capacity.
        losses: unscaled auxiliary losses by name.
        chosen: [T, K] ids before capacity, where an identity expert's is E or more.
        coefficients: the factor of each loss in `aux_loss`.
        max_routes: a bound on the filled slots that the host knows, by which buffers are sized.
        weigh_inputs: whether the weights multiply the experts' inputs instead of their outputs.
        identity_weight: [T] the factor with which identity experts add the token itself to its output.
        skipped: int64 [T, E] the chosen routes that a stage left out for another reason than lack of room.
    """

    experts: Tensor
    weights: Tensor
    logits: Tensor
    demand: Tensor
    losses: Mapping[str, Tensor]
    _: KW_ONLY
    chosen: Tensor | None = None
    coefficients: Mapping[str, float | Tensor] = field(default_factory=dict)
    max_routes: int | None = None
    weigh_inputs: bool = False
    identity_weight: Tensor | None = None
    skipped: Tensor | None = None

    @property
    def aux_loss(self) -> Tensor:
        """The scalar to add to the task loss."""
        terms = [factor * self.losses[name] for name, factor in self.coefficients.items() if counts_in_aux_loss(factor)]
        return sum(terms[1:], terms[0]) if terms else self.logits.new_zeros(())


def counts_in_aux_loss(coefficient: float | Tensor) -> bool:
    """A loss with coefficient 0 is left out, so that its NaN cannot spread. A tensor's value is not read."""
    return isinstance(coefficient, Tensor) or coefficient != 0


def unpadded(batch: Tensor, mask: Tensor | None) -> Tensor:
    """`batch` [..., N] with zeros where `mask` [...] is False. Padding may hold NaN, which no product would cancel."""
    return batch if mask is None else torch.where(mask[..., None], batch, 0)


def as_rows(batch: Tensor) -> Tensor:
    """`batch` [..., N] as [T, N]. Even a view that changes nothing would cost the host microseconds in both passes."""
    return batch if batch.dim() == 2 else batch.reshape(-1, batch.shape[-1])


def reshaped(fresh: Tensor, shape: Sequence[int]) -> Tensor:
    """A result that no backward pass reads, in another shape. Unlike a view, it keeps FSDP2's hook if it is changed."""
    return torch.ops.aten._unsafe_view.default(fresh, shape) if fresh.requires_grad else fresh.view(shape)


@dataclass(frozen=True)
class Plan:
    """Routes sorted by expert. Kernels keep one row per route, in this order.

    The sort is stable and puts empty slots last. Their rows, from `offsets[E]` on, are never
    written or read. A route that finds no row among the R is an empty slot. All tensors are int32.

    Attributes:
        routes: [R] the route in each row.
        tokens: [R] the token in each row.
        rows: [T, K] the row of each route; -1 for an empty slot.
        offsets: [E + 1] expert e owns the rows from `offsets[e]` up to `offsets[e + 1]`.
    """

    routes: Tensor
    tokens: Tensor
    rows: Tensor
    offsets: Tensor


class Topology(NamedTuple):
    """Which blocks of a block-sparse matrix exist, listed by row and again by column. All tensors are int32.

    The host knows only a bound B on their number. From `row_offsets[-1]` on, the lists hold -1.

    Attributes:
        rows: [B] each block's block row. The matrix's data is in this order.
        columns: [B] each block's block column, rising within a row.
        row_offsets: [block rows + 1] where each row's blocks start.
        by_column: [B] the blocks' numbers in order of column, then row, so a transpose moves no data.
        rows_by_column: [B] `rows[by_column]`.
        column_offsets: [block columns + 1] where each column's blocks start in `by_column`.
    """

    rows: Tensor
    columns: Tensor
    row_offsets: Tensor
    by_column: Tensor
    rows_by_column: Tensor
    column_offsets: Tensor

    @classmethod
    def empty(cls, ends: Tensor, height: int, span: int) -> Self:
        """Unwritten lists for `height` block rows of `span` blocks, and as many experts as `ends` has."""
        bound = height * span
        lengths = bound, bound, height + 1, bound, bound, ends.shape[0] * span + 1
        return cls(*(ends.new_empty(length, dtype=torch.int32) for length in lengths))

    def sizes(self) -> tuple[int, int, int]:
        """Its block rows, of which there must be one; the blocks in each; and its experts."""
        height = self.row_offsets.shape[0] - 1
        span = self.rows.shape[0] // height
        return height, span, (self.column_offsets.shape[0] - 1) // span


class MoEOutput(NamedTuple):
    """What `MoE` returns.

    Attributes:
        output: shaped like the input.
        aux_loss: the scalar to add to the task loss, with the gate's coefficients applied.
        routing: the gate's decisions, with the input's leading dimensions flattened.
    """

    output: Tensor
    aux_loss: Tensor
    routing: Routing


# torch.export and torch.func take results apart into tensors. A routing's other values go into the context.
_FIELDS, _MAPPINGS = tuple(Routing.__dataclass_fields__), ("losses", "coefficients")
_Entry = tuple[str, str | None, bool, Any]  # a field, a key within it, whether it is a leaf, and else its value


def _take_apart(routing: Routing) -> tuple[list[Any], tuple[_Entry, ...]]:
    leaves, entries = [], []
    for name in _FIELDS:
        held = getattr(routing, name)
        for key, value in held.items() if name in _MAPPINGS else [(None, held)]:
            is_leaf = isinstance(value, Tensor | torch.SymInt)
            leaves += [value] if is_leaf else []
            entries.append((name, key, is_leaf, None if is_leaf else value))
    return leaves, tuple(entries)


def _put_together(leaves: Iterable[Any], entries: Iterable[_Entry]) -> Routing:
    fields: dict[str, Any] = {name: {} for name in _MAPPINGS}
    leaves = iter(leaves)
    for name, key, is_leaf, value in entries:
        (fields if key is None else fields[name])[name if key is None else key] = next(leaves) if is_leaf else value
    return Routing(**fields)


def _with_keys(routing: Routing) -> tuple[list[tuple[Any, Any]], tuple[_Entry, ...]]:
    leaves, entries = _take_apart(routing)
    return [(pytree.SequenceKey(number), leaf) for number, leaf in enumerate(leaves)], entries


pytree.register_pytree_node(
    Routing,
    _take_apart,
    _put_together,
    serialized_type_name="moelab.Routing",
    to_dumpable_context=list,
    from_dumpable_context=lambda entries: tuple(map(tuple, entries)),
    flatten_with_keys_fn=_with_keys,
)
pytree._register_namedtuple(MoEOutput, serialized_type_name="moelab.MoEOutput")
