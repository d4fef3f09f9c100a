"""Probes of a single call's result: ids, distinct, capacity and gradient."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from moelab.gates.checker.findings import MODES, NotApplicable, during, require
from moelab.gates.checker.records import routes_of
from moelab.gates.checker.subject import Batch, Subject, task_loss
from moelab.gates.factor import Factor
from moelab.gates.gate import Gate
from moelab.routing import Routing

# Of a weight's relative change per unit of logit. A softmax has about 1, and p/(p + 1e-6) about 1e-5.
_LEAST_SLOPE = 1e-3


def ids(subject: Subject) -> str:
    return f"well-formed on {_on_hard_inputs(subject, _require_well_formed)}"


def distinct(subject: Subject) -> str:
    def require_distinct(gate: nn.Module, batch: Batch, routing: Routing) -> None:
        repeats = (routes_of(routing)["ids"] > 1).any(1)
        require(not repeats.any(), f"{int(repeats.sum())} of {len(repeats)} tokens repeat an expert")

    _on_hard_inputs(subject, require_distinct)
    return "no token repeats an expert on those inputs"


def _on_hard_inputs(subject: Subject, check: Callable[[nn.Module, Batch, Routing], None]) -> str:
    usual = subject.batch()
    broken = usual.x.clone()
    broken[0, 1], broken[1, 2], broken[2, 3], broken[3, 4, 0] = torch.nan, torch.inf, -torch.inf, torch.inf
    few = torch.randint(3, (1, 64), device="cpu").to(subject.device)
    inputs = {
        "ordinary input": usual,
        "skewed input": subject.batch(skew=0.9),
        "ties": replace(usual, x=torch.zeros_like(usual.x)),
        "repeated tokens": Batch(usual.x[0][few], usual.token_ids[0][few]),
        "NaN and inf rows": replace(usual, x=broken),
        "huge values": replace(usual, x=usual.x.clamp(-6, 6) * 1e4),  # still finite in fp16
        "one token": subject.batch(1, 1),
        "zero tokens": subject.batch(1, 0),
        "all padding": replace(usual, mask=torch.zeros_like(usual.token_ids, dtype=torch.bool)),
    }
    for mode, training in MODES.items():
        for name, batch in inputs.items():
            with during(f"{mode}, on {name}"):
                gate = subject.gate(training)
                check(gate, batch, subject.route(gate, batch))
    return ", ".join(inputs)


def _require_well_formed(gate: nn.Module, batch: Batch, routing: Routing) -> None:
    experts, weights, logits, demand = routing.experts, routing.weights, routing.logits, routing.demand
    num_tokens, num_experts = len(batch.real), getattr(gate, "num_experts", len(demand))
    slots, scored = max(experts.shape[-1], 1), max(logits.shape[-1], num_experts)
    for name, tensor, integer, shape in (
        ("experts", experts, True, [num_tokens, slots]),
        ("weights", weights, False, [num_tokens, slots]),
        ("logits", logits, False, [num_tokens, scored]),
        ("demand", demand, True, [num_experts]),
        *((f"loss {name!r}", loss, False, []) for name, loss in routing.losses.items()),
    ):
        typed = tensor.dtype == torch.int64 if integer else tensor.is_floating_point()
        require(
            typed and list(tensor.shape) == shape and tensor.device == batch.x.device,
            f"{name} must be {'int64' if integer else 'floating'} {shape} on {batch.x.device}, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}",
        )
    outside = experts[(experts < -1) | (experts >= num_experts)]
    require(len(outside) == 0, f"ids {outside.unique()[:3].tolist()} are outside [-1, {num_experts})")
    require((weights[experts < 0] == 0).all(), "an empty slot has a weight other than 0")
    require(weights[batch.x.isfinite().all(-1).flatten()].isfinite().all(), "a finite token has a NaN or inf weight")
    require((demand >= 0).all(), "demand is negative")
    routes, bound = int((experts >= 0).sum()), routing.max_routes
    require(bound is None or routes <= bound, f"{routes} routes exceed max_routes={bound}")


def capacity(subject: Subject) -> str:
    skewed = subject.batch(length=50, skew=0.9)
    inputs = {
        "skewed input": skewed,
        "identical tokens": subject.batch(skew=1),
        "skewed input with padding": subject.padded(skewed),
        "ordinary input": subject.batch(),
        "a few tokens": subject.batch(1, 7, skew=0.9),
    }
    held: dict[str, str] = {}
    for mode, training in MODES.items():
        for name, batch in inputs.items():
            with during(f"{mode}, on {name}"):
                gate = subject.gate(training)
                routing = subject.route(gate, batch)
                busiest, num_tokens = int(routes_of(routing)["ids"].sum(0).max()), int(batch.real.sum())
                for source, limit in _limits(subject, gate, routing, num_tokens).items():
                    served = f"an expert serves {busiest} routes of {num_tokens} tokens"
                    require(busiest <= limit, f"{served}, but {source} allows {limit}")
                    held.setdefault(mode, f"{mode} {busiest} served, {int(routing.demand.max())} asked, limit {limit}")
    if not held:
        raise NotApplicable("the gate declares no expert_capacity, and no capacity_factor was given")
    return "busiest expert under skew: " + "; ".join(held.values())


def _limits(subject: Subject, gate: nn.Module, routing: Routing, num_tokens: int) -> dict[str, int]:
    """Each limit that is claimed for the gate, by who claims it."""
    limits = {}
    declare = getattr(gate, "expert_capacity", None)
    if declare is not None and (limit := declare(num_tokens)) is not None:
        limits["expert_capacity"] = limit
    elif isinstance(gate, Gate):
        # A later stage that declares nothing is taken to respect the limit before it.
        for stage in (gate.select, *gate.capacity):
            declare = getattr(stage, "expert_capacity", None)
            if declare is not None and (limit := declare(num_tokens, gate.score.num_experts)) is not None:
                limits = {f"its stage {type(stage).__name__}": limit}
    if subject.capacity_factor is not None:
        stated = (getattr(module, "top_k", None) for module in gate.modules())
        top_k = subject.top_k or next(filter(None, stated), routing.experts.shape[1])
        limit = Factor(subject.capacity_factor).ceil(top_k * num_tokens, routing.logits.shape[1])
        limits[f"capacity_factor={subject.capacity_factor} with top_k={top_k}"] = limit
    return limits


def gradient(subject: Subject) -> str:
    """The router is the parameters behind the logits. The gradient that those give it is the yardstick."""
    gate, batch = subject.gate(), subject.batch(length=512)
    x = batch.x.requires_grad_()
    routing = subject.route(gate, batch)
    leaves: dict[str, Tensor] = {name: p for name, p in gate.named_parameters() if p.requires_grad}
    leaves = leaves or {"the input": x}
    logits, weights = routing.logits, routing.weights.detach().double()
    direct = _gradient_norms((logits * torch.randn_like(logits)).sum(), leaves)
    router = {name: norm / logits.numel() ** 0.5 for name, norm in direct.items() if norm > 0}
    task = _gradient_norms(task_loss(routing, batch.real), leaves)
    require(any(task.values()), "the task loss has no gradient through the weights")
    slopes = {name: task[name] / float(weights.norm()) / router.get(name, 1) for name in router or leaves}
    broken = [name for name, norm in task.items() if not norm < torch.inf]
    require(not broken, f"the task gradient of {', '.join(broken)} is not finite")
    name = max(slopes, key=slopes.__getitem__)
    require(
        slopes[name] > max(_LEAST_SLOPE, torch.finfo(routing.weights.dtype).eps),
        f"the task gradient of {name} is rounding noise (relative size {slopes[name]:.1g})",
    )
    unused = [repr(loss) for loss in routing.losses if loss not in routing.coefficients]
    note = f"; aux_loss leaves out {', '.join(unused)}, for want of routing.coefficients" if unused else ""
    return f"the task loss reaches {name} (relative size {slopes[name]:.2g}){note}"


def _gradient_norms(loss: Tensor, leaves: dict[str, Tensor]) -> dict[str, float]:
    if not loss.requires_grad:
        return dict.fromkeys(leaves, 0.0)
    gradients = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, materialize_grads=True)
    return {name: float(value.double().norm()) for name, value in zip(leaves, gradients, strict=True)}
