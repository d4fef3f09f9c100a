"""Muon for models with stacked experts, and AdamW for their other parameters, in one optimiser.

Muon (Jordan et al. 2024) replaces a matrix's momentum U·S·Vᵀ by about U·Vᵀ, so that rare directions learn as fast as
common ones. That has a meaning only for one linear map. A stack [E, 2I, D] of gated experts holds 2E of them, and each
is orthogonalised on its own: a busy expert does not drown an idle one, and sharding does not change the step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.adamw import adamw

from moelab.checks import check_count, check_number
from moelab.gates.gate import Gate
from moelab.gates.ranks import local
from moelab.kernels.activations import find_activation
from moelab.layers.experts import Experts, FeedForward
from moelab.layers.moe import MoE
from moelab.ops.backends import check_backend, compute_dtype, running_on
from moelab.ops.plain import is_plain, wants_grad
from moelab.ops.select import choose_twin

__all__ = ["Muon", "orthogonalize", "parameter_groups"]

_TOGETHER = 2**24  # small matrices of one shape share their launches, up to so many values


def orthogonalize(matrices: Tensor, backend: str = "auto") -> Tensor:
    """About U·Vᵀ for each U·S·Vᵀ of `matrices` [N, rows, columns], by Newton-Schulz iteration. Zero stays zero."""
    obstacle = _obstacle(matrices := matrices.contiguous())
    if matrices.dtype == torch.float16 or matrices.shape[1:].numel() >= 2**31:
        obstacle = "it takes no float16, which lacks the range, and no matrix of 2^31 values"
    with running_on(matrices.device):
        return choose_twin("muon", "orthogonalize", backend, matrices, obstacle=obstacle)(matrices)


def _obstacle(*tensors: Tensor) -> str | None:
    """To Triton's kernels."""
    fit = is_plain(*tensors) and not wants_grad(*tensors) and all(tensor.is_contiguous() for tensor in tensors)
    return None if fit else "it takes contiguous tensors that neither autograd nor a compiler follows"


