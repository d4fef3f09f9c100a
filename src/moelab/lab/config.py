"""What defines a training run."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from moelab.checks import check_choice, check_count, check_number
from moelab.lab.devices import seeded
from moelab.lab.factories import Factory, build_gate, build_own, gate_name, is_preset
from moelab.layers.moe import MoE

_CHOICES = {
    "positions": ("rotary", "learned"),
    "norms": ("fixed", "learned"),
    "init": ("zero", "uniform"),
    "optimizer": ("muon", "adamw"),
    "schedule": ("linear", "cosine"),
    "eval_split": ("held_out", "validation", "test"),
}
_NUMBERS = dict.fromkeys(("learning_rate", "muon_rate", "logit_cap", "clip_norm"), True)  # whether 0 is refused
_NUMBERS |= dict.fromkeys(
    ("embedding_rate", "router_rate", "weight_decay", "warm_up", "cool_down", "final_rate"), False
)
_OPTIONAL = ("logit_cap", "clip_norm", "embedding_rate", "router_rate")


@dataclass(frozen=True, kw_only=True)
class Config:
    """A language model and how to train it. The fields of the recipe are in docs/reference/training.md.

    Args:
        dim: the width of a pre-norm decoder.
        layers: its blocks.
        heads: the heads of each block's attention.
        model: your own factory, (config, vocab_size) → `LanguageModel`.
        hidden_dim: as in `MoE`, like `num_experts`, `top_k`, `shared_experts`, `latent_dim`, `activation`, `backend`
            and `precision`, which goes for dense blocks too.
        gate: a preset's name, or your own factory. A gate that takes `token_ids` gets them.
        gate_options: the preset's options, or the factory's keywords.
        experts: your own factory, (dim, hidden_dim, num_experts) → a layer's experts.
        dense: use one network as wide as a token's experts together: equal active FLOPs, without the router's.
            It counts the real experts that a token asks for on average: the target of "remoe", "longcat" and
            "expert_threshold", and for other gates the mean on random input before training.
        dense_layers: the blocks, counted from 0, that are dense in that way. A run's counts have no row for them.
        context: the tokens in a sequence.
        batch: the sequences in a step.
        accumulation: micro-batches that share a step's `batch`. Capacity and balance losses see one at a time.
        single_domain: draw each micro-batch from one of the corpus's domains. Over many steps they keep their shares.
        steps: the optimiser's steps.
        half_weights: on a GPU, store the matrices that Muon trains in bfloat16, which spares casting them and their
            gradients. Muon keeps what rounding takes. Micro-batches' gradients then add up in bfloat16.
        eval_windows: held-out sequences to score: evenly spaced, and mixed into batches of the training size.
        eval_split: "validation" and "test" are halves of the held-out text, to tune on one and judge on the other.
            They take 64 stretches of it in turn, so each has every domain and few documents are in both.
        traffic_ranks: above 1, record the routes between so many virtual ranks. Each holds an equal run of the
            experts and of a micro-batch's tokens. It changes no routing.
        keep_routes: record every token's experts in the last micro-batch of training.
        seed: runs of one seed and length see the same batches, and start equal wherever their models have the same
            parts.
    """

    # The model
    dim: int = 64
    layers: int = 2
    heads: int = 2
    positions: str = "rotary"
    qk_norm: bool = True
    norms: str = "fixed"
    logit_cap: float | None = 15.0
    init: str = "zero"
    model: str | Factory | None = None
    # Its feed-forward layers
    hidden_dim: int = 64
    num_experts: int = 8
    gate: str | Factory = "topk"
    top_k: int | None = None
    gate_options: Mapping[str, Any] = field(default_factory=dict)
    experts: str | Factory | None = None
    shared_experts: int = 0
    latent_dim: int | None = None
    activation: str = "swiglu"
    dense: bool = False
    dense_layers: tuple[int, ...] = ()
    backend: str = "auto"
    precision: str | None = None
    # The batches
    context: int = 64
    batch: int = 16
    accumulation: int = 1
    single_domain: bool = False
    replacement: bool = False
    # The optimiser
    optimizer: str = "muon"
    muon_rate: float = 0.02
    learning_rate: float = 6e-3
    embedding_rate: float | None = 0.2
    router_rate: float | None = 3e-3
    betas: tuple[float, float] = (0.8, 0.95)
    weight_decay: float = 0.0
    clip_norm: float | None = None
    half_weights: bool = False
    # The schedule
    steps: int = 300
    warm_up: float = 0.03
    cool_down: float = 0.6
    schedule: str = "linear"
    final_rate: float = 0.0
    # The run
    eval_windows: int = 512
    eval_split: str = "held_out"
    traffic_ranks: int = 1
    keep_routes: bool = False
    compile: bool = True
    cuda_graph: bool = True
    deterministic: bool = True
    seed: int = 0

    def __post_init__(self) -> None:
        self._check_each()
        self._check_dense_layers()
        if misplaced := [name for name in self.gate_options if hasattr(self, name)]:
            raise ValueError(f"{misplaced[0]} is a field of the config, not an option of the gate")
        for whole, part in (("dim", "heads"), ("batch", "accumulation"), ("num_experts", "traffic_ranks")):
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(f"{part}={getattr(self, part)} does not divide {whole}={getattr(self, whole)}")
        if self.positions == "rotary" and self.dim // self.heads % 2:
            raise ValueError(f"rotary positions need heads of even width, got dim={self.dim} and heads={self.heads}")
        # Never the user's code: a config may come from a file, and opening a file must run no code that it names.
        if is_preset(self.gate):
            with torch.device("meta"):
                self._build_layer()  # so that a sweep fails before its first run, not at its last

    def _check_each(self) -> None:
        for name in ("dim", "layers", "heads", "context", "batch", "accumulation", "steps", "eval_windows"):
            check_count(name, getattr(self, name))
        for name in ("num_experts", "traffic_ranks"):
            check_count(name, getattr(self, name))
        if self.latent_dim is not None:
            check_count("latent_dim", self.latent_dim)
        check_count("seed", self.seed, minimum=0, maximum=2**32 - 1)
        flags = {each.name: bool for each in fields(self) if each.type is bool}
        for name, kind in (*flags.items(), ("gate_options", Mapping)):
            if not isinstance(getattr(self, name), kind):
                raise TypeError(f"{name} must be a {kind.__name__}, got {getattr(self, name)!r}")
        for name, choices in _CHOICES.items():
            check_choice(name, getattr(self, name), choices)
        for name, positive in _NUMBERS.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL:
                check_number(name, value, positive=positive)
            if name in ("warm_up", "cool_down", "final_rate") and value > 1:
                raise ValueError(f"{name} is a share, from 0 to 1, got {value}")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TypeError(f"betas must be two numbers, got {self.betas!r}")
        object.__setattr__(self, "betas", tuple(self.betas))
        for beta in self.betas:
            check_number("each of betas", beta, below=1)
        if isinstance(self.experts, int):
            raise TypeError(f"experts builds experts of your own; their number is num_experts={self.experts}")
        for name, given in (("gate", self.gate), ("experts", self.experts or ""), ("model", self.model or "")):
            if isinstance(given, nn.Module) or not (isinstance(given, str) or callable(given)):
                ways = f"{'a preset, ' * (name == 'gate')}module:factory or a function that builds one"
                raise TypeError(f"{name} must be {ways}, got {type(given).__name__}")

    def _check_dense_layers(self) -> None:
        if not isinstance(self.dense_layers, tuple | list | range):
            raise TypeError(f"dense_layers must list blocks, such as [0], got {self.dense_layers!r}")
        for number in self.dense_layers:
            check_count(f"each of dense_layers, with layers={self.layers},", number, minimum=0, maximum=self.layers - 1)
        object.__setattr__(self, "dense_layers", tuple(sorted(set(self.dense_layers))))
        if not (self.dense or self.sparse_layers):
            raise ValueError(f"dense_layers names all {self.layers} blocks; for a model without experts set dense=True")

    @property
    def sparse_layers(self) -> int:
        """How many blocks have experts."""
        return 0 if self.dense else self.layers - len(self.dense_layers)

    def of_block(self, number: int) -> Self:
        """What that block is built from."""
        return replace(self, dense=True) if number in self.dense_layers else self

    @property
    def expert_sizes(self) -> tuple[int, int, int]:
        """The width of the routed experts' tokens, their hidden width, and their number."""
        return self.latent_dim or self.dim, self.hidden_dim, self.num_experts

    def factories(self) -> dict[str, str]:
        """The names of the user's own gate, experts and model."""
        given = {"gate": None if is_preset(self.gate) else self.gate, "experts": self.experts, "model": self.model}
        return {name: gate_name(factory) for name, factory in given.items() if factory is not None}

    def with_recipe(self, name: str) -> Self:
        """A copy of the same sizes and gate that is built and trained as one of `RECIPES` says."""
        check_choice("recipe", name, RECIPES)
        return replace(self, **RECIPES[name])

    def with_options(self, **options: Any) -> Self:
        """A copy whose gate has `options` as well."""
        return replace(self, gate_options={**self.gate_options, **options})

    def build_gate(self) -> nn.Module:
        """A gate alone. It leaves the random state as it is."""
        with seeded(self.seed):
            return build_gate(self.gate, self.dim, self.num_experts, self.top_k, **self.gate_options)

    def build_layer(self) -> MoE:
        layer = self._build_layer()
        if self.experts is not None:
            own = build_own("experts", self.experts, nn.Module, *self.expert_sizes)
            layer.add_module("experts", own)
        return layer

    def _build_layer(self) -> MoE:
        layer_of = partial(
            MoE,
            self.dim,
            self.hidden_dim,
            self.num_experts,
            activation=self.activation,
            shared_experts=self.shared_experts,
            latent_dim=self.latent_dim,
            backend=self.backend,
            precision=self.precision,
        )
        if is_preset(self.gate):
            return layer_of(gate_name(self.gate), self.top_k, **self.gate_options)
        # As with a preset, the gate draws its weights last, so that one seed gives the same experts whatever the gate.
        layer = layer_of(nn.Identity())
        layer.gate = build_gate(self.gate, self.dim, self.num_experts, self.top_k, **self.gate_options)
        return layer

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity, so a dropless capacity factor becomes the text "Infinity"."""
        values = vars(self) | self.factories() | {"gate_options": dict(self.gate_options)}
        return json.loads(json.dumps(values), parse_constant=str)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """A record without the fields of a recipe was made with the classic one."""
        options = {name: math.inf if value == "Infinity" else value for name, value in saved["gate_options"].items()}
        return cls(**{**_CLASSIC, **saved, "gate_options": options})


# GPT-2's way, which most of the gates' papers follow.
_CLASSIC: dict[str, Any] = {
    **{"positions": "learned", "qk_norm": False, "norms": "learned", "logit_cap": None, "init": "uniform"},
    **{"optimizer": "adamw", "embedding_rate": None, "router_rate": None, "betas": (0.9, 0.95)},
    **{"weight_decay": 0.1, "clip_norm": 1.0, "replacement": True, "compile": False},
    **{"warm_up": 0.05, "cool_down": 1.0, "schedule": "cosine", "final_rate": 0.1},
}
RECIPES = {"modern": {name: getattr(Config, name) for name in _CLASSIC}, "classic": _CLASSIC}
