"""A few layers of published transformers models at their real widths, with random weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from moelab import hf
from moelab.checks import check_choice, check_count
from moelab.lab.bench.cases import SHAPES
from moelab.lab.devices import compute_dtype


class _Model(NamedTuple):
    """What a published config adds to the experts' shape. Every head is 128 wide."""

    model_type: str
    layers: int
    vocab_size: int
    width_key: str
    settings: dict[str, Any]


MODELS = {
    "olmoe": _Model("olmoe", 16, 50304, "intermediate_size", {"num_attention_heads": 16, "num_key_value_heads": 16}),
    "qwen3": _Model(
        "qwen3_moe",
        48,
        151936,
        "moe_intermediate_size",
        {"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True},
    ),
}


class _Sizes(NamedTuple):
    divisor: int  # of every width, and of the vocabulary
    layers: int
    context: int  # in training
    prompt: int  # in decoding
    seconds: float


_SIZES = {
    "smoke": _Sizes(32, 1, 8, 4, 0.001),
    "cpu": _Sizes(16, 2, 64, 32, 0.1),
    "gpu": _Sizes(1, 4, 4096, 512, 0.15),
}


@dataclass(frozen=True)
class ModelCase:
    """`batch` sequences of `context` tokens. The `vocabulary` is "whole", or "cut" in proportion to the layers kept."""

    shape: str
    layers: int
    vocabulary: str
    vocab_size: int
    batch: int
    context: int
    dim: int
    hidden_dim: int
    head_dim: int
    num_experts: int
    top_k: int
    transformers: str
    seconds: float

    def build(self, device: torch.device) -> tuple[Any, Tensor]:
        """The model with random weights and transformers' default experts, and random tokens [batch, context]."""
        about = MODELS[self.shape]
        config = transformers.AutoConfig.for_model(
            about.model_type,
            vocab_size=self.vocab_size,
            num_hidden_layers=self.layers,
            hidden_size=self.dim,
            head_dim=self.head_dim,
            num_experts=self.num_experts,
            num_experts_per_tok=self.top_k,
            pad_token_id=None,
            eos_token_id=None,
            **{about.width_key: self.hidden_dim},
            **about.settings,
        )
        hf.register()
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), device:
            (torch.cuda.manual_seed if device.type == "cuda" else torch.default_generator.manual_seed)(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=compute_dtype(device))
            return model, torch.randint(self.vocab_size, (self.batch, self.context))


def model_cases(
    profile: str, shapes: Sequence[str] = tuple(MODELS), layers: int | None = None
) -> tuple[list[ModelCase], list[ModelCase]]:
    """The cases of `training_rows` and of `decoding_rows`."""
    check_choice("profile", profile, _SIZES)
    sizes, training, decoding = _SIZES[profile], [], []
    layers = sizes.layers if layers is None else layers
    for shape in shapes:
        check_choice("shape", shape, MODELS)
        check_count("layers", layers, maximum=MODELS[shape].layers)
        dim, hidden_dim, num_experts, top_k = SHAPES[shape]
        widths = dim // sizes.divisor, hidden_dim // sizes.divisor, 128 // sizes.divisor
        whole = MODELS[shape].vocab_size // sizes.divisor
        cut = 64 * round(whole * layers / MODELS[shape].layers / 64)  # an odd size would slow the head's product
        rest = *widths, num_experts, top_k, transformers.__version__, sizes.seconds
        step = ModelCase(shape, layers, "cut", cut, 4, sizes.context, *rest)
        training += [step, replace(step, vocabulary="whole", vocab_size=whole), replace(step, batch=1)]
        token = replace(step, batch=1, context=sizes.prompt, seconds=sizes.seconds / 2)
        decoding += [token, replace(token, vocabulary="whole", vocab_size=whole), replace(token, batch=32)]
    return training, decoding
