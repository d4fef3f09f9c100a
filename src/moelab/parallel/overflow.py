"""`GradScaler` with sharded experts. It unscales all gradients in one call, which DTensor takes only on one mesh."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

_UNSCALE = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default


@cache
def support_grad_scaler() -> None:
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    handlers[_UNSCALE] = partial(_unscale, handlers[_UNSCALE])


def _unscale(on_one_mesh: Callable[..., None], operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """An overflow in one rank's experts becomes every rank's, so all skip the step and their scales stay equal."""
    grads, found, inverse_scale = args
    meshes = dict.fromkeys(getattr(grad, "device_mesh", None) for grad in grads)
    if len(meshes) == 1:
        return on_one_mesh(operator, args, kwargs)
    operator([grad._local_tensor if isinstance(grad, DTensor) else grad for grad in grads], found, inverse_scale)
    for mesh in (mesh for mesh in meshes if mesh is not None):
        for group in mesh.get_all_groups():
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return None
