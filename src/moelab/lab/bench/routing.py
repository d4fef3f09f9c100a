"""The routing benchmark: from logits to a finished plan, with DeepSeek-V3's gate."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moelab import gates
from moelab.lab.bench import timing
from moelab.lab.bench.cases import SIZES, token_counts
from moelab.lab.bench.records import Row, checked, timed
from moelab.ops import router
from moelab.ops.backends import resolve_backend
from moelab.ops.select import choose_plan
from moelab.routing import Plan

NUM_EXPERTS, TOP_K, NUM_GROUPS, TOP_GROUPS, SCALE = 256, 8, 8, 4, 2.5
_SELECTION, _WEIGHING = router.Selection(TOP_K, NUM_GROUPS, TOP_GROUPS, 2), router.Weighing("sigmoid", True, SCALE)
_CALLS = 8  # between two readings of the clock, which costs as much as a launch
Routed = tuple[Tensor, Plan]


@dataclass(frozen=True)
class RoutingCase:
    tokens: int
    seconds: float


def routing_cases(profile: str, tokens: Iterable[int] | None = None) -> list[RoutingCase]:
    return [RoutingCase(count, SIZES[profile].seconds / 10) for count in token_counts(profile, tokens)]


def _plain_torch(logits: Tensor, bias: Tensor) -> Routed:
    """The fewest operations we know. It breaks ties at will, and allows for no empty slots."""
    scores = logits.sigmoid()
    groups = (scores + bias).view(len(logits), NUM_GROUPS, -1)
    best_groups = groups.topk(2).values.sum(-1).topk(TOP_GROUPS, sorted=False).indices
    closed = torch.ones_like(groups[..., 0], dtype=torch.bool).scatter_(1, best_groups, False)
    experts = groups.masked_fill_(closed[..., None], -torch.inf).flatten(1).topk(TOP_K).indices
    weights = scores.gather(1, experts)
    weights = weights / weights.sum(1, keepdim=True) * SCALE
    keys, routes = experts.flatten().short().sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(NUM_EXPERTS + 1, dtype=keys.dtype, device=keys.device))
    rows = torch.empty_like(routes).scatter_(0, routes, torch.arange(len(routes), device=keys.device))
    return weights, Plan(routes, routes // TOP_K, rows.view_as(experts), offsets)


def _contenders(bias: Tensor) -> dict[str, Callable[[Tensor], Routed]]:
    def plan(backend: str, experts: Tensor) -> Plan:
        return choose_plan(backend, bias.device, NUM_EXPERTS, experts.numel())(experts, NUM_EXPERTS, experts.numel())

    def kernels(logits: Tensor) -> Routed:
        experts, weights = router.route(logits, bias, _SELECTION, _WEIGHING, "auto")
        return weights, plan("auto", experts)

    def whole(gate: gates.Gate, logits: Tensor) -> Routed:
        routing = gate.route(logits)
        return routing.weights, plan(gate.backend, routing.experts)

    found: dict[str, Callable[[Tensor], Routed]] = {
        "moelab": kernels,
        "plain torch": partial(_plain_torch, bias=bias),
    }
    backends = {"whole gate": "auto"}
    if resolve_backend("auto", bias.device, bias.dtype) == "cuda":
        backends["whole gate, no extension"] = "triton"
    for name, backend in backends.items():
        gate = gates.create("deepseek_v3", 1, NUM_EXPERTS, backend=backend).to(bias.device)
        gate.balance_bias.copy_(bias)
        found[name] = partial(whole, gate)
    return found


def _draw(tokens: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Gaussian logits and bias. The odd token with a tie takes the first one's logits, so all must agree exactly."""
    generator = torch.Generator(device).manual_seed(0)
    logits = torch.randn(tokens, NUM_EXPERTS, generator=generator, device=device)
    bias = 0.05 * torch.randn(NUM_EXPERTS, generator=generator, device=device)
    keys = logits.sigmoid() + bias
    upwards, downwards = (router.select(values, None, _SELECTION, "reference") for values in (keys, keys.flip(1)))
    return logits.where((upwards + downwards == NUM_EXPERTS - 1).all(1, keepdim=True), logits[:1]), bias


def routing_rows(case: RoutingCase, device: torch.device) -> Iterator[Row]:
    """The "whole gate" is `gate.route`, which also counts the demand and computes the balance loss and the z-loss."""
    logits, bias = _draw(case.tokens, device)
    weights, plan = _plain_torch(logits, bias)

    def error(name: str, routed: Routed) -> float:
        what = f"{name} at {case.tokens} tokens"
        for part in ("routes", "tokens", "rows", "offsets"):
            if not torch.equal(getattr(routed[1], part).long(), getattr(plan, part)):
                raise ArithmeticError(f"{what} is wrong: its plan has other {part}")
        return checked(what, [routed[0]], [weights], 1e-6)

    for name, contender in _contenders(bias).items():
        call = partial(_repeat, contender, logits)
        row = {"contender": name, "mode": "eager", "error": error(name, call())}
        yield row | timed(call, case.seconds, device, calls=_CALLS)
        if device.type == "cuda":
            replay, routed = timing.captured(call)
            replay()
            row = {"contender": name, "mode": "graph", "error": error(f"{name} in a graph", routed)}
            yield row | timed(replay, case.seconds, device, calls=_CALLS)


def _repeat(contender: Callable[[Tensor], Routed], logits: Tensor) -> Routed:
    for _ in range(_CALLS - 1):
        contender(logits)
    return contender(logits)
