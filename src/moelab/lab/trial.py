"""What an untrained gate does with one batch of skewed logits, on the CPU."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from moelab.checks import check_count, check_number
from moelab.gates import Gate
from moelab.lab import metrics
from moelab.lab.counts import Routes, count
from moelab.lab.factories import Factory, build_gate

_DIM, _VOCABULARY = 8, 1024


class Outcome(NamedTuple):
    """Routes [E] that each expert was asked for, served and dropped; and the experts [T] that served each token."""

    demand: np.ndarray
    served: np.ndarray
    dropped: np.ndarray
    per_token: np.ndarray
    capacity: int | None
    doubts: list[str]  # the gate's warnings

    @property
    def drop_rate(self) -> float:
        return float(metrics.drop_rate(self.demand, self.dropped))

    @property
    def served_violation(self) -> float:
        return float(metrics.max_violation(self.served))


def route_batch(
    gate: str | Factory,
    num_experts: int,
    top_k: int,
    capacity_factor: float | None,
    skew: float,
    *,
    tokens: int = 1024,
    seed: int = 0,
) -> Outcome:
    """Route, in training mode, Gaussian logits less `skew`·ln(e + 1) for expert e, centred on zero.

    For gates that hash, token id i comes with a probability in proportion to (i + 1)^-`skew`.
    A `capacity_factor` of None is the gate's own. The caller's random numbers are left alone.
    """
    check_number("skew", skew)
    check_count("tokens", tokens)
    options = {} if capacity_factor is None else {"capacity_factor": capacity_factor}
    with torch.random.fork_rng(devices=[]), torch.no_grad(), warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always", UserWarning)
        built = build_gate(gate, _DIM, num_experts, top_k, **options)
        if not isinstance(built, Gate):
            raise TypeError(f"only a moelab.gates.Gate can route given logits, got {type(built).__name__}")
        torch.default_generator.manual_seed(seed)  # after building, so that every gate gets the same batch
        handicap = skew * torch.arange(1, built.score.num_experts + 1).log()
        logits = torch.randn(tokens, len(handicap)) - handicap + handicap.mean()
        token_ids = torch.arange(1.0, _VOCABULARY + 1).pow(-skew).multinomial(tokens, replacement=True)
        routing = built.route(logits, token_ids=token_ids)
    counts = count([[Routes.of(routing)]])
    return Outcome(
        demand=np.array(counts["demand"][0]),
        served=metrics.served(counts)[0],
        dropped=np.array(counts["dropped"][0]),
        per_token=(routing.experts >= 0).sum(1).numpy(),
        capacity=built.expert_capacity(tokens),
        doubts=list(dict.fromkeys(str(doubt.message) for doubt in doubts)),
    )


@dataclass(frozen=True)
class Trial:
    """A case for `bench.benchmark`: a batch for each of the `seeds`, at each of the `skews`. None is dropless."""

    gate: str
    num_experts: int
    top_k: int
    capacity_factor: float | None
    skews: list[float]
    seeds: list[int]


def trial_rows(case: Trial, _: torch.device) -> Iterator[dict[str, Any]]:
    factor = math.inf if case.capacity_factor is None else case.capacity_factor
    for skew, seed in product(case.skews, case.seeds):
        outcome = route_batch(case.gate, case.num_experts, case.top_k, factor, skew, seed=seed)
        yield {"skew": skew, "seed": seed, "drop_rate": outcome.drop_rate, "served_violation": outcome.served_violation}
