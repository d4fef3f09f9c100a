"""Finding a call's process group, and sharing counts over it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import check_count, check_tensor
from moelab.gates.ranks import Ranks
from moelab.parallel.exchange import gather_counts

_recorded: "dist.ProcessGroup | None" = None


def ensure_comm(t: Tensor | None, comm: "dist.ProcessGroup | None") -> None:
    """Make `comm` the group of the calls that name none; None is the default group. `t` is unused."""
    global _recorded
    _recorded = Ranks.of(comm).group


def get_moe_group() -> "dist.ProcessGroup | None":
    """The group last given to `ensure_comm`, or else the default group, if there is one."""
    return dist.group.WORLD if _recorded is None and dist.is_available() else _recorded


def find_ranks(num_expert: int, world_size: int, group: "dist.ProcessGroup | None") -> Ranks:
    check_count("num_expert", num_expert)
    check_count("world_size", world_size)
    if group is None and world_size > 1 and (group := get_moe_group()) is None:
        raise RuntimeError(f"world_size={world_size} needs a process group, but torch.distributed is not initialised")
    ranks = Ranks.of(group)
    if ranks.size != world_size:
        raise ValueError(
            f"world_size={world_size} but the group has {ranks.size} ranks; "
            "give a layer its moe_group=, and anything else its group= or ensure_comm"
        )
    return ranks


def own_rank(ranks: Ranks) -> int:
    return 0 if ranks.group is None else ranks.group.rank()


def share(ranks: Ranks, like: Tensor, width: int, make_row: Callable[[], Tensor]) -> Tensor:
    """Every rank's `make_row()` [width]: int64 [W, width], on the device of `like`.

    If one rank finds its arguments bad, all raise. Raising alone would leave the others waiting.
    """
    check_tensor("the first argument", like)
    if ranks.group is None:
        return make_row().to(like.device, torch.int64)[None]
    row, fault = like.new_zeros(width + 1, dtype=torch.int64), None
    try:
        row[:-1] = make_row()
    except (TypeError, ValueError) as error:
        row[-1], fault = 1, error
    table = gather_counts(row, ranks.group)
    if fault is not None:
        raise fault
    if faulty := table[:, -1].nonzero()[:, 0].tolist():
        raise ValueError(f"ranks {faulty} of the group gave bad arguments; their errors name the cause")
    return table[:, :-1].to(like.device)


def received(table: Tensor, ranks: Ranks) -> Tensor:
    """From what each rank sends to each expert [W, E], what this rank's experts get from each: [W·n]."""
    return table.unflatten(1, (ranks.size, -1))[:, own_rank(ranks)].flatten()
