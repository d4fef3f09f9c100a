"""The one place that chooses kernels. It does so before a call, and nothing falls back after one.

The back ends are asked in order of speed, and each step goes to the first that offers a kernel for it. Only
under `listening` are their refusals put into words, to tell what ran and why nothing faster did.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import groupby
from typing import Any, NamedTuple, Never, TypeVar

import torch
from torch import Tensor

from moelab.kernels import cuda, emulated, reference
from moelab.kernels.activations import IDENTITY
from moelab.kernels.cuda import routing
from moelab.kernels.interface import Backend, Kernels, Product
from moelab.kernels.schemes import TRAINING
from moelab.ops import backends
from moelab.ops.plain import is_transformed, refuse_forward_mode
from moelab.routing import Plan

_FP8_LOAD, _FP8_WIDTH = 1024, 512  # from which FP8 training pays
_FP8_NARROW = 1024  # up to this width it takes twice the load
Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class Choice(NamedTuple):
    """The kernel that one step got.

    Attributes:
        step: the kernel's name, which is the same in every back end.
        operands: for the experts' steps, the sizes and formats that decided. A backward step has the transposed weight.
        backend: "cuda", "triton" or "reference"; "emulated" for FP8 on wider kernels; "none" for
             a short cut that was not taken.
        tile: the rows × columns of its tiles, and how it orders them, if it has a choice.
        passed_over: each faster back end or method, with its reason.
    """

    step: str
    operands: str
    backend: str
    tile: str = ""
    passed_over: tuple[tuple[str, str], ...] = ()

    @property
    def reasons(self) -> list[str]:
        refusals = groupby(self.passed_over, lambda refusal: refusal[1])
        return [f"not {' or '.join(name for name, _ in names)}: {reason}" for reason, names in refusals]

    def __str__(self) -> str:
        kernel = ", ".join(filter(None, (self.backend, self.tile)))
        return "; ".join([f"{self.step} of {self.operands or 'routes'}: {kernel}", *self.reasons])


_listeners: dict[int, list[Choice]] = {}  # not of one thread, since autograd has its own


@contextmanager
def listening() -> Iterator[list[Choice]]:
    """A list that gets each distinct choice when its kernel first runs. A compiled gate is not heard."""
    heard: list[Choice] = []
    _listeners[id(heard)] = heard
    try:
        yield heard
    finally:
        _listeners.pop(id(heard), None)


@contextmanager
def unheard() -> Iterator[None]:
    """For calls that are timed, which listening would slow."""
    aside = _listeners.copy()
    _listeners.clear()
    try:
        yield
    finally:
        _listeners.update(aside)


def _tell(choice: Choice) -> None:
    for heard in [*_listeners.values()]:
        if choice not in heard:
            heard.append(choice)


def _told(choice: Choice, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _tell(choice)
    return kernel(*args, **kwargs)


def choose(backend: str, product: Product) -> Kernels[Any, Never]:
    """The fastest kernels around `product` that `backend` allows."""
    kernels = _choose(backend, product)
    return Kernels._make(map(partial(partial, _told), _choices(backend, product), kernels)) if _listeners else kernels


@lru_cache(maxsize=1024)
def _choose(backend: str, product: Product) -> Kernels[Any, Never]:
    offers = [_offer(name, backend, product) for name in _usable(backend, product)]
    pairs = zip(offers[0], offers[-1], strict=True)
    return Kernels._make(last if isinstance(first, str) else first for first, last in pairs)


def _choices(backend: str, product: Product) -> Iterator[Choice]:
    """`_choose` in words, which take longer to make than the choice."""
    names = _usable(backend, product)
    unusable = _unusable(backend, product)
    for step, answer, kernel in zip(
        Kernels._fields, _offer(names[0], backend, product), _choose(backend, product), strict=True
    ):
        name, refusal = (names[-1], ((names[0], answer),)) if isinstance(answer, str) else (names[0], ())
        wider = _faster_without_fp8(product) if step == "quantize_weight" else ()
        tile = getattr(kernel, "keywords", {}).get("tile")
        yield Choice(step, _operands(product), name, tile.label if tile else "", wider + unusable + refusal)


def _faster_without_fp8(product: Product) -> tuple[tuple[str, str], ...]:
    num_experts, *widths = product.shape
    load = _FP8_LOAD * (1 if min(widths) > _FP8_NARROW else 2)
    small = product.num_rows < load * num_experts or min(widths) < _FP8_WIDTH
    reason = f"FP8 was asked for, though it is slower below {load} rows for each expert or a width of {_FP8_WIDTH}"
    return ((str(product.dtype).removeprefix("torch."), reason),) if small else ()


def _usable(backend: str, product: Product) -> tuple[str, ...]:
    """The back ends to ask, fastest first. The last refuses nothing."""
    name = backends.resolve_backend(backend, product.device, product.dtype)
    fp8, trains = product.scheme and product.scheme.dtype.is_floating_point, product.scheme == TRAINING
    if fp8 and name != "reference" and (obstacle := backends.fp8_obstacle(product.device)):
        raise RuntimeError(
            f"{obstacle}; {'train without it' if trains else 'use int8'}, or backend='reference' to emulate FP8"
        )
    last = "emulated" if trains else "triton" if name == "cuda" else name
    return ("cuda", last) if name == "cuda" else (last,)


def _unusable(backend: str, product: Product) -> tuple[tuple[str, str], ...]:
    name = backends.resolve_backend(backend, product.device, product.dtype)
    return backends.faster_than(name, backend, product.device, product.dtype)


def _offer(name: str, backend: str, product: Product) -> Kernels[Any, Any]:
    if name != "emulated":
        return _backend(name).offer(product)
    _, width, depth = product.shape
    widened = product._replace(strides=(width * depth, depth, 1), scheme=None, scale_dtype=None)
    return emulated.around(_choose(backend, widened), product.dtype)


def _backend(name: str) -> Backend:
    if name == "triton":  # which is optional, and slow to import
        from moelab.kernels import triton

        return triton
    return cuda if name == "cuda" else reference


def _operands(product: Product) -> str:
    scheme = product.scheme
    kind = str(scheme.codes or scheme.dtype if scheme else product.dtype).removeprefix("torch.")
    extras = {
        f"in groups of {scheme and scheme.group}": scheme and scheme.packed,
        "in blocks": scheme and scheme.blocked,
        "rotated": scheme and scheme.rotated,
        "bias": product.biased,
        f"adapter of rank {product.rank}": product.rank,
        "gated " * product.activation.gated + product.activation.function: product.activation != IDENTITY,
    }
    return ", ".join([f"{product.num_rows} rows by {kind} {list(product.shape)}", *filter(extras.get, extras)])


def choose_plan(backend: str, device: torch.device, num_experts: int, num_rows: int) -> Callable[..., Plan]:
    """For a sort that no product follows."""
    return choose(backend, Product(device, torch.float32, num_rows, (num_experts, 1, 1))).make_plan


def choose_decode(backend: str, up: Product, down: Product, num_tokens: int) -> Callable[..., Tensor] | None:
    """The whole forward pass as one step, if the fastest back end has that for so many tokens."""
    name, answer = _choose_decode(backend, up, down, num_tokens)
    if _listeners:
        unusable = _unusable(backend, up)
        if isinstance(answer, str):
            _tell(Choice("decode", _operands(up), "none", "", (*unusable, (name, answer))))
        else:
            _tell(Choice(answer.func.__name__, _operands(up), name, "", unusable))
    return None if isinstance(answer, str) else answer


@lru_cache(maxsize=1024)
def _choose_decode(backend: str, up: Product, down: Product, num_tokens: int) -> tuple[str, partial[Tensor] | str]:
    name = _usable(backend, up)[0]
    if up.scheme == TRAINING:
        return name, "FP8 training has no such kernel"
    return name, _backend(name).offer_decode(up, down, num_tokens)


def choose_twin(
    family: str, step: str, backend: str, like: Tensor, dtype: torch.dtype | None = None, obstacle: str | None = None
) -> Callable[..., Any]:
    """A kernel of the module `family` of `reference`, or its twin in Triton if the call poses no `obstacle`."""
    refuse_forward_mode()
    device, dtype = like.device, dtype or like.dtype
    first = backends.resolve_backend(backend, device, dtype)
    if obstacle and backend in ("triton", "cuda"):
        raise RuntimeError(f"backend {backend!r} cannot serve this call: {obstacle}")
    name = "reference" if obstacle or first == "reference" else "triton"
    if _listeners:
        refusals = backends.faster_than(first, backend, device, dtype) or (("cuda", "it has no such kernel"),)
        refusals += (("triton", obstacle),) if obstacle and first != "reference" else ()
        _tell(Choice(step, f"{like.dtype} {list(like.shape)}".removeprefix("torch."), name, "", refusals))
    return getattr(import_module(f"moelab.kernels.{name}.{family}"), step)


def takes_extension(step: str, backend: str, device: torch.device, obstacle: str | None = None) -> bool:
    """Whether the extension, and not torch, serves a step of routing whose arguments pose this `obstacle` to it."""
    if is_transformed():
        return False
    if torch.compiler.is_compiling():
        from moelab.ops.traced import has_extension

        return has_extension(backend, device) and not obstacle
    obstacle = backends.extension_refusal(backend, device) or obstacle
    if _listeners:
        _tell(Choice(step, "", "reference", "", (("cuda", obstacle),)) if obstacle else Choice(step, "", "cuda"))
    return not obstacle


def choose_routing(twin: Kernel, backend: str, device: torch.device, obstacle: str | None = None) -> Kernel:
    """`twin`, or its namesake in the extension."""
    return getattr(routing, twin.__name__) if takes_extension(twin.__name__, backend, device, obstacle) else twin
