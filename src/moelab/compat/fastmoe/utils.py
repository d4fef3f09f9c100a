"""`fmoe.utils`."""

import torch.distributed as dist

from moelab.gates.ranks import all_ranks


def get_torch_default_comm() -> "dist.ProcessGroup":
    if (group := all_ranks()) is None:
        raise RuntimeError("there is no default group: torch.distributed is not initialised")
    return group
