"""Settings from the environment. An empty variable counts as unset, and one that cannot be read raises."""

import os
from typing import TypeVar

from moelab.checks import check_choice, check_count

Number = TypeVar("Number", int, float)


def switch_from_env(key: str, default: bool = False) -> bool:
    if not (text := os.environ.get(key)):
        return default
    check_choice(key, text, ("1", "ON", "0", "OFF"))
    return text in ("1", "ON")


def float_from_env(key: str, default: float = -1) -> float:
    return _number(key, float(default))


def count_from_env(key: str, default: int) -> int:
    check_count(key, count := _number(key, default))
    return count


def _number(key: str, default: Number) -> Number:
    text = os.environ.get(key)
    try:
        return type(default)(text) if text else default
    except ValueError:
        raise ValueError(f"{key} must be a number such as {default}, got {text!r}") from None
