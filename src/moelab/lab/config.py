"""What defines a training run, and its size in each profile."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import nn

from moelab.checks import check_count, check_number
from moelab.lab.factories import Factory, build_gate, gate_name, is_preset
from moelab.layers.moe import MoE
from moelab.ops.backends import resolve_backend


@dataclass(frozen=True, kw_only=True)
class Config:
    """A model and how to train it. docs/lab.md describes each field."""

    dim: int = 64
    layers: int = 2
    heads: int = 2
    hidden_dim: int = 64
    num_experts: int = 8
    gate: str | Factory = "topk"
    top_k: int | None = None
    gate_options: Mapping[str, Any] = field(default_factory=dict)
    shared_experts: int = 0
    activation: str = "swiglu"
    dense: bool = False
    backend: str = "auto"
    context: int = 64
    batch: int = 16
    accumulation: int = 1
    single_domain: bool = False
    steps: int = 300
    learning_rate: float = 6e-3
    eval_windows: int = 512
    traffic_ranks: int = 1
    keep_routes: bool = False
    cuda_graph: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("dim", "layers", "heads", "context", "batch", "accumulation", "steps", "eval_windows"):
            check_count(name, getattr(self, name))
        for name in ("num_experts", "traffic_ranks"):
            check_count(name, getattr(self, name))
        check_count("seed", self.seed, minimum=0, maximum=2**32 - 1)
        flags = dict.fromkeys(("dense", "single_domain", "keep_routes", "cuda_graph"), bool)
        for name, kind in (*flags.items(), ("gate_options", Mapping)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}")
        if isinstance(self.gate, nn.Module) or not (isinstance(self.gate, str) or callable(self.gate)):
            given = type(self.gate).__name__
            raise TypeError(f"gate must be a preset, module:factory or a function that builds one, got {given}")
        if misplaced := [name for name in self.gate_options if hasattr(self, name)]:
            raise ValueError(f"{misplaced[0]} is a field of the config, not an option of the gate")
        check_number("learning_rate", self.learning_rate, positive=True)
        for whole, part in (("dim", "heads"), ("batch", "accumulation"), ("num_experts", "traffic_ranks")):
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(f"{part}={getattr(self, part)} does not divide {whole}={getattr(self, whole)}")
        # Never the user's gate: a config may come from a file, and opening a file must run no code that it names.
        if is_preset(self.gate):
            with torch.device("meta"):
                self.build_layer()  # so that a sweep fails before its first run, not at its last

    def with_options(self, **options: Any) -> Self:
        """A copy whose gate has `options` as well."""
        return replace(self, gate_options={**self.gate_options, **options})

    def build_gate(self) -> nn.Module:
        """A gate alone. It leaves the random state as it is."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            return build_gate(self.gate, self.dim, self.num_experts, self.top_k, **self.gate_options)

    def build_layer(self) -> MoE:
        layer_of = partial(
            MoE,
            self.dim,
            self.hidden_dim,
            self.num_experts,
            activation=self.activation,
            shared_experts=self.shared_experts,
            backend=self.backend,
        )
        if is_preset(self.gate):
            return layer_of(gate_name(self.gate), self.top_k, **self.gate_options)
        # As with a preset, the gate draws its weights last, so that one seed gives the same experts whatever the gate.
        layer = layer_of(nn.Identity())
        layer.gate = build_gate(self.gate, self.dim, self.num_experts, self.top_k, **self.gate_options)
        return layer

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a dropless capacity factor becomes the text "Infinity"."""
        fields = vars(self) | {"gate": gate_name(self.gate), "gate_options": dict(self.gate_options)}
        return json.loads(json.dumps(fields), parse_constant=str)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        options = {name: math.inf if value == "Infinity" else value for name, value in fields["gate_options"].items()}
        return cls(**{**fields, "gate_options": options})


class Profile(NamedTuple):
    name: str
    device: str
    vocab_size: int
    config: Config


_SMOKE = Config(dim=16, hidden_dim=16, context=16, batch=4, steps=4, eval_windows=4)
_GPU = Config(
    dim=256,
    layers=4,
    heads=4,
    hidden_dim=256,
    num_experts=16,
    context=128,
    batch=64,
    steps=500,
    learning_rate=3e-3,
    eval_windows=1024,
)
PROFILES = {
    "smoke": Profile("smoke", "cpu", 256, _SMOKE),
    "cpu": Profile("cpu", "cpu", 512, Config()),
    "gpu": Profile("gpu", "cuda", 2048, _GPU),
}


def find_profile(name: str = "auto") -> Profile:
    """By default `gpu` where the Triton kernels can run, and else `cpu`."""
    if name == "auto":
        fused = (
            torch.cuda.is_available() and resolve_backend("auto", torch.device("cuda"), torch.bfloat16) != "reference"
        )
        name = "gpu" if fused else "cpu"
    if name not in PROFILES:
        raise ValueError(f"unknown profile {name!r}; choose from auto, {', '.join(PROFILES)}")
    return PROFILES[name]
