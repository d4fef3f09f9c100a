"""Every kernel in plain torch. The loops read the plan on the host, so a GPU waits for them."""

from moelab.kernels.reference import sparse
from moelab.kernels.reference.dispatch import combine, make_plan
from moelab.kernels.reference.experts import activation_grad, matmul, up_project, weight_grad
from moelab.kernels.reference.few_tokens import decode
from moelab.kernels.reference.quantize import quantize_rows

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
