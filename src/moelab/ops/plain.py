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


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work. Neither can see inside an operator, and the latter gives 0."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_watched(grad: Tensor) -> bool:
    """Whether the backward pass that got `grad` is itself being differentiated or batched."""
    batched = not torch.compiler.is_compiling() and torch._C._functorch.is_legacy_batchedtensor(grad)
    return batched or torch.is_grad_enabled() or is_transformed()


def refuse_transforms(what: str, *tensors: Tensor | None) -> None:
    """For operators without a twin in plain torch. `vmap` alone may loop over them."""
    for tensor in (tensor for tensor in tensors if tensor is not None) if is_transformed() else ():
        wrapped, forward = torch._C._functorch.is_functorch_wrapped_tensor(tensor), forward_ad._current_level >= 0
        if (forward or tensor.requires_grad) if wrapped else forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(f"{what} cannot be differentiated by torch.func or in forward mode")


def refuse_forward_mode() -> None:
    """For the inside of operators, which an exported program calls directly, and whose tangent would be 0."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError("moelab's kernels cannot be differentiated in forward mode; an eager MoE layer can")
