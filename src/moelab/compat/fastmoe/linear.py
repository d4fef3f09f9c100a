"""`fmoe.linear`: one linear layer for each expert."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.checks import check_count


class MOELinear:
    @staticmethod
    def apply(global_input_buf: Tensor, fwd_expert_count: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`FMoELinear` with the given parameters."""
        rows, counts = global_input_buf, torch.as_tensor(fwd_expert_count).flatten().tolist()
        if len(counts) != len(weight) or rows.shape != (sum(counts), weight.shape[2]):
            raise ValueError(
                f"expected {len(weight)} counts and input [their sum, {weight.shape[2]}], "
                f"got {counts} and {list(rows.shape)}"
            )
        biases = [None] * len(counts) if bias is None else bias.unbind()
        return torch.cat(list(map(F.linear, rows.to(weight.dtype).split(counts), weight.unbind(), biases)))


class FMoELinear(nn.Module):
    """`weight` [n, out, in] and `bias` [n, out], for rows that are sorted by expert. `rank` is only stored."""

    def __init__(self, num_expert: int, in_feat: int, out_feat: int, bias: bool = True, rank: int = 0) -> None:
        super().__init__()
        for name, count in (("num_expert", num_expert), ("in_feat", in_feat), ("out_feat", out_feat)):
            check_count(name, count)
        self.num_expert, self.in_feat, self.out_feat, self.rank = num_expert, in_feat, out_feat, rank
        self.weight = nn.Parameter(torch.empty(num_expert, out_feat, in_feat))
        self.bias = nn.Parameter(torch.zeros(num_expert, out_feat)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """FastMoE's scale, with a fan-in of in·out: programs were tuned to it."""
        bound = 1 / math.sqrt(self.in_feat * self.out_feat)
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, inp: Tensor, fwd_expert_count: Tensor) -> Tensor:
        """`inp` [R, in] to [R, out]. Expert j takes the next `fwd_expert_count[j]` rows."""
        return MOELinear.apply(inp, fwd_expert_count, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"num_expert={self.num_expert}, in_features={self.in_feat}, out_features={self.out_feat}"
        return f"{sizes}, bias={self.bias is not None}"
