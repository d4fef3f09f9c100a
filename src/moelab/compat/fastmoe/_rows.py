"""A row for each route, taken to its expert's rank and back. The counts are those of `prepare_forward`."""

import torch
from torch import Tensor

from moelab.checks import check_count, check_ids, check_tensor
from moelab.compat.fastmoe._comm import find_ranks
from moelab.parallel.exchange import all_to_all


class MOEScatter:
    @staticmethod
    def apply(
        inp: Tensor,
        pos: Tensor,
        local_expert_count: Tensor,
        global_expert_count: Tensor,
        fwd_batch_size: int,
        world_size: int,
    ) -> Tensor:
        """Send `inp[pos]` to the experts. Returns this rank's rows [`fwd_batch_size`, ...] by expert, then source."""
        check_tensor("inp", inp)
        way = _Way(pos, local_expert_count, global_expert_count, fwd_batch_size, world_size)
        if way.group is None:
            return inp[pos]
        return all_to_all(inp[pos], way.sent, way.received, way.group)()[way.by_expert()]


class MOEGather:
    @staticmethod
    def apply(
        global_output_buf: Tensor,
        pos: Tensor,
        local_expert_count: Tensor,
        global_expert_count: Tensor,
        local_batch_size: int,
        world_size: int,
    ) -> Tensor:
        """The way back, to the distinct rows `pos` of a result [`local_batch_size`, ...] whose other rows are zero."""
        check_tensor("global_output_buf", rows := global_output_buf)
        way = _Way(pos, local_expert_count, global_expert_count, len(rows), world_size)
        if way.group is not None:
            rows = all_to_all(rows[way.by_expert().argsort()], way.received, way.sent, way.group)()
        return rows.new_zeros(local_batch_size, *rows.shape[1:]).index_put((pos,), rows)


class _Way:
    """The rows that this rank sends to each rank, and receives from each."""

    def __init__(self, pos: Tensor, outgoing: Tensor, incoming: Tensor, num_rows: int, world_size: int) -> None:
        check_count("world_size", world_size)
        for name, ids in (("pos", pos), ("local_expert_count", outgoing), ("global_expert_count", incoming)):
            check_ids(name, ids)
        if outgoing.numel() != incoming.numel() or outgoing.numel() % world_size:
            sizes = f"{outgoing.numel()} and {incoming.numel()}"
            raise ValueError(f"both counts must have n entries for each of {world_size} ranks, got {sizes}")
        self.each, self.device, self.incoming = outgoing.numel() // world_size, pos.device, incoming.flatten()
        self.sent, self.received = (counts.reshape(world_size, -1).sum(1).tolist() for counts in (outgoing, incoming))
        if (len(pos), num_rows) != (sum(self.sent), sum(self.received)):
            raise ValueError(
                f"the counts send {sum(self.sent)} rows and receive {sum(self.received)}, "
                f"but pos has {len(pos)} and the experts' buffer {num_rows}"
            )
        self.group = find_ranks(self.each, world_size, None).group

    def by_expert(self) -> Tensor:
        """The order that sorts the received rows by expert. They arrive sorted by source."""
        blocks = torch.repeat_interleave(self.incoming.to(self.device), output_size=sum(self.received))
        return (blocks % self.each).argsort(stable=True)
