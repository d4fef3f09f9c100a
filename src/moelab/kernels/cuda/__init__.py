"""The CUDA extension. `build` compiles csrc/, and `gemm`, `routing` and `exchange` are its folders of those names.

Importing this needs no compiler. On CUDA tensors the operators work once `build.load` has succeeded.
"""

from moelab.kernels.cuda.offers import offer, offer_decode

__all__ = ["offer", "offer_decode"]
