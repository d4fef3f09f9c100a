"""How a probe ends. It returns its evidence if the property holds, and raises otherwise."""

from collections.abc import Iterator
from contextlib import contextmanager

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


def describe(error: Exception) -> str:
    what = str(error) if isinstance(error, Violation | NotApplicable) else f"raised {type(error).__name__}: {error}"
    when = ", ".join(getattr(error, "circumstances", ()))
    return f"{when}: {what}" if when else what
