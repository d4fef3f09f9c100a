"""How fast a run trained."""

import statistics
from collections.abc import Mapping
from typing import Any

from torch import nn

from moelab.lab import metrics
from moelab.lab.train.model import LanguageModel
from moelab.layers.moe import MoE

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets, by the first of these that a card's name holds.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def flops_per_token(model: LanguageModel, experts_per_token: float) -> float:
    """As PaLM counts a step: 6 for each weight that a token multiplies, and 12·dim·context for each attention."""
    config = model.config
    shares = {model.position: 0.0} | {each.weight: 0.0 for each in model.modules() if isinstance(each, nn.Embedding)}
    for layer in (each for each in model.modules() if isinstance(each, MoE)):
        shares |= dict.fromkeys(layer.experts.parameters(), experts_per_token / layer.num_experts)
    shares[model.head.weight] = 1.0  # it may be the embedding's
    active = sum(shares.get(weight, 1.0) * weight.numel() for weight in model.parameters() if weight.dim() > 1)
    return 6 * active + 12 * len(model.blocks) * config.dim * config.context


def speed(model: LanguageModel, run: Mapping[str, Any]) -> dict[str, float | None]:
    """From the median step. There is no `mfu` on a device whose peak is unknown, and no time in a run of one step."""
    served = [metrics.of_record(point).get("experts_per_token", 0.0) for point in run["history"]]
    flops, where = flops_per_token(model, statistics.median(served)), run["environment"]
    tokens = 1e3 * model.config.batch * model.config.context / statistics.median(run["step_ms"] or [float("inf")])
    peak = next((peak for name, peak in _PEAKS.items() if name in where["device"] and "MIG" not in where["device"]), 0)
    mfu = tokens * flops / (1e12 * peak * where.get("ranks", 1)) if peak and tokens else None
    return {"tokens_per_second": tokens or None, "flops_per_token": flops, "mfu": mfu}
