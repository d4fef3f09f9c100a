"""From logits to the chosen experts, their weights and two losses. None reads a value on the host."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moelab.kernels.reference.indices import histogram

_LEAST_SOFTPLUS = 1e-36  # the root's slope at 0 is infinite
_EPSILON = 1e-20

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).clamp(min=_LEAST_SOFTPLUS).sqrt(),
    "identity": lambda logits: logits,
}


def best(values: Tensor, k: int | None = None) -> Tensor:
    """The ids of each row's k largest values, best first. Unlike `torch.topk`, the lowest id wins a tie."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :k].contiguous()


def select(values: Tensor, top_k: int, num_groups: int, top_groups: int, group_k: int) -> Tensor:
    """`best` within the `top_groups` of `num_groups` contiguous groups whose `group_k` largest values sum highest."""
    if top_groups == num_groups:
        return best(values, top_k)
    groups = values.unflatten(1, (num_groups, -1))
    strength = groups.topk(group_k).values.sum(-1)
    closed = torch.ones_like(strength, dtype=torch.bool).scatter(1, best(strength, top_groups), False)
    # Not 0: a biased score can be negative.
    return best(groups.masked_fill(closed[..., None], -torch.inf).flatten(1), top_k)


def route(
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    top_k: int,
    num_groups: int,
    top_groups: int,
    group_k: int,
    by_logit: bool,
    score: str,
    renormalize: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """int64 ids and weights [T, K] for `logits` [T, E]; -1 and 0 where `mask` [T] is False.

    It selects by score + `bias` [E], or with `by_logit` by logit + bias. A weight is `scale` times the score,
    over the sum of the token's chosen scores if `renormalize` is set.
    """
    values = SCORES[score](logits)
    keys = (logits if by_logit else values).detach()
    experts = select(keys if bias is None else keys + bias, top_k, num_groups, top_groups, group_k)
    weights = _weights(logits, values, experts, score, renormalize) * scale
    if mask is None:
        return experts, weights
    return experts.where(mask[:, None], -1), weights.where(mask[:, None], 0)


def _weights(logits: Tensor, values: Tensor, experts: Tensor, score: str, renormalize: bool) -> Tensor:
    if renormalize and score == "softmax":  # the chosen probabilities may all have underflowed
        chosen = logits.gather(1, experts)
        return chosen.clamp(min=torch.finfo(chosen.dtype).min).softmax(1).masked_fill(chosen == -torch.inf, 0)
    weights = values.gather(1, experts)
    return weights / (weights.sum(1, keepdim=True) + _EPSILON) if renormalize else weights


def _probabilities(values: Tensor, score: str) -> Tensor:
    return values if score == "softmax" else values / (values.sum(1, keepdim=True) + _EPSILON)


def gate(logits: Tensor, bias: Tensor | None, mask: Tensor | None, *options: Any) -> tuple[Tensor, ...]:
    """`route`'s ids and weights; the demand [E]; the balance loss and the z-loss; and notes for `gate_grad`.

    `options` are `route`'s, and then `counted` and `sequences`. The balance loss is the mean over the S sequences that
    have real tokens. It counts the routes that are "chosen", the "first" of each token, or the "unbiased" top-k of the
    scores. The notes hold the ids, the slopes [S, E] of each sequence's loss in a probability, and the reciprocals of
    the numbers of real sequences and of real tokens.
    """
    *routing, counted, sequences = options
    (experts, weights), score, num_experts = route(logits, bias, mask, *routing), routing[5], logits.shape[1]
    real = experts[:, :1] >= 0
    logits, lengths = logits.where(real, 0), real.view(sequences, -1).sum(1, keepdim=True)
    values = SCORES[score](logits)
    unbiased = best(values, experts.shape[1]).where(real, -1)
    ids = {"chosen": experts, "first": experts[:, :1], "unbiased": unbiased}[counted]
    counts = histogram(ids.reshape(sequences, -1), num_experts).float()
    slopes = counts / counts.mean(1, keepdim=True).clamp(min=_EPSILON) / lengths.clamp(min=1)
    norms = 1 / torch.stack([(lengths > 0).sum(), lengths.sum()]).clamp(min=1).float()
    sums = _probabilities(values, score).where(real, 0).unflatten(0, (sequences, -1)).sum(1)
    z = logits.logsumexp(1, keepdim=True).square().where(real, 0).sum()
    demand = histogram(experts.view(1, -1), num_experts).flatten().long()
    notes = torch.cat([experts.flatten().float(), slopes.flatten(), norms])
    return experts, weights, demand, (slopes * sums).sum() * norms[0], z * norms[1], notes


def gate_grad(
    d_weights: Tensor | None,
    d_balance: Tensor | None,
    d_z: Tensor | None,
    logits: Tensor,
    notes: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    scale: float,
    sequences: int,
) -> Tensor:
    """The gradient [T, E] of the `logits` from which `gate` made its `notes`. A loss with gradient 0 is left out."""
    ids, slopes, norms = notes.split([logits.shape[0] * top_k, sequences * logits.shape[1], 2])
    real, ids = ids.view(-1, top_k)[:, :1] >= 0, ids.view(-1, top_k).long().clamp(min=0)
    logits = logits.where(real, 0)
    values, total = SCORES[score](logits), torch.zeros_like(logits)
    if d_weights is not None:
        weights = _weights(logits, values, ids, score, renormalize) * scale
        dot = (d_weights * weights).sum(1, keepdim=True)
        shared = dot if renormalize else 0
        if score == "softmax":
            own, total = weights * (d_weights - shared / scale), total if renormalize else -dot * values
        else:
            divisor = values.gather(1, ids).sum(1, keepdim=True) + _EPSILON if renormalize else 1
            own = (d_weights * scale - shared) / divisor * _slopes(logits, values, score).gather(1, ids)
        total = total.scatter_add(1, ids, own)
    if d_balance is not None:
        slopes = slopes.view(sequences, -1).repeat_interleave(logits.shape[0] // sequences, 0)
        centred = slopes - (slopes * _probabilities(values, score)).sum(1, keepdim=True)
        shares = (
            values if score == "softmax" else _slopes(logits, values, score) / (values.sum(1, keepdim=True) + _EPSILON)
        )
        total = total + _times(d_balance * norms[0], centred * shares)
    if d_z is not None:
        total = total + _times(d_z * norms[1], 2 * logits.logsumexp(1, keepdim=True) * logits.softmax(1))
    return total.where(real, 0).contiguous()


def _slopes(logits: Tensor, values: Tensor, score: str) -> Tensor:
    """Of all but the softmax, whose scores depend on each other."""
    if score == "sqrt_softplus":
        return (logits.sigmoid() / (2 * values)).masked_fill(F.softplus(logits) < _LEAST_SOFTPLUS, 0)
    return values * (1 - values) if score == "sigmoid" else torch.ones_like(values)


def _times(factor: Tensor, grad: Tensor) -> Tensor:
    return factor * grad.where((factor != 0) | grad.isfinite(), 0)
