"""Tiny transformers models with random weights, in families that between them have every layout of experts."""

import pytest
import torch
import transformers

VOCAB, DIM, WIDTH, EXPERTS, TOP_K = 64, 32, 24, 4, 2

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": DIM,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,  # so that the experts move the logits, and the gates' clamps bite
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_TWO = {"num_hidden_layers": 2, "num_experts_per_tok": TOP_K}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_ROUTED = {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH}
_LOCAL = {"num_local_experts": EXPERTS, "intermediate_size": WIDTH}

# Each has two layers of experts.
_SETTINGS = {
    "mixtral": _TWO | _LOCAL,
    "qwen3_moe": _TWO | {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "head_dim": 16},
    "olmoe": _TWO | {"num_experts": EXPERTS, "intermediate_size": WIDTH},
    "deepseek_v3": _TWO | _ROUTED | _LATENT | {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1},
    "gpt_oss": _TWO | _LOCAL | {"head_dim": 16, "swiglu_limit": 1.0, "rope_parameters": {"rope_type": "default"}},
    "deepseek_v4": _TWO
    | _ROUTED
    | {"num_key_value_heads": 1, "head_dim": 16, "partial_rotary_factor": 0.5, "q_lora_rank": 16}
    | {"o_groups": 2, "o_lora_rank": 8, "hc_mult": 2, "hc_sinkhorn_iters": 2, "swiglu_limit": 1.0}
    | {"layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2},
    "nemotron_h": _ROUTED
    | {"layers_block_type": ["attention", "moe", "moe"], "num_experts_per_tok": TOP_K, "head_dim": 16}
    | {"moe_latent_size": 16, "moe_shared_expert_intermediate_size": WIDTH, "use_mamba_kernels": False},
    "aria": {"num_hidden_layers": 2, "intermediate_size": WIDTH, "moe_num_experts": EXPERTS, "moe_topk": TOP_K},
    "ergo": _TWO
    | {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "shared_intermediate_size": WIDTH}
    | {"num_dense_blocks": 0, "eos_token_id": 2},
    "longcat_flash": _LATENT
    | {"num_layers": 2, "n_routed_experts": EXPERTS, "zero_expert_num": 2, "moe_topk": TOP_K, "head_dim": 8}
    | {"ffn_hidden_size": WIDTH, "expert_ffn_hidden_size": WIDTH},
    "jetmoe": _TWO | _LOCAL | {"kv_channels": 8, "num_attention_heads": 4},
}
_MODEL_TYPES = {"aria": "aria_text"}

FAMILIES = [name for name in _SETTINGS if name != "jetmoe"]  # jetmoe's experts are not on the interface


def tiny_model(family, device="cpu", dtype=torch.float32, implementation="eager", **settings):
    """The same weights on every call, in eval mode. Skips a family that this version has not put on the interface."""
    model_type = _MODEL_TYPES.get(family, family)
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    config = transformers.AutoConfig.for_model(model_type, **(_COMMON | _SETTINGS[family] | settings))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation)
        for parameter in model.parameters():
            if not parameter.any():  # biases and some routers, whose zeros would hide a fault
                torch.nn.init.normal_(parameter, std=0.2)
    if family != "jetmoe" and not experts_of(model):
        pytest.skip(f"{family} is not on the experts interface of transformers {transformers.__version__}")
    model.generation_config.eos_token_id = None
    return model.to(device, dtype).eval()


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "has_gate")]


def tiny_batch(device="cpu", length=7):
    """Two sequences, of which the second is padded on the left."""
    ids = torch.randint(3, VOCAB, (2, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    ids[1, :2] = mask[1, :2] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device)}
