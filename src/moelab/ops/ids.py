"""An impossible id is an error: at once on a CPU, and on a GPU a device-side assertion, for which nobody waits.

The experts' kernels assert as they read the ids, which costs no launch. `checked_ids` is for every other reader.
"""

from typing import Any

import torch
from torch import Tensor

from moelab.kernels.reference.indices import assert_within
from moelab.ops.plain import is_plain


def checked_ids(name: str, ids: Tensor, count: int, lowest: int = -1) -> Tensor:
    """A contiguous copy of `ids`, which must be from `lowest`, by default an empty slot's, to `count` − 1."""
    return (_checked if is_plain(ids) else _operator)(name, ids, count, lowest)


def _checked(name: str, ids: Tensor, count: int, lowest: int) -> Tensor:
    return assert_within(name, ids, count, lowest).contiguous()


# An operator, so that a traced program checks every call. It has a result, or a compiler would drop it.
_operator = torch.library.custom_op("moelab::checked_ids", _checked, mutates_args=())
_operator.register_fake(lambda name, ids, count, lowest: ids.new_empty(ids.shape))


@_operator.register_vmap
def _(info: Any, dims: tuple[int | None, ...], name: str, ids: Tensor, count: int, lowest: int) -> tuple[Tensor, Any]:
    return _operator(name, ids, count, lowest), dims[1]
