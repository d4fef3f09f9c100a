"""Recognising the built-in stages that have a short cut: 16-bit tokens, or one launch of the fused router."""

from typing import Any

from torch import Tensor

from moelab.gates.score import Cosine, ReLU, Scores, Sigmoid, Softmax, SqrtSoftplus
from moelab.gates.select import GroupLimitedTopK, TopK
from moelab.gates.weigh import ScoreWeights
from moelab.ops import router
from moelab.ops.select import takes_extension

_SCORES = {Softmax: "softmax", Cosine: "softmax", Sigmoid: "sigmoid", SqrtSoftplus: "sqrt_softplus"}


def _is_plain(stage: Any, *kinds: type) -> bool:
    """A subclass, a replaced method or a hook may change what a stage does, so each keeps it from being fused."""
    if type(stage) not in kinds or any(name in stage.__dict__ for name in ("forward", "from_logits", "unscaled")):
        return False
    return not (stage._forward_hooks or stage._forward_pre_hooks or stage._backward_hooks or stage._backward_pre_hooks)


def takes_any_float(score: Any) -> bool:
    """Whether only the router's product reads the tokens, so that they need no fp32 copy."""
    linear = _is_plain(score, Softmax, Sigmoid, SqrtSoftplus, ReLU) and "project" not in score.__dict__
    return linear and not (score.training and score.jitter)


def _obstacle(gate: Any, replays: bool) -> str | None:
    if replays:
        return "the gate is replaying"
    if len(gate.capacity):
        return "the gate has a capacity stage"
    kinds = (gate.score, tuple(_SCORES)), (gate.select, (TopK, GroupLimitedTopK)), (gate.weigh, (ScoreWeights,))
    if not all(_is_plain(stage, *known) for stage, known in kinds):
        return "it does not know the gate's stages, or one is subclassed, patched or hooked"
    constant = isinstance(gate.weigh.scale, (int, float)) and gate.weigh.scale > 0
    return None if constant else "the weights' scale must be a positive number"


def route_fused(gate: Any, scores: Scores, replays: bool) -> tuple[Tensor, Tensor] | None:
    """The ids and weights [T, K] that the stages of `gate` give, or None if they must run one by one."""
    score, weigh, bias = gate.score, gate.weigh, gate.balance_bias
    if obstacle := _obstacle(gate, replays):
        takes_extension("route", scores.backend, scores.logits.device, obstacle)  # so that `explain` hears of it
        return None
    selection = gate.select.selection(len(bias))
    if not router.fuses(scores.logits, bias, selection, scores.backend):
        return None
    weighing = router.Weighing(_SCORES[type(score)], bool(weigh.renormalize), weigh.scale)
    return router.route(scores.logits, bias, scores.mask, selection, weighing, scores.backend)
