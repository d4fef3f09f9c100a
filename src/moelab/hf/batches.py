"""What the arguments of a transformers model say about its tokens: which are padding, and where each stands."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache

from moelab.traces.calls import Batch


def cache_among(values: Iterable[Any]) -> Cache | None:
    """By type, since its name differs between families and releases."""
    return next((value for value in values if isinstance(value, Cache)), None)


def shown_batch(arguments: Mapping[str, Any], past: int, *, positions: bool = True) -> Batch | None:
    """For a call that follows `past` cached tokens. None if it is not a call on text. Nothing waits for the device."""
    tokens, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if not isinstance(inputs := tokens if embeds is None else embeds, Tensor) or inputs.dim() < 2:
        return None
    shape, device = (inputs.shape[0], inputs.shape[1]), inputs.device
    attention, places = arguments.get("attention_mask"), arguments.get("position_ids")
    if isinstance(attention, Mapping):  # a mask for each kind of layer
        masks = [attention.get("full_attention"), *attention.values()]
        attention = next((mask for mask in masks if mask is not None), None)

    mask: Tensor | None
    earlier: Tensor | int = past
    if isinstance(attention, Tensor) and attention.dim() == 2:
        mask, earlier = _split(attention.to(device) != 0, shape, past)
        places = None  # they may count padding
    else:
        mask = None if attention is None else _attends_to_itself(attention, shape, past, device)
    batch = Batch(shape, mask=mask, binding=mask is not None)
    if positions and isinstance(places, Tensor) and places.dim() == 2:
        batch.positions = places.expand(shape).clone()
    elif positions and past:
        batch.positions = earlier + batch.real(device).cumsum(1) - 1
    if isinstance(tokens, Tensor) and tokens.shape == shape:
        batch.tokens = tokens.clone()
    return batch


def _split(mask: Tensor, shape: tuple[int, int], past: int) -> tuple[Tensor, Tensor | int]:
    """The call's share of a mask [B, keys], and the real tokens before it. It may leave out the past, or run on."""
    size, length = shape
    if len(mask) != size or mask.shape[1] < length:
        raise ValueError(f"attention_mask must cover the {list(shape)} tokens, got {list(mask.shape)}")
    start = min(past, mask.shape[1] - length)
    return mask[:, start : start + length], mask[:, :start].sum(1, keepdim=True) if start else past


def _attends_to_itself(attention: Any, shape: tuple[int, int], past: int, device: torch.device) -> Tensor:
    """[B, L] from a mask [B, heads, L, keys]. Padding is hidden from every query, its own included."""
    size, length = shape
    queries = torch.arange(length, device=device)
    # A sliding window drops the oldest keys, and a static cache has room for later ones.
    keys = queries + min(past, attention.shape[-1] - length)
    if hasattr(attention, "mask_mod"):  # flex attention's
        rows = torch.arange(size, device=device)[:, None]
        return attention.mask_mod(rows, rows * 0, queries[None], keys[None]).expand(shape)
    if attention.dim() != 4:
        raise ValueError(f"attention_mask must have 2 or 4 dimensions to be recorded, got {list(attention.shape)}")
    own = attention[:, 0].to(device).expand(size, length, -1)[:, queries, keys]
    return own > -1e3 if own.is_floating_point() else own != 0  # hidden is -inf, the dtype's minimum, or -1e4 and such
