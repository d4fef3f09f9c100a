"""The gate of the worst load."""

import torch
from torch import Tensor

from moelab.checks import check_count
from moelab.compat.fastmoe.gates.base_gate import BaseGate


class ZeroGate(BaseGate):
    """Every slot goes to expert 0 with weight 1/k. It has no parameters and sets no loss."""

    def __init__(self, d_model: int, num_expert: int, world_size: int, top_k: int = 2) -> None:
        super().__init__(num_expert, world_size)
        check_count("top_k", top_k)
        self.top_k = top_k

    def forward(self, inp: Tensor) -> tuple[Tensor, Tensor]:
        shape = (inp.shape[:-1].numel(), self.top_k)
        return inp.new_zeros(shape, dtype=torch.int64), inp.new_full(shape, 1 / self.top_k)
