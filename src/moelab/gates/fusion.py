"""Recognising the built-in stages that have a short cut: 16-bit tokens, or one launch of the fused router."""

from typing import Any

from torch import Tensor

from moelab.gates.score import Cosine, ReLU, Scores, Sigmoid, Softmax, SqrtSoftplus
from moelab.gates.select import GroupLimitedTopK, TopK
from moelab.gates.weigh import ScoreWeights
from moelab.ops import router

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


def route_fused(score: Any, select: Any, weigh: Any, scores: Scores, bias: Tensor) -> tuple[Tensor, Tensor] | None:
    """The ids and weights [T, K] that these stages give in a dropless gate, or None if they must run one by one."""
    if not (
        _is_plain(score, *_SCORES) and _is_plain(select, TopK, GroupLimitedTopK) and _is_plain(weigh, ScoreWeights)
    ):
        return None
    selection = select.selection(len(bias))
    constant_scale = isinstance(weigh.scale, (int, float)) and weigh.scale > 0
    if not (constant_scale and router.fuses(scores.logits, bias, selection, scores.backend)):
        return None
    weighing = router.Weighing(_SCORES[type(score)], bool(weigh.renormalize), weigh.scale)
    return router.route(scores.logits, bias, scores.mask, selection, weighing, scores.backend)
