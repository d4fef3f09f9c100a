"""Tensors in, tensors out. `interface` says what a back end offers, and `reference` documents each kernel.

Kernels trust their arguments: `moelab.ops` checks them, and never passes zero routes.
"""
