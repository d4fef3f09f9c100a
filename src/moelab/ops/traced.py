"""The choice of back end, as `torch.compile` sees it. Apart, because the decorator takes seconds to import."""

import torch

from moelab.ops.backends import extension_refusal


@torch.compiler.assume_constant_result
def has_extension(backend: str, device: torch.device) -> bool:
    """An exported program would lose the router's backward pass, and must run where nothing is built.

    That is asked here, outside the trace, because inside one torch 2.11 always claims to be exporting.
    """
    return not torch.compiler.is_exporting() and not extension_refusal(backend, device)
