"""What the gate and its losses cost: the whole `MoE` layer beside `fused_moe` on the routing that its gate gives."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from moelab import gates
from moelab.lab.bench import timing
from moelab.lab.bench.cases import Case, Inputs
from moelab.lab.bench.passes import reference, results
from moelab.lab.bench.race import Entry, raced
from moelab.lab.bench.records import Row, checked
from moelab.lab.bench.roster import OWN
from moelab.lab.devices import compute_dtype
from moelab.layers.moe import MoE
from moelab.ops import fused_moe

WHOLE = "MoE layer"


def _layer(case: Case, inputs: Inputs) -> MoE:
    """The default gate, with the balance loss and the z-loss, before the experts of `inputs`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        gate = gates.create("topk", case.dim, case.num_experts, case.top_k, z_weight=1e-3)
    with torch.device("meta"):
        layer = MoE(case.dim, case.hidden_dim, case.num_experts, gate.to(inputs.x.device, inputs.x.dtype))
    layer.experts.w1, layer.experts.w2 = nn.Parameter(inputs.w1), nn.Parameter(inputs.w2)
    return layer


def _results(layer: MoE, x: Tensor, dy: Tensor | None) -> list[Tensor]:
    """The output and, given `dy`, the gradients of `x`, w1, w2 and the router."""
    if dy is None:
        with torch.no_grad():
            return [layer(x).output]
    x = x.detach().requires_grad_()
    y, aux_loss, _ = layer(x)
    leaves = [x, layer.experts.w1, layer.experts.w2, *layer.gate.parameters()]
    return [y.detach(), *torch.autograd.grad([y, aux_loss], leaves, [dy, torch.ones_like(aux_loss)])]


def _of_the_experts(found: list[Tensor]) -> list[Tensor]:
    """The output and the gradients of w1 and w2. In the layer, that of `x` has the router's share too."""
    return found[:1] + found[2:4]


def whole_layer_rows(case: Case, device: torch.device) -> Iterator[Row]:
    (inputs, *_), dy = case.draw(device, compute_dtype(device))
    layer = _layer(case, inputs)
    for name, grad, times in (("forward", None, 1), ("training", dy, 3)):
        with torch.set_grad_enabled(grad is not None):  # as in the timed call, whose kernels may round otherwise
            routing = layer.gate(inputs.x.detach().requires_grad_(grad is not None))
        inputs = inputs._replace(experts=routing.experts, weights=routing.weights.detach())
        del routing  # its autograd nodes would tie a capture to this stream
        expected = _of_the_experts(reference(inputs, grad))
        calls = {OWN: partial(results, fused_moe, inputs, grad), WHOLE: partial(_results, layer, inputs.x, grad)}
        entries = []
        for contender, call in calls.items():
            error = checked(f"{contender} on {case.shape}", _of_the_experts(call()), expected)
            row = {"pass": name, "contender": contender, "mode": "eager", "error": error}
            entries.append(Entry(row, call, flops=times * case.flops))
            if device.type == "cuda":  # a slow host can take longer to launch the layer than the card to run it
                replay, outputs = timing.captured(call)
                replay()
                error = checked(f"{contender} on {case.shape} in a graph", _of_the_experts(outputs), expected)
                entries.append(Entry(row | {"mode": "graph", "error": error}, replay, flops=times * case.flops))
        yield from raced(entries, 2 / 3 * case.seconds, device)
