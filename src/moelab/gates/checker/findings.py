"""How a probe ends. It returns its evidence if the property holds, and raises otherwise."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

MODES = {"in training": True, "in eval": False}


class Violation(Exception):
    """The probe saw the property broken."""


class NotApplicable(Exception):
    """The gate has nothing that the property is about."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


@contextmanager
def during(circumstance: str) -> Iterator[None]:
    """Say of a violation, or of the gate's own exception, when it happened."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("circumstances", []).insert(0, circumstance)
        raise


def located(error: Exception) -> str:
    """`error` in one line, with the last place in the user's own code that it passed."""
    places = [
        f" ({Path(frame.f_code.co_filename).name}:{line})"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "moelab", "importlib", "contextlib")
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())}{places[-1] if places else ''}"


def describe(error: Exception) -> str:
    what = str(error) if isinstance(error, Violation | NotApplicable) else f"raised {located(error)}"
    when = ", ".join(getattr(error, "circumstances", ()))
    return f"{when}: {what}" if when else what
