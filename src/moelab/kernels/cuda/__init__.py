"""The extension's kernels wherever they suit the operands, and Triton's for the rest."""

from moelab.kernels.cuda.dispatch import combine, make_plan
from moelab.kernels.cuda.experts import activation_grad, matmul, up_project, weight_grad
from moelab.kernels.cuda.few_tokens import decode
from moelab.kernels.triton import quantize_rows, sparse

__all__ = [
    "activation_grad",
    "combine",
    "decode",
    "make_plan",
    "matmul",
    "quantize_rows",
    "sparse",
    "up_project",
    "weight_grad",
]
