"""The routers of released models."""

import math
from dataclasses import replace

from moelab.checks import check_count, check_number
from moelab.gates.balance import CommunicationLoss, DeviceLoss, UnbiasedBalanceLoss
from moelab.gates.gate import Gate
from moelab.gates.presets.options import GROUPS, SELECTION, Options
from moelab.gates.presets.registry import preset
from moelab.gates.sparsemixer import ContenderWeights, SampleContenders
from moelab.gates.update import BudgetUpdate

_DEEPSEEK = {"balance_weight": 1e-4, "balance_scope": "sequence", "bias_rate": 1e-3}


@preset()
def mixtral(options: Options) -> Gate:
    """Mixtral (Jiang et al. 2024): renormalised top-2."""
    return options.gate()


@preset(top_k=8, renormalize=False)
def qwen_moe(options: Options) -> Gate:
    """Qwen2-MoE and Qwen3-MoE (Yang et al. 2024, 2025). `renormalize` is their `norm_topk_prob`."""
    return options.gate()


@preset(top_k=8, renormalize=False)
def olmoe(options: Options) -> Gate:
    """OLMoE (Muennighoff et al. 2024): top-8, weighted by plain probabilities."""
    return options.gate()


@preset(top_k=4, router_bias=True)
def gpt_oss(options: Options) -> Gate:
    """gpt-oss (OpenAI 2025): a router with a trainable bias, and a softmax over the chosen logits."""
    return options.gate(select=options.selection(by_logit=True))


@preset(top_k=1, score="sigmoid", renormalize=False)
def llama4(options: Options) -> Gate:
    """Llama 4 (Meta 2025): one expert, whose input is multiplied by its sigmoid score."""
    return options.gate(select=options.selection(by_logit=True), weigh_inputs=True)


@preset(top_k=6, renormalize=False, balance_weight=0.003)
def deepseek_v2(options: Options, *, device_weight: float = 0.05, communication_weight: float = 0.02) -> Gate:
    """DeepSeek-V2 (2024): a token goes to few devices, by default 3 of 8, and losses balance their work and traffic."""
    if options.num_groups is None:
        groups = math.gcd(options.num_experts, 8)
        needed = math.ceil(options.top_k * groups / options.num_experts)
        options = _grouped(options, groups, max(needed, min(groups, 3)))
    devices, top_devices = options.num_groups or 1, options.top_groups or 1
    losses = [DeviceLoss(device_weight, devices), CommunicationLoss(communication_weight, devices, top_devices)]
    return options.gate(losses=losses)


@preset(None, top_k=8, score="sigmoid", scale=2.5, **_DEEPSEEK)
def deepseek_v3(options: Options) -> Gate:
    """DeepSeek-V3 (2024): sigmoid scores, the loss-free bias and, where they fit, the best 4 of 8 groups."""
    fit = options.num_experts % 8 == 0 and options.num_experts >= max(16, 2 * options.top_k)
    if fit and options.num_groups is None:
        options = _grouped(options, 8, 4)
    return options.gate(select=options.selection(group_k=2), balance=UnbiasedBalanceLoss)


@preset(None, top_k=6, score="sqrt_softplus", scale=1.5, **_DEEPSEEK)
def deepseek_v4(options: Options) -> Gate:
    """DeepSeek-V4 (2026): V3's gate with √softplus scores and no groups. Its first layers are `hash` gates."""
    return options.gate(balance=UnbiasedBalanceLoss)


@preset(
    {GROUPS: "its identity experts belong to no group"},
    top_k=12,
    renormalize=False,
    scale=6.0,
    balance_weight=0.0,
    bias_rate=0.1,
)
def longcat(options: Options, *, identity_experts: int | None = None, real_k: float | None = None) -> Gate:
    """LongCat-Flash (2025): identity experts cost nothing, and the bias holds the real ones at `real_k` a token."""
    real = options.num_experts
    identity_experts = (real + 1) // 2 if identity_experts is None else identity_experts
    check_count("identity_experts", identity_experts, minimum=0)
    real_k = options.top_k * real / (real + identity_experts) if real_k is None else real_k
    check_number("real_k", real_k, positive=True)
    if not options.top_k - identity_experts <= real_k <= options.top_k:
        raise ValueError(f"real_k={real_k} cannot be met with top_k={options.top_k} and {identity_experts=}")
    update = BudgetUpdate(options.bias_rate, real, real_k / options.top_k) if options.bias_rate else None
    total = real + identity_experts
    # The stages share K routes among all the experts, but a real one is due real_k/E.
    options = replace(
        options, num_experts=total, capacity_factor=options.capacity_factor * real_k * total / (options.top_k * real)
    )
    return options.gate(update=update, identity_experts=identity_experts)


@preset({("score", "renormalize", "scale", *SELECTION): "it samples and weighs by a softmax over the nearest logits"})
def sparsemixer(options: Options, *, epsilon: float = 0.01) -> Gate:
    """SparseMixer (Liu et al. 2024), the router of Phi-3.5-MoE: it samples among the near-best experts."""
    return options.gate(select=SampleContenders(options.top_k, epsilon), weigh=ContenderWeights(epsilon))


def _grouped(options: Options, num_groups: int, top_groups: int) -> Options:
    return replace(
        options, num_groups=num_groups, top_groups=top_groups if options.top_groups is None else options.top_groups
    )