class Muon(torch.optim.Optimizer):
    """Nesterov momentum, orthogonalised and scaled by √max(1, rows / columns). Nothing is read on the host.

    Every argument but the last two can be set for each group, and `parameter_groups` makes the groups of a model.
    A 16-bit matrix keeps what rounding took from it in the optimiser's state, so small steps add up.

    Args:
        params: tensors [..., parts · rows, columns] or groups of them. They may be FSDP2's or sharded experts'.
        lr: a number, or for a CUDA graph a tensor on the device.
        momentum: the share of the momentum that a step keeps.
        weight_decay: decoupled, as AdamW's.
        parts: how many matrices lie one below another, such as 2 for a gated unit's gate and up.
        adam: take AdamW's step instead, with `betas` and `eps`.
        dtype: that of the iteration. By default bfloat16 on a GPU that multiplies it in hardware, and else float32.
        backend: as in `MoE`. The fused kernels are Triton's.
    """

    dtype: torch.dtype | None = None
    backend = "auto"

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 0.02,
        *,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        parts: int = 1,
        adam: bool = False,
        betas: tuple[float, float] = (0.8, 0.95),
        eps: float = 1e-8,
        dtype: torch.dtype | None = None,
        backend: str = "auto",
    ) -> None:
        check_backend(backend)
        self.dtype, self.backend = dtype, backend
        shared = {"lr": lr, "weight_decay": weight_decay, "adam": adam, "fused": True}  # steps load onto the device
        super().__init__(params, shared | {"momentum": momentum, "parts": parts, "betas": betas, "eps": eps})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_count("parts", group["parts"])
        for name in ("lr", "weight_decay", "eps"):
            check_number(name, float(group[name]))
        for name, value in (("momentum", group["momentum"]), *(("each of betas", beta) for beta in group["betas"])):
            check_number(name, value, below=1)
        for parameter in () if group["adam"] else group["params"]:
            if parameter.dim() < 2 or parameter.shape[-2] % group["parts"]:
                raise ValueError(
                    f"Muon takes matrices in {group['parts']} equal parts, got {list(parameter.shape)}; "
                    "use moelab.optim.parameter_groups, or a group with adam=True"
                )
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            if stepped := [parameter for parameter in group["params"] if parameter.grad is not None]:
                with torch.autocast(stepped[0].device.type, enabled=False):
                    (self._adam if group["adam"] else self._muon)(stepped, group)
                torch.autograd.graph.increment_version(stepped)  # a shard was written behind its DTensor's back
        return loss

    def _muon(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for alike in _batches(parameters):
            with running_on(alike[0].device):
                self._step_together(alike, group)

    def _step_together(self, alike: list[Tensor], group: dict[str, Any]) -> None:
        first = local(alike[0])
        looks = first.new_empty(len(alike), *first.shape, dtype=self.dtype or compute_dtype(first.device))
        kept = ("momentum_buffer", "remainder")[: 2 if first.itemsize == 2 else 1]
        for parameter in alike:
            state = self.state[parameter]
            state.update({name: torch.zeros_like(parameter) for name in kept if name not in state})
        states = [{name: local(self.state[parameter][name]) for name in kept} for parameter in alike]
        obstacle = _obstacle(*map(local, alike), *(tensor for state in states for tensor in state.values()))
        look_ahead, descend = (
            choose_twin("muon", step, self.backend, first, obstacle=obstacle) for step in ("look_ahead", "descend")
        )
        for parameter, state, look in zip(alike, states, looks, strict=True):
            look_ahead(local(parameter.grad), state["momentum_buffer"], group["momentum"], look)
        looks, own_part = _whole_matrices(looks, alike[0])
        rows, columns = looks.shape[-2] // group["parts"], looks.shape[-1]
        updates = own_part(orthogonalize(looks.view(-1, rows, columns), self.backend).view_as(looks))
        rate = first.new_empty((), dtype=torch.promote_types(first.dtype, torch.float32)).fill_(group["lr"])
        size = max(1, rows / columns) ** 0.5
        for parameter, state, update in zip(alike, states, updates, strict=True):
            descend(local(parameter), state.get("remainder"), update, rate, size, group["weight_decay"])

    def _adam(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if not (state := self.state[parameter]):
                state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        firsts, seconds, steps = (
            [local(self.state[parameter][name]) for parameter in parameters]
            for name in ("exp_avg", "exp_avg_sq", "step")
        )
        weights, grads = [*map(local, parameters)], [local(parameter.grad) for parameter in parameters]
        options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        options["beta1"], options["beta2"] = group["betas"]
        adamw(weights, grads, firsts, seconds, [], steps, fused=True, amsgrad=False, maximize=False, **options)


def _batches(parameters: list[Tensor]) -> Iterator[list[Tensor]]:
    """The same on every rank."""
    kinds = defaultdict(list)
    for each in parameters:
        layout = [getattr(each, name, None) for name in ("device_mesh", "placements")]
        kinds[each.shape, each.dtype, each.device, *layout].append(each)
    for alike in kinds.values():
        count = max(1, _TOGETHER // max(1, alike[0].numel()))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _whole_matrices(stack: Tensor, like: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """If the sharding of `like` cuts its matrices: all ranks' parts of `stack` joined, and the way back."""
    placements = enumerate(getattr(like, "placements", ()))
    cuts = [(axis, each.dim - like.dim()) for axis, each in placements if getattr(each, "dim", -1) >= like.dim() - 2]
    if not cuts:
        return stack, lambda whole: whole
    if len(cuts) > 1:
        raise NotImplementedError(f"Muon joins a matrix over one dimension of a mesh, but got {like.placements}")
    (axis, dim), mesh = cuts[0], like.device_mesh
    length, own = like.shape[dim], stack.shape[dim]
    most = -(-length // mesh.size(axis))
    padded = nn.functional.pad(stack, (0, 0) * (-dim - 1) + (0, most - own))
    shares = [torch.empty_like(padded) for _ in range(mesh.size(axis))]
    dist.all_gather(shares, padded, mesh.get_group(axis))  # not `full_tensor`, which gloo lacks for CUDA tensors
    start = min(most * mesh.get_local_rank(axis), length)
    return torch.cat(shares, dim).narrow(dim, 0, length).contiguous(), lambda whole: whole.narrow(dim, start, own)


def parameter_groups(
    model: nn.Module,
    *,
    head: nn.Module | None,
    adam_lr: float = 0.006,
    embedding_lr: float | None = None,
    router_lr: float | None = 0.003,
) -> list[dict[str, Any]]:
    """Groups for `Muon`, each with a `role`. Make them after any sharding.

    Stacked experts and the weights of `nn.Linear` are "hidden", and get Muon at the optimiser's rate. A linear layer
    that fuses several maps may say how many in an attribute `parts`. The others get AdamW: "embedding", "router" (all
    that is in a gate), and "other", with the output layer `head`. A rate of None is `adam_lr`. Vectors never decay.
    """
    roles: dict[Tensor, tuple[str, int]] = {}

    def assign(parameters: Iterable[Tensor], role: str, parts: int = 1) -> None:
        """The first to claim a parameter has it."""
        for parameter in parameters:
            roles.setdefault(parameter, (role, parts))

    if head is not None and head not in model.modules():
        raise ValueError(f"head must be a module of the model, or None, got a foreign {type(head).__name__}")
    assign(() if head is None else head.parameters(), "other")
    for module in model.modules():  # parents first
        if isinstance(module, Gate):
            assign(module.parameters(), "router")
        elif isinstance(module, MoE):
            assign(module.gate.parameters(), "router")
            assign(() if module.shared_gate is None else module.shared_gate.parameters(), "router")
            if isinstance(module.experts, Experts):
                assign([module.experts.w1], "hidden", find_activation(module.experts.activation).parts)
            assign((stack for stack in module.experts.parameters() if stack.dim() == 3), "hidden")
        elif isinstance(module, FeedForward):
            assign([module.up.weight], "hidden", module.activation.parts)
        elif isinstance(module, nn.Linear):
            assign([module.weight], "hidden", getattr(module, "parts", 1))
        elif isinstance(module, nn.Embedding):
            assign([module.weight], "embedding")
    members = defaultdict(list)
    for parameter in model.parameters():
        members[*roles.get(parameter, ("other", 1)), parameter.dim() > 1].append(parameter)
    rates, groups = {"embedding": embedding_lr, "router": router_lr}, []
    for (role, parts, decays), params in members.items():
        rate = adam_lr if rates.get(role) is None else rates[role]
        step = {"parts": parts} if role == "hidden" else {"adam": True, "lr": rate}
        groups.append({"params": params, "role": role, **step, **({} if decays else {"weight_decay": 0.0})})
    return groups
