"""Differentiable operations on tensors, checked and sent to a back end."""

from moelab.ops import sparse
from moelab.ops.experts import fused_moe

__all__ = ["fused_moe", "sparse"]
