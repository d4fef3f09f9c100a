"""What every FastMoE gate has: its sizes, and the loss of its last call."""

from typing import Any

from torch import Tensor, nn

from moelab.checks import check_count


class BaseGate(nn.Module):
    def __init__(self, num_expert: int, world_size: int) -> None:
        super().__init__()
        check_count("num_expert", num_expert)
        check_count("world_size", world_size)
        self.num_expert, self.world_size, self.tot_expert = num_expert, world_size, num_expert * world_size
        self.loss: Tensor | None = None

    def forward(self, x: Tensor, /) -> tuple[Tensor, ...]:
        raise NotImplementedError(f"{type(self).__name__} must define forward, from tokens to ids and weights")

    def set_loss(self, loss: Tensor | None) -> None:
        self.loss = loss

    def get_loss(self, clear: bool = True) -> Tensor | None:
        """The last call's loss, with no coefficient applied."""
        loss, self.loss = self.loss, None if clear else self.loss
        return loss

    @property
    def has_loss(self) -> bool:
        return self.loss is not None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"loss": None}  # a tensor in a graph cannot be copied
