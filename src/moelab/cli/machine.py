"""The commands about this machine."""

from typing import Annotated

import torch
import typer

from moelab import gates
from moelab.cli.common import show
from moelab.kernels.cuda import build
from moelab.lab.corpus import cache_dir
from moelab.lab.devices import compute_dtype, find_device
from moelab.lab.profiles import find_profile
from moelab.lab.provenance import describe
from moelab.ops.backends import extension_obstacle, triton_obstacle


def info() -> None:
    """Show versions, the device, and the back end that runs on it."""
    device = find_device("cuda" if torch.cuda.is_available() else "cpu")
    obstacles = {
        "fused kernels": triton_obstacle(device, compute_dtype(device)),
        "CUDA extension": extension_obstacle(device),
    }
    facts = describe(device)
    del facts["modules"]
    facts |= facts.pop("switches")
    show(facts | {name: f"unavailable: {why}" if why else "available" for name, why in obstacles.items()})
    show({"profile": find_profile().name, "gates": ", ".join(gates.names()), "cache": cache_dir()})


def ext(
    archs: Annotated[
        list[str] | None, typer.Argument(help="Such as 80 or 90a. Default: this machine's cards'.")
    ] = None,
) -> None:
    """Build the CUDA extension now, and not at its first use."""
    if not archs and not build.visible_archs():
        raise ValueError("found no NVIDIA GPU of sm_80 or newer; name the architectures to build for, such as 90a")
    print(build.build(archs) if archs else build.load())
