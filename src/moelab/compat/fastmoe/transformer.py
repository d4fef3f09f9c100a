"""`fmoe.transformer`: the feed-forward block, on moelab's fused kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.checks import check_batch, check_tensor
from moelab.compat.fastmoe._copies import customised
from moelab.compat.fastmoe._mixing import Mix
from moelab.compat.fastmoe.layers import FMoE
from moelab.compat.fastmoe.linear import FMoELinear
from moelab.ops import fused_moe

Activation = Callable[[Tensor], Tensor]
_GELU = nn.GELU()


class _Expert(nn.Module):
    """`num_expert` two-layer networks, under the names that FastMoE's checkpoints use."""

    def __init__(self, num_expert: int, d_model: int, d_hidden: int, activation: Activation, rank: int = 0) -> None:
        super().__init__()
        self.htoh4 = FMoELinear(num_expert, d_model, d_hidden, rank=rank)
        self.h4toh = FMoELinear(num_expert, d_hidden, d_model, rank=rank)
        self.activation = activation

    def forward(self, inp: Tensor, fwd_expert_count: Tensor) -> Tensor:
        return self.h4toh(self.activation(self.htoh4(inp, fwd_expert_count)), fwd_expert_count)


class FMoETransformerMLP(FMoE):
    """Experts of two biased linear layers, from [..., D] to [..., D], with no residual and no norm.

    `expert_dp_comm` is the experts' `dp_comm` tag, `expert_rank` is unused, and `kwargs` go to `FMoE`.
    """

    def __init__(
        self,
        num_expert: int = 32,
        d_model: int = 1024,
        d_hidden: int = 4096,
        activation: Activation = _GELU,
        expert_dp_comm: str = "none",
        expert_rank: int = 0,
        **kwargs: Any,
    ) -> None:
        if isinstance(activation, type) or not callable(activation):
            raise TypeError(f"activation must be a module or a function, such as nn.GELU(), got {activation!r}")
        super().__init__(num_expert, d_model, expert=lambda dim: _Expert(1, dim, d_hidden, activation), **kwargs)
        self.mark_parallel_comm(expert_dp_comm)

    def forward(self, inp: Tensor) -> Tensor:
        check_tensor("inp", inp)
        check_batch("inp", inp, self.d_model, None, next(self.parameters(), inp).device)
        return super().forward(inp.reshape(-1, self.d_model)).reshape(inp.shape)

    def _mixer(self, copies: Sequence[nn.Module] | None) -> Mix:
        experts = copies or self._plain_experts()
        kinds = {_kind(expert) for expert in experts}
        if len(kinds) != 1 or (activation := kinds.pop()[0]) is None:
            return super()._mixer(copies)
        # Programs and optimiser checkpoints expect each expert to own its parameters, so they are joined here.
        w1, b1, w2, b2 = (
            torch.cat([getattr(getattr(expert, layer), name) for expert in experts])
            for layer in ("htoh4", "h4toh")
            for name in ("weight", "bias")
        )
        return lambda x, ids, weights, max_routes: fused_moe(
            x.to(w1.dtype), w1, w2, ids, weights, b1=b1, b2=b2, activation=activation, max_routes=max_routes
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Also take the checkpoints of older FastMoE, where one `_Expert` holds all the experts."""
        start = f"{prefix}experts."
        if not self.experts_fused:
            for key in [key for key in state_dict if key.startswith((f"{start}htoh4.", f"{start}h4toh."))]:
                for j, part in enumerate(state_dict.pop(key).split(1)):
                    state_dict[f"{start}{j}.{key.removeprefix(start)}"] = part
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _kind(expert: nn.Module) -> tuple[str | None, int]:
    """The activation's name and the width of an expert that the kernels can stand in for."""
    if type(expert) is not _Expert or any(map(customised, expert.modules())):
        return None, 0
    if any(type(layer) is not FMoELinear or layer.bias is None for layer in (expert.htoh4, expert.h4toh)):
        return None, 0
    function, width = expert.activation, expert.htoh4.out_feat
    if function is F.gelu or (type(function) is nn.GELU and function.approximate == "none"):
        return "gelu", width
    return "relu" if function in (F.relu, torch.relu) or type(function) is nn.ReLU else None, width
