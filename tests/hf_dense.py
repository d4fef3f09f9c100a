"""Tiny dense transformers models, for the tests of upcycling."""

import pytest
import torch
import transformers
from hf_families import DIM, VOCAB
from torch import nn

import moelab

SIZES = {"vocab_size": VOCAB, "hidden_size": DIM, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
WIDE = {"intermediate_size": 48, "num_key_value_heads": 2}
DENSE = {
    "gpt2": ({}, "gelu_tanh"),
    "llama": (WIDE | {"mlp_bias": True}, "swiglu"),
    "gemma": (WIDE | {"head_dim": 16}, "geglu_tanh"),
    "phi3": (WIDE, "swiglu"),
    "gpt_neox": ({"intermediate_size": 48}, "gelu"),
    "gptj": ({"rotary_dim": 8}, "gelu_tanh"),
}

# transformers splits or joins their weights as it saves them.
CONVERTED = {
    "hrm_text": {"intermediate_size": 48, "head_dim": 16, "num_hidden_layers": 1, "L_cycles": 2, "L_bp_cycles": [1]},
    "olmo_hybrid": WIDE | {"layer_types": ["linear_attention", "full_attention"]},
}


def dense_model(family="llama", device="cpu", **settings):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    own = DENSE[family][0] if family in DENSE else CONVERTED.get(family, {})
    config = transformers.AutoConfig.for_model(family, **(SIZES | TOKENS | own | settings))
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        nn.init.normal_(parameter, mean=float(parameter.detach().mean().round()), std=0.2)
    return model.to(device).eval()


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, moelab.MoE)]


def spread(model):
    """Let the experts differ, so that the routing matters."""
    for layer in layers_of(model):
        nn.init.normal_(layer.experts.w2, std=0.2)
    return model


def labelled(batch):
    real = batch["attention_mask"].bool()
    return batch | {"labels": batch["input_ids"].masked_fill(~(real & real.roll(1, 1)), -100)}


def real_logits(model, batch):
    with torch.no_grad():
        return model(**batch).logits[batch["attention_mask"].bool()]
