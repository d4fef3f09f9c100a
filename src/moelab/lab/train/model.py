"""A small decoder whose feed-forward layers are `MoE`, or dense of equal active FLOPs.

Each block has a seed of its own and draws its feed-forward layer last, so models of one `config.seed` start equal
wherever they have the same parts. That is what pairs their results, and lets a sharded model be filled block by block.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.gates.balance import SparsityLoss
from moelab.gates.gate import Gate
from moelab.gates.properties import takes
from moelab.gates.update import ExpertThreshold
from moelab.kernels.activations import find_activation
from moelab.lab.config import Config
from moelab.lab.devices import seeded
from moelab.lab.factories import build_own
from moelab.lab.train.fp8 import Fp8FeedForward
from moelab.lab.train.relu2 import Relu2FeedForward
from moelab.layers.experts import Experts, FeedForward
from moelab.layers.moe import MoE
from moelab.routing import MoEOutput, Routing

ROTARY_BASE = 10_000


def normed(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6).type_as(x)


class FixedNorm(nn.Module):
    """RMSNorm without gains."""

    def forward(self, x: Tensor) -> Tensor:
        return normed(x)


def _norm(config: Config) -> nn.Module:
    return nn.RMSNorm(config.dim, 1e-6) if config.norms == "learned" else FixedNorm()


def rotation(length: int, width: int, device: torch.device) -> Tensor:
    """The cosines and sines [2, L, 1, width / 2] of rotary positions (Su et al. 2021)."""
    speeds = ROTARY_BASE ** (torch.arange(0, width, 2, device=device) / -width)
    angles = torch.arange(length, device=device)[:, None, None] * speeds
    return torch.stack([angles.cos(), angles.sin()])


def rotated(x: Tensor, turns: Tensor) -> Tensor:
    """`x` [B, L, heads, width], with each value of its first half turned together with one of its second."""
    (first, second), (cos, sin) = x.chunk(2, -1), turns
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).type_as(x)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads, self.qk_norm = config.heads, config.qk_norm
        self.project = nn.Linear(config.dim, 3 * config.dim, bias=False)
        self.project.parts = 3  # type: ignore[assignment]  # for Muon
        self.out = nn.Linear(config.dim, config.dim, bias=False)

    def forward(self, x: Tensor, turns: Tensor | None) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        if self.qk_norm:
            query, key = normed(query), normed(key)
        if turns is not None:
            query, key = rotated(query, turns), rotated(key, turns)
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        y = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, seed: int) -> None:
        super().__init__()
        with seeded(seed):
            self.attention_norm, self.attention = _norm(config), Attention(config)
            self.feed_forward_norm, self.feed_forward = _norm(config), _feed_forward(config, seed)
        self.takes_token_ids = isinstance(self.feed_forward, MoE) and takes(self.feed_forward.gate, "token_ids")
        if config.init == "zero":
            self._start_as_identity()

    @torch.no_grad()
    def _start_as_identity(self) -> None:
        """What writes to the stream is zero, and what reads it has the variance 1 / dim: three times `nn.Linear`'s."""
        pairs = [(self.attention.project.weight, self.attention.out.weight)]
        pairs += [(each.w1, each.w2) for each in self.modules() if isinstance(each, Experts)]
        pairs += [(each.up.weight, each.down.weight) for each in self.modules() if isinstance(each, FeedForward)]
        for reading, writing in pairs:
            reading.mul_(3**0.5)
            writing.zero_()
        for projection in (getattr(self.feed_forward, name, None) for name in ("to_latent", "from_latent")):
            if projection is not None:  # with the experts' zero between them, a second one would stop all gradients
                projection.weight.mul_(3**0.5)

    def forward(self, x: Tensor, turns: Tensor | None, tokens: Tensor) -> tuple[Tensor, Routing | None]:
        x = x + self.attention(self.attention_norm(x), turns)
        y = self.feed_forward(self.feed_forward_norm(x), **({"token_ids": tokens} if self.takes_token_ids else {}))
        return (x + y.output, y.routing) if isinstance(y, MoEOutput) else (x + y, None)


def _feed_forward(config: Config, seed: int) -> nn.Module:
    if not config.dense:
        return config.build_layer()
    with torch.device("cpu"):  # how many experts a gate takes may depend on its weights
        sparse: Any = Block(replace(config, dense=False, dense_layers=()), seed).feed_forward
        width = _experts_per_token(sparse.gate, config) * config.hidden_dim
    if latent := config.latent_dim:  # the two projections count too
        width = width * latent / config.dim + 2 * latent / (find_activation(config.activation).parts + 1)
    width = max(round(width + config.shared_experts * config.hidden_dim), 1)
    if config.activation == "relu2" and not config.precision:
        return Relu2FeedForward(config.dim, width, config.backend)
    return (Fp8FeedForward if config.precision else FeedForward)(config.dim, width, activation=config.activation)


