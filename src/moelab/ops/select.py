"""The one place that chooses kernels. It does so before a call, and nothing falls back after one.

The back ends are asked in order of speed, and each step goes to the first that offers a kernel for it. Their
refusals are kept, so that `listening` can tell what ran and why nothing faster did.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache, partial
from importlib import import_module
from itertools import groupby
from typing import Any, NamedTuple, Never, TypeVar

import torch
from torch import Tensor

from moelab.kernels import cuda, reference
from moelab.kernels.activations import IDENTITY
from moelab.kernels.cuda import routing
from moelab.kernels.interface import Backend, Kernels, Product
from moelab.ops import backends
from moelab.ops.plain import is_transformed, refuse_forward_mode
from moelab.routing import Plan

Kernel = TypeVar("Kernel", bound=Callable[..., Any])


class Choice(NamedTuple):
    """The kernel that one step got.

    Attributes:
        step: the kernel's name, which is the same in every back end.
        operands: for the experts' steps, the sizes and formats that decided.
        backend: "cuda", "triton" or "reference"; "none" for a short cut that was not taken.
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


_listeners: list[list[Choice]] = []  # not of one thread, since autograd has its own


@contextmanager
def _heard_by(listeners: list[list[Choice]]) -> Iterator[None]:
    before, _listeners[:] = _listeners[:], listeners
    try:
        yield
    finally:
        _listeners[:] = before


@contextmanager
def listening() -> Iterator[list[Choice]]:
    """A list that gets each distinct choice when its kernel first runs. A compiled gate is not heard."""
    heard: list[Choice] = []
    with _heard_by([*_listeners, heard]):
        yield heard


def unheard() -> AbstractContextManager[None]:
    """For calls that are timed, which listening would slow."""
    return _heard_by([])


def _tell(choice: Choice) -> None:
    for heard in _listeners:
        if choice not in heard:
            heard.append(choice)


def _told(choice: Choice, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _tell(choice)
    return kernel(*args, **kwargs)


def choose(backend: str, product: Product) -> Kernels[Any, Never]:
    """The fastest kernels around `product` that `backend` allows."""
    refuse_forward_mode()
    kernels, choices = _choose(backend, product)
    return Kernels._make(map(partial(partial, _told), choices, kernels)) if _listeners else kernels


@lru_cache(maxsize=1024)
def _choose(backend: str, product: Product) -> tuple[Kernels[Any, Never], list[Choice]]:
    first, unusable = _fastest(backend, product)
    offers = {name: _backend(name).offer(product) for name in (("cuda", "triton") if first == "cuda" else (first,))}
    kernels, choices, operands = [], [], _operands(product)
    for step, *offered in zip(Kernels._fields, *offers.values(), strict=True):
        answers = dict(zip(offers, offered, strict=True))
        refusals = tuple((name, answer) for name, answer in answers.items() if isinstance(answer, str))
        name, kernel = next(each for each in answers.items() if each not in refusals)
        tile = getattr(kernel, "keywords", {}).get("tile")
        kernels.append(kernel)
        choices.append(Choice(step, operands, name, tile.label if tile else "", unusable + refusals))
    return Kernels._make(kernels), choices


def _fastest(backend: str, product: Product) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The first back end to ask, and why no faster one."""
    name = backends.resolve_backend(backend, product.device, product.dtype)
    fp8 = product.scheme and product.scheme.dtype.is_floating_point
    if fp8 and name != "reference" and (obstacle := backends.fp8_obstacle(product.device)):
        raise RuntimeError(f"{obstacle}; use int8, or backend='reference' to emulate FP8")
    return name, backends.faster_than(name, backend, product.device, product.dtype)


def _backend(name: str) -> Backend:
    if name == "triton":  # which is optional, and slow to import
        from moelab.kernels import triton

        return triton
    return cuda if name == "cuda" else reference


def _operands(product: Product) -> str:
    kind = str(product.scheme.dtype if product.scheme else product.dtype).removeprefix("torch.")
    extras = {
        "in blocks": product.scheme and product.scheme.blocked,
        "bias": product.biased,
        "gated " * product.activation.gated + product.activation.function: product.activation != IDENTITY,
    }
    return ", ".join([f"{product.num_rows} rows by {kind} {list(product.shape)}", *filter(extras.get, extras)])


def choose_plan(backend: str, device: torch.device, num_experts: int, num_rows: int) -> Callable[..., Plan]:
    """For a sort that no product follows."""
    return choose(backend, Product(device, torch.float32, num_rows, (num_experts, 1, 1))).make_plan


def choose_decode(backend: str, up: Product, down: Product, num_tokens: int) -> Callable[..., Tensor] | None:
    """The whole forward pass as one step, if the fastest back end has that for so many tokens."""
    refuse_forward_mode()
    kernel, choice = _choose_decode(backend, up, down, num_tokens)
    _tell(choice)
    return kernel


@lru_cache(maxsize=1024)
def _choose_decode(backend: str, up: Product, down: Product, num_tokens: int) -> tuple[partial[Tensor] | None, Choice]:
    name, unusable = _fastest(backend, up)
    answer = _backend(name).offer_decode(up, down, num_tokens)
    if isinstance(answer, str):
        return None, Choice("decode", _operands(up), "none", "", (*unusable, (name, answer)))
    return answer, Choice(answer.func.__name__, _operands(up), name, "", unusable)


def choose_sparse(step: str, backend: str, like: Tensor, dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """A kernel of `reference.sparse`, or its twin. Triton's products choose their tiles themselves."""
    refuse_forward_mode()
    device, dtype = like.device, dtype or like.dtype
    first = backends.resolve_backend(backend, device, dtype)
    name = "triton" if first == "cuda" else first
    if _listeners:
        refusals = backends.faster_than(first, backend, device, dtype) or (("cuda", "it has no such kernel"),)
        _tell(Choice(step, f"{like.dtype} {list(like.shape)}".removeprefix("torch."), name, "", refusals))
    return getattr(import_module(f"moelab.kernels.{name}.sparse"), step)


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
