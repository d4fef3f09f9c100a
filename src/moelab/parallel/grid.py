"""The ranks of a sharded model: those that share out its experts, and those that hold the same ones."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Grid:
    """
    Attributes:
        experts: the 1-D mesh over which the experts are sharded.
        replicas: the 1-D mesh of the ranks that hold this one's experts, if the mesh had two dimensions.
        everyone: all the ranks.
    """

    experts: DeviceMesh
    replicas: DeviceMesh | None
    everyone: dist.ProcessGroup

    @classmethod
    def of(cls, group_or_mesh: dist.ProcessGroup | DeviceMesh, device: torch.device) -> Self:
        """`device` is where the model is, which a group does not say."""
        if isinstance(mesh := group_or_mesh, dist.ProcessGroup):
            backends = dist.get_backend_config(mesh)  # get_backend says "undefined" where torch chose
            may_move = device.type == "meta" or "cpu:" not in backends
            on_gpu = device.type == "cuda" or (may_move and "nccl" in backends)
            mesh = DeviceMesh.from_group(mesh, "cuda" if on_gpu else "cpu")
        if not isinstance(mesh, DeviceMesh) or mesh.get_coordinate() is None:
            hint = "" if dist.is_initialized() else "; torch.distributed is not initialised"
            raise TypeError(f"group_or_mesh must be a process group or a mesh that holds this rank, got {mesh!r}{hint}")
        # A group numbers its ranks in rising order, and a checkpoint by their places in the mesh.
        if any((mesh.mesh.diff(dim=dim) < 0).any() for dim in range(mesh.ndim)):
            raise ValueError(f"the ranks must rise along each dimension of the mesh, got {mesh.mesh.tolist()}")
        if mesh.ndim == 1:
            return cls(mesh, None, mesh.get_group())
        if mesh.ndim > 2:
            raise ValueError(f"the mesh must have one or two dimensions, got shape {list(mesh.shape)}")
        if (names := mesh.mesh_dim_names) is None:
            names = ("dp", "ep")
            mesh = DeviceMesh.from_group(mesh.get_all_groups(), mesh.device_type, mesh.mesh, mesh_dim_names=names)
        replicas, experts = reversed(names) if names[0] == "ep" else names
        everyone = dist.group.WORLD
        if mesh.size() < dist.get_world_size():
            everyone = dist.new_group(mesh.mesh.flatten().tolist(), use_local_synchronization=True)
        assert everyone is not None
        return cls(mesh[experts], mesh[replicas], everyone)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # a process group cannot be copied
