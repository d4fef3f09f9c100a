"""Three ways to drop no token, as the load grows uneven: padding to the largest load, blocks, and the fused path."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from moelab.checks import check_count, check_number
from moelab.kernels.activations import ACTIVATIONS
from moelab.lab.bench import timing
from moelab.lab.bench.cases import Case, Inputs
from moelab.lab.bench.contenders import loop
from moelab.lab.bench.loads import skewed_experts
from moelab.lab.bench.passes import as_leaves, gradients, in_float32, results
from moelab.lab.bench.records import Row, checked, timed, within_memory
from moelab.lab.devices import compute_dtype
from moelab.ops import fused_moe, sparse
from moelab.ops.sparse.experts import sparse_moe

# T, D, I, K and the seconds of timed calls.
_SIZES = {"smoke": (8, 16, 16, 2, 0.001), "cpu": (1024, 32, 128, 2, 0.05), "gpu": (16384, 2048, 1024, 4, 0.4)}


@dataclass(frozen=True, kw_only=True)
class SkewCase(Case):
    skew: float


def skew_cases(profile: str, points: Iterable[tuple[int, float]]) -> list[SkewCase]:
    """A case for each (number of experts, skew)."""
    tokens, dim, hidden_dim, top_k, seconds = _SIZES[profile]
    found = []
    for num_experts, skew in dict.fromkeys(points):
        check_count("num_experts", num_experts, minimum=top_k)
        check_number("skew", skew)
        shape = f"{num_experts} experts, skew {skew:g}"
        found.append(SkewCase(shape, tokens, dim, hidden_dim, num_experts, top_k, True, seconds, skew=skew))
    return found


def padded(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor, capacity: int) -> Tensor:
    """Two `bmm` calls on `capacity` rows for each expert."""
    placement = sparse.place(experts, len(w1), capacity=capacity)
    hidden = ACTIVATIONS["swiglu"](torch.bmm(sparse.gather(x, placement).unflatten(0, (len(w1), -1)), w1.mT))
    return sparse.scatter(torch.bmm(hidden, w2.mT).flatten(0, 1), placement, weights)


def skew_rows(case: SkewCase, device: torch.device) -> Iterator[Row]:
    (inputs,), dy = case.draw(device, compute_dtype(device))
    experts = skewed_experts(case.tokens, case.num_experts, case.top_k, case.skew)
    inputs = inputs._replace(experts=experts.to(device))
    expected = results(loop, in_float32(inputs), dy.float())
    loads = experts.flatten().bincount(minlength=case.num_experts)
    contenders: dict[str, tuple[Callable[..., Tensor], Tensor]] = {  # with the rows that each expert gets
        "padded": (partial(padded, capacity=int(loads.max())), loads.max().expand_as(loads)),
        "blocks of 128": (partial(sparse_moe, block_size=128), loads + -loads % 128),
        "blocks of 64": (partial(sparse_moe, block_size=64), loads + -loads % 64),
        "fused": (fused_moe, loads),
    }
    for name, (function, rooms) in contenders.items():
        labels = {"pass": "training", "contender": name, "rows_per_route": rooms.sum().item() / experts.numel()}
        yield from within_memory(labels, _contender_rows(case, name, function, inputs, dy, expected))


def kept_mib(function: Callable[..., Tensor], leaves: Inputs) -> float:
    """What autograd keeps for the backward pass besides the inputs. Unlike a gauge, this works on a CPU too."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        function(*leaves)
    given = {leaf.untyped_storage().data_ptr() for leaf in leaves}
    return sum(size for address, size in kept.items() if address not in given) / 2**20


def _contender_rows(
    case: SkewCase, name: str, function: Callable[..., Tensor], inputs: Inputs, dy: Tensor, expected: list[Tensor]
) -> Iterator[Row]:
    """On a GPU the step replays from a graph, as a slow host would otherwise decide the ranking."""
    what, leaves = f"{name} on {case.shape}", as_leaves(inputs)
    step: timing.Call = partial(results, function, inputs, dy)
    row: Row = {"mode": "eager", "error": checked(what, results(function, inputs, dy), expected)}
    if dy.is_cuda:
        row |= timing.training_memory(lambda: function(*leaves), lambda y: gradients(y, leaves, dy))
    row["kept_mib"] = kept_mib(function, leaves)
    if dy.is_cuda:
        row |= {"mode": "graph", "eager_ms": timed(step, case.seconds / 4, dy.device)["ms"]}
        step, outputs = timing.captured(step)
        step()
        checked(f"{what} in a graph", outputs, expected)
    yield row | timed(step, case.seconds, dy.device, flops=3 * case.flops)
