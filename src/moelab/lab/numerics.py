"""torch's switches that change how a result is rounded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

_backends: Any = torch.backends
_cuda, _cpu, _REDUCTION = _backends.cuda.matmul, _backends.mkldnn.matmul, "allow_bf16_reduced_precision_reduction"
# How to read and to set each.
_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "tf32": (lambda: _cuda.fp32_precision == "tf32", partial(setattr, _cuda, "allow_tf32")),
    "cpu_fp32": (lambda: _cpu.fp32_precision.replace("none", "ieee"), partial(setattr, _cpu, "fp32_precision")),
    "bf16_reduction": (partial(getattr, _cuda, _REDUCTION), partial(setattr, _cuda, _REDUCTION)),
    "deterministic": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "default_dtype": (
        lambda: str(torch.get_default_dtype()).removeprefix("torch."),
        lambda name: torch.set_default_dtype(getattr(torch, name)),
    ),
}


def switches(device: torch.device) -> dict[str, Any]:
    """Their present values. The host's threads round nothing on a GPU."""
    return {name: read() for name, (read, _) in _SWITCHES.items() if name != "threads" or device.type == "cpu"}


@contextmanager
def switched(values: Mapping[str, Any]) -> Iterator[None]:
    """Set the switches for a while, as in a worker, which inherits none."""
    with ExitStack() as undo:
        for name, value in values.items():
            read, write = _SWITCHES[name]
            if (before := read()) != value:
                undo.callback(write, before)
                write(value)
        yield
