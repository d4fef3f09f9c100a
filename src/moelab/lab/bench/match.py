"""What users call, whole, beside what they would call instead: mostly a dense network of equal active FLOPs."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moelab.lab.bench import timing
from moelab.lab.bench.cases import SIZES
from moelab.lab.bench.race import Entry, entered, raced
from moelab.lab.bench.records import UNIMPORTABLE, Row, checked
from moelab.lab.devices import compute_dtype
from moelab.layers.experts import FeedForward
from moelab.layers.moe import MoE
from moelab.routing import MoEOutput

# D, I, E, K, and the batches on a GPU. One token runs forward only, and more are trained on.
MATCHES = {
    "deepseek_v3": (1024, 512, 32, 8, (4096, 1)),
    "narrow": (512, 384, 32, 4, (65536,)),
    "gpt-oss": (2880, 2880, 32, 4, (16384, 1)),
}
_PEER_TOLERANCE = 0.1  # transformers sums a bias's gradient in bfloat16, which at 16384 tokens is off by 0.05


@dataclass(frozen=True)
class Match:
    shape: str
    tokens: int
    dim: int
    hidden_dim: int
    num_experts: int
    top_k: int
    seconds: float


class _Side(NamedTuple):
    """`module(x, *routes)` is timed, and held to `exact(x, *routes)` in float32. The first side is the baseline."""

    module: nn.Module
    exact: Callable[[nn.Module], nn.Module] = lambda module: module
    routes: tuple[Any, ...] = ()
    compiled: bool = False
    peer: bool = False


def matches(profile: str) -> list[Match]:
    size, found = SIZES[profile], []
    for shape, (dim, hidden_dim, num_experts, top_k, batches) in MATCHES.items():
        dim, hidden_dim = (max(width // size.shrink // 8, 1) * 8 for width in (dim, hidden_dim))
        for tokens in batches:
            tokens = max(tokens // size.shrink**2, min(tokens, 8))
            found.append(Match(shape, tokens, dim, hidden_dim, num_experts, top_k, size.seconds))
    return found


def match_rows(match: Match, device: torch.device) -> Iterator[Row]:
    """A row for each side and mode. `baseline` names the side that the others are measured against."""
    labels: Row = {"pass": "training" if match.tokens > 1 else "forward"}
    if match.shape == "gpt-oss" and not find_spec("transformers"):
        yield labels | {"skipped": f"{UNIMPORTABLE} (transformers)"}
        return
    dtype = compute_dtype(device)
    with torch.random.fork_rng([device] * (device.type == "cuda")), device:
        torch.manual_seed(0)
        x, dy = torch.randn(2, match.tokens, match.dim, dtype=dtype)
        sides = (_in_transformers if match.shape == "gpt-oss" else _beside_dense)(match, x)
    labels["baseline"] = next(iter(sides))
    entries: list[Entry] = []
    for name, side in sides.items():
        own = _entries(f"{name} on {match.shape}", side, x.clone(), dy.clone() if match.tokens > 1 else None)
        entries += entered(labels | {"contender": name}, own, peer=side.peer)
    yield from raced(entries, match.seconds, device)


def _beside_dense(match: Match, x: Tensor) -> dict[str, _Side]:
    """Narrow experts meet the compiled network, and also run without their gate."""
    narrow = match.shape == "narrow"
    dense = FeedForward(match.dim, match.top_k * match.hidden_dim).to(x.dtype)
    layer = MoE(match.dim, match.hidden_dim, match.num_experts, "topk" if narrow else match.shape, match.top_k).to(
        x.dtype
    )
    with torch.no_grad():
        routing = layer.gate(x)

    def in_torch(module: nn.Module) -> nn.Module:
        experts: Any = getattr(module, "experts", module)
        experts.backend = "reference"
        if isinstance(module, MoE):  # or rounding could tip a near-tie
            module.forward = partial(module.forward, replay=routing)  # type: ignore[method-assign]
        return module

    compiled = narrow and x.is_cuda
    sides = {
        "compiled dense" if compiled else "dense": _Side(dense, compiled=compiled),
        "MoE layer": _Side(layer, in_torch),
    }
    return sides | {"its experts": _Side(layer.experts, in_torch, (routing,))} if narrow else sides


def _in_transformers(match: Match, x: Tensor) -> dict[str, _Side]:
    """gpt-oss's experts are transposed, interleaved, biased and clamped. Mixtral's, at the same sizes, are plain."""
    from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
    from transformers.models.mixtral import modeling_mixtral as mixtral

    from moelab import hf

    hf.register()
    logits, ids = torch.randn(match.tokens, match.num_experts).topk(match.top_k)
    sizes = {"hidden_size": match.dim, "intermediate_size": match.hidden_dim, "num_local_experts": match.num_experts}

    def running(implementation: str, module: Any) -> nn.Module:
        module.config._experts_implementation = implementation
        return module

    def side(kind: Any, config: Any, implementation: str) -> _Side:
        module = running(implementation, kind(config(**sizes)).to(x.dtype))
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=match.dim**-0.5)
        routes = ids, logits.softmax(-1).to(x.dtype)
        return _Side(module, partial(running, "eager"), routes, peer=implementation != "moelab")

    return {
        "plain SwiGLU experts": side(mixtral.MixtralExperts, mixtral.MixtralConfig, "moelab"),
        "moelab.hf": side(gpt_oss.GptOssExperts, gpt_oss.GptOssConfig, "moelab"),
        "transformers' grouped_mm": side(gpt_oss.GptOssExperts, gpt_oss.GptOssConfig, "grouped_mm"),
    }


def _results(module: Callable[..., Any], inputs: list[Any], leaves: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """The output and, given `grads` for it and for any aux loss, the gradients of the `leaves`."""
    with torch.set_grad_enabled(bool(grads)):
        found = module(*inputs)
    outputs = found[:2] if isinstance(found, MoEOutput) else (found,)
    return (
        [outputs[0].detach(), *torch.autograd.grad(outputs, leaves, grads[: len(outputs)])] if grads else [outputs[0]]
    )


def _prepared(
    module: nn.Module, side: _Side, x: Tensor, dy: Tensor | None, compiled: bool = False
) -> Callable[[], list[Tensor]]:
    inputs = [each.detach().to(x.dtype).requires_grad_() if _is_float(each) else each for each in (x, *side.routes)]
    leaves = [*filter(_is_float, inputs), *module.parameters()]
    grads = [] if dy is None else [dy.to(x.dtype), dy.new_ones((), dtype=torch.float32)]
    module.train(dy is not None)
    return partial(_results, torch.compile(module, dynamic=False) if compiled else module, inputs, leaves, grads)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _entries(what: str, side: _Side, x: Tensor, dy: Tensor | None) -> Iterator[Entry]:
    expected = _prepared(side.exact(copy.deepcopy(side.module).float()), side, x.float(), dy)()
    call, tolerance = _prepared(side.module, side, x, dy, side.compiled), _PEER_TOLERANCE if side.peer else None
    row: Row = {"mode": "eager", "error": checked(what, call(), expected, tolerance)}
    if not x.is_cuda or side.peer:
        yield Entry(row, call)
        return
    yield Entry(row | {"launches": timing.count_launches(call)}, call)
    replay, outputs = timing.captured(call)
    replay()
    yield Entry({"mode": "graph", "error": checked(f"{what} in a graph", outputs, expected)}, replay)
