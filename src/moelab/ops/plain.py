"""When a call may go straight to its kernels. A registered operator costs the host more than their launches do."""

from types import NoneType

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

_ORDINARY = frozenset({Tensor, nn.Parameter, NoneType})
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # modes that see operators before autograd does


def wants_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def is_plain(first: Tensor, *others: Tensor | None) -> bool:
    """Whether these tensors, all on one device, are ordinary ones, and nothing but autograd can be watching them."""
    return not (
        torch.compiler.is_compiling()
        or not _ORDINARY.issuperset(map(type, (first, *others)))
        or first.is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )
