"""The Triton twins of `moelab.kernels.reference`, for sm_80 and newer.

Nothing here reads a device value on the host or adds atomically. No kernel is specialised on the
token count, and every element offset is widened to 64 bits before it is multiplied.
"""

from moelab.kernels.reference.few_tokens import decode
from moelab.kernels.triton import sparse
from moelab.kernels.triton.combine import combine
from moelab.kernels.triton.plan import make_plan
from moelab.kernels.triton.quantize import quantize_rows
from moelab.kernels.triton.row_matmul import activation_grad, matmul, up_project
from moelab.kernels.triton.weight_grad import weight_grad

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