def _experts_per_token(gate: nn.Module, config: Config) -> float:
    """The real experts that a token asks for on average: the gate's target if it steers to one, and else as built."""
    for stage in gate.modules():
        if isinstance(stage, SparsityLoss | ExpertThreshold):
            return stage.top_k
    x = torch.randn(100, config.num_experts, config.dim, generator=torch.Generator().manual_seed(0))
    extras = {"token_ids": torch.zeros(x.shape[:2], dtype=torch.int64)} if takes(gate, "token_ids") else {}
    routing = gate.eval()(x, None, **extras)
    if isinstance(gate, Gate) and gate.identity_experts:
        return routing.chosen.shape[1] * getattr(gate.update, "share", gate.num_experts / gate.score.num_experts)
    return routing.demand.sum().item() / len(routing.experts)


class Head(nn.Linear):
    """With the loss in it, so that the compiler need not write out the logits in float32."""

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__(config.dim, vocab_size, bias=False)
        self.cap = config.logit_cap
        if config.init == "zero":
            nn.init.zeros_(self.weight)

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        """Logits [B, L, V], or with `targets` [B, L] the loss of each."""
        logits = super().forward(x).float()
        if self.cap is not None:  # cap·tanh(z / cap), which a GPU computes faster this way
            logits = 2 * self.cap * torch.sigmoid(logits * (2 / self.cap)) - self.cap
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")


class LanguageModel(nn.Module):
    """A pre-norm decoder. A subclass may change anything, but keeps `blocks`, `head` and `features`."""

    def __init__(self, config: Config, vocab_size: int, *, with_blocks: bool = True) -> None:
        super().__init__()
        self.config, self.position = config, None
        with seeded(config.seed):
            self.seeds = torch.randint(2**31, (config.layers,), device="cpu").tolist()
            self.embedding = nn.Embedding(vocab_size, config.dim)
            if config.positions == "learned":
                self.position = nn.Parameter(torch.empty(config.context, config.dim))
            for table in (table for table in (self.embedding.weight, self.position) if table is not None):
                nn.init.normal_(table, std=config.dim**-0.5)
            self.norm, self.head = _norm(config), Head(config, vocab_size)
        self.blocks = nn.ModuleList(self.new_blocks() if with_blocks else ())

    def new_blocks(self) -> Iterator[Block]:
        return (Block(self.config.of_block(number), seed) for number, seed in enumerate(self.seeds))

    @property
    def device(self) -> torch.device:
        return self.head.weight.device

    def features(self, tokens: Tensor) -> tuple[Tensor, list[Routing]]:
        """The head's input [B, L, D] for `tokens` [B, L], and the routing of each MoE layer."""
        config, tokens, length, device = self.config, tokens.contiguous(), tokens.shape[1], tokens.device
        x, routings = self.embedding(tokens), []
        x = x if self.position is None else x + self.position[:length]
        if config.norms == "fixed":
            x = normed(x).to(
                torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else x.dtype
            )
        turns = rotation(length, config.dim // config.heads, device) if config.positions == "rotary" else None
        for block in self.blocks:
            x, routing = block(x, turns, tokens)
            routings += [] if routing is None else [routing]
        return self.norm(x), routings

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[Routing]]:
        """Logits [B, L, V], and the routings."""
        features, routings = self.features(tokens)
        return self.head(features), routings

    def loss(self, windows: Tensor, at_once: int | None = None) -> tuple[Tensor, list[Routing]]:
        """Mean nats a token of predicting `windows` [B, L + 1]. The logits are made for `at_once` windows at a time."""
        features, routings = self.features(windows[:, :-1])
        if at_once is None:
            return self.head(features, windows[:, 1:]).mean(), routings
        return torch.cat([*map(self.head, features.split(at_once), windows[:, 1:].split(at_once))]).mean(), routings


def build_model(config: Config, vocab_size: int) -> LanguageModel:
    if config.model is None:
        return LanguageModel(config, vocab_size)
    with seeded(config.seed):
        return build_own("model", config.model, LanguageModel, config, vocab_size)


def initial_parts(config: Config, vocab_size: int) -> Iterator[tuple[str, nn.Module]]:
    """`build_model`'s modules under their prefixes, made one at a time. The user's model comes in one piece."""
    if config.model is not None:
        yield "", build_model(config, vocab_size)
        return
    yield "", (ends := LanguageModel(config, vocab_size, with_blocks=False))
    for number, block in enumerate(ends.new_blocks()):
        yield f"blocks.{number}", block
