"""Shares of a count, rounded exactly. In floating point 1.1 × 50 exceeds 55, and its ceiling is one too many."""

from fractions import Fraction
from typing import TypeVar

from torch import Tensor

Count = TypeVar("Count", bound=int | Tensor)


class Factor:
    """A non-negative number as a ratio of integers."""

    def __init__(self, value: float) -> None:
        # The bounds keep a positive ratio above zero, and its product with any count of routes within int64.
        bounded = min(max(value, 1e-6), 1e6) if value else 0
        self.numerator, self.denominator = Fraction(float(bounded)).limit_denominator(10**6).as_integer_ratio()

    def floor(self, count: Count) -> Count:
        """⌊factor·count⌋."""
        return self.numerator * count // self.denominator  # type: ignore[return-value]

    def ceil(self, count: Count, parts: int) -> Count:
        """⌈factor·count/parts⌉."""
        divisor = self.denominator * parts
        return (self.numerator * count + divisor - 1) // divisor  # type: ignore[return-value]
