"""Argument checks whose errors name the argument and quote its value."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import torch
from torch import Tensor


def check_count(name: str, value: int, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not minimum <= value <= maximum:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be {bounds}, got {value}")


def check_number(name: str, value: float, *, positive: bool = False, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 <= value < below or (positive and value == 0):
        raise ValueError(f"{name} must be in {'(' if positive else '['}0, {below}), got {value}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in list(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_tensor(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def check_ids(name: str, ids: Tensor) -> None:
    check_tensor(name, ids)
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {ids.dtype}")


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace would fix the number of tokens and lose any others; use torch.export")


def check_batch(name: str, batch: Tensor, width: int, mask: Tensor | None, device: torch.device | None = None) -> None:
    """`batch` must be floating [..., width] and `mask` bool [...], both on one device: the module's, if given."""
    refuse_jit_trace()
    check_tensor(name, batch)
    if not batch.is_floating_point():
        raise TypeError(f"{name} must be floating point, got {batch.dtype}")
    if batch.dim() == 0 or batch.shape[-1] != width:
        raise ValueError(f"{name} must be [..., {width}], got {list(batch.shape)}")
    if device is not None and batch.device != device:
        raise ValueError(f"{name} is on {batch.device} but the module is on {device}")
    if mask is None:
        return
    check_tensor("mask", mask)
    if mask.dtype != torch.bool:
        raise TypeError(f"mask must be bool, True for real tokens, got {mask.dtype}")
    if mask.shape != batch.shape[:-1] or mask.device != batch.device:
        wanted = f"{list(batch.shape[:-1])} on {batch.device}"
        raise ValueError(f"mask must be {wanted}, got {list(mask.shape)} on {mask.device}")
