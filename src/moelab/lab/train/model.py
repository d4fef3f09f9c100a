"""A small decoder language model whose feed-forward layers are `MoE`, or dense of equal active FLOPs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moelab.gates.balance import SparsityLoss
from moelab.gates.gate import Gate
from moelab.gates.properties import takes
from moelab.lab.config import Config
from moelab.layers.experts import FeedForward
from moelab.layers.moe import MoE
from moelab.routing import MoEOutput, Routing


class Attention(nn.Module):
    """Causal attention, spelt out: the fused kernels' backward passes do not repeat bit for bit."""

    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Linear(dim, 3 * dim, bias=False)
        self.out = nn.Linear(dim, dim, bias=False)

    def forward(self, x: Tensor, future: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4).contiguous()
        scores = torch.add(future.to(query.dtype), query @ key.mT, alpha=query.shape[-1] ** -0.5)
        return self.out((scores.softmax(-1, dtype=scores.dtype) @ value).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, seed: int) -> None:
        super().__init__()
        torch.default_generator.manual_seed(seed)
        self.attention_norm, self.attention = nn.RMSNorm(config.dim, 1e-6), Attention(config.dim, config.heads)
        self.feed_forward_norm, self.feed_forward = nn.RMSNorm(config.dim, 1e-6), _feed_forward(config)
        self.takes_token_ids = isinstance(self.feed_forward, MoE) and takes(self.feed_forward.gate, "token_ids")

    def forward(self, x: Tensor, future: Tensor, tokens: Tensor) -> tuple[Tensor, Routing | None]:
        x = x + self.attention(self.attention_norm(x), future)
        y = self.feed_forward(self.feed_forward_norm(x), **({"token_ids": tokens} if self.takes_token_ids else {}))
        return (x + y.output, y.routing) if isinstance(y, MoEOutput) else (x + y, None)


def _feed_forward(config: Config) -> nn.Module:
    layer = config.build_layer()
    if not config.dense:
        return layer
    active = _experts_per_token(layer.gate, config) + config.shared_experts
    return FeedForward(config.dim, max(round(active * config.hidden_dim), 1), activation=config.activation)


def _experts_per_token(gate: nn.Module, config: Config) -> float:
    """The real experts that a token asks for on average: the gate's target if it steers to one, and else as built."""
    for stage in gate.modules():
        if isinstance(stage, SparsityLoss):
            return stage.top_k
    x = torch.randn(100, config.num_experts, config.dim, generator=torch.Generator().manual_seed(0))
    extras = {"token_ids": torch.zeros(x.shape[:2], dtype=torch.int64)} if takes(gate, "token_ids") else {}
    routing = gate.eval()(x, None, **extras)
    if isinstance(gate, Gate) and gate.identity_experts:
        return routing.chosen.shape[1] * getattr(gate.update, "share", gate.num_experts / gate.score.num_experts)
    return routing.demand.sum().item() / len(routing.experts)


class LanguageModel(nn.Module):
    """Pre-norm decoder with learned positions.

    Each block has a seed of its own, so models of one `config.seed` start equal wherever they have
    the same parts. That is what pairs their results.
    """

    def __init__(self, config: Config, vocab_size: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            seeds = torch.randint(2**31, (config.layers,)).tolist()
            self.embedding = nn.Embedding(vocab_size, config.dim)
            self.position = nn.Parameter(torch.empty(config.context, config.dim))
            for table in (self.embedding.weight, self.position):
                nn.init.normal_(table, std=config.dim**-0.5)
            self.norm, self.head = nn.RMSNorm(config.dim, 1e-6), nn.Linear(config.dim, vocab_size, bias=False)
            self.blocks = nn.ModuleList(Block(config, seed) for seed in seeds)

    def forward(self, tokens: Tensor) -> tuple[Tensor, list[Routing]]:
        """Logits [B, L, V] for `tokens` [B, L], and the routing of each MoE layer."""
        features, routings = self.features(tokens)
        return self.head(features), routings

    def features(self, tokens: Tensor) -> tuple[Tensor, list[Routing]]:
        """As `forward`, up to the head's input [B, L, D]."""
        tokens, length, routings = tokens.contiguous(), tokens.shape[1], []
        x = self.embedding(tokens) + self.position[:length]
        future = x.new_full((length, length), -torch.inf).triu(1)
        for block in self.blocks:
            x, routing = block(x, future, tokens)
            if routing is not None:
                routings.append(routing)
        return self.norm(x), routings

    def loss(self, windows: Tensor) -> tuple[Tensor, list[Routing]]:
        """Mean nats per token of predicting `windows` [B, L + 1] from its own past."""
        logits, routings = self(windows[:, :-1])
        return next_token_loss(logits, windows), routings


def next_token_loss(logits: Tensor, windows: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten(), reduction="none").mean()
