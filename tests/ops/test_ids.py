"""An impossible id is an error wherever it enters. On a GPU that ends the process, so each case has its own."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import moelab
from moelab.compat import fastmoe, lmdeploy
from moelab.gates.score import Softmax
from moelab.gates.weigh import ScoreWeights
from moelab.ops import fused_moe, sparse
from moelab.ops.experts import unfused_moe
from moelab.parallel.low_latency import bytes_needed, virtual_ranks

E, D = 4, 64


def operands(ids):
    """x, w1, w2, ids and weights."""
    dtype = torch.bfloat16 if ids.is_cuda else torch.float32
    x, w1, w2 = (torch.randn(shape).to(ids.device, dtype) for shape in ((len(ids), D), (E, 2 * D, D), (E, D, D)))
    return x, w1, w2, ids, torch.rand(ids.shape, device=ids.device)


def fused(ids, **options):
    return fused_moe(*operands(ids), **options)


def by_lmdeploy(ids):
    x, w1, w2, _, weights = operands(ids)
    return lmdeploy.fused_moe(x, w1[:2], w2[:2], weights, ids, 2, expert_offset=2, num_experts=E)


def layer(ids, change=lambda layer: layer, **options):
    """Behind a user's own gate."""
    made, (x, _, _, _, weights) = moelab.MoE(D, D, E, **options), operands(ids)
    made.gate.forward = lambda x, mask: moelab.Routing(ids, weights, x[:, :E], ids.new_zeros(E), {})
    return change(made.to(x))(x).output


def stage(ids):
    gate = moelab.gates.Gate(score=Softmax(D, E), select=lambda *_: ids, weigh=ScoreWeights())
    return gate.to(ids.device)(operands(ids)[0]).weights


def replayed(ids, change=lambda gate: gate):
    return change(moelab.gates.create("topk", D, E).to(ids.device))(operands(ids)[0], replay=ids).weights


def by_table(ids):
    gate = moelab.gates.create("hash", D, 2, 1, table=[[0]] * E).to(ids.device)
    return gate(operands(ids)[0], token_ids=ids[:, 1]).weights


def by_fastmoe(ids):
    made, (x, _, _, _, weights) = fastmoe.FMoETransformerMLP(E, D, D), operands(ids)
    made.gate.forward = lambda x: (ids, weights)
    return made.to(x)(x)


def exchange(dispatched, combined):
    x, _, _, _, weights = operands(dispatched)
    transport = "kernels" if x.is_cuda else "collectives"
    [buffer] = virtual_ranks(1, bytes_needed(len(x), D, 1, E, x.dtype), x.device, transport=transport)
    got, _ = buffer.dispatch(x, dispatched, len(x), E)
    y, _ = buffer.combine(got.rows, combined, weights, got.sources, got.ranges)
    buffer.check()
    return y


ENTRANCES = {
    "fused": fused,
    "one token": lambda ids: fused(ids[-1:]),
    "a few tokens": lambda ids: fused(ids[-8:]),
    "triton": partial(fused, backend="triton"),
    "reference": partial(fused, backend="reference"),
    "no rows": partial(fused, max_routes=0),
    "weighed inputs": partial(fused, weigh_inputs=True),
    "vmap": lambda ids: torch.vmap(fused, randomness="same")(ids[None]),
    "unfused": lambda ids: unfused_moe(*operands(ids), torch.nn.functional.glu),
    "place": lambda ids: sparse.place(ids, E).rows,
    "own gate": layer,
    "block-sparse": partial(layer, block_size=64),
    "8 bits": partial(layer, change=moelab.quantize),
    "stage": stage,
    "replay": replayed,
    "compiled replay": partial(replayed, change=partial(torch.compile, fullgraph=True, backend="aot_eager")),
    "table": by_table,
    "fastmoe": by_fastmoe,
    "lmdeploy": by_lmdeploy,
    "dispatch": lambda ids: exchange(ids, ids.clamp(0, 1)),
    "combine": lambda ids: exchange(ids.where((ids >= 0) & (ids < E), 1), ids),
}
NEVER_DISPATCHED = {"stale": lambda ids: exchange(ids.clamp(0, 1), ids)}


def ids_ending_in(last, device="cpu"):
    ids = torch.tensor([[0, 1]] * 300, device=device)
    ids[-1, 1] = last
    return ids


@pytest.mark.parametrize("name", ENTRANCES)
def test_the_error_names_the_id(name):
    if name == "triton" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs Triton's interpreter")
    assert ENTRANCES[name](ids_ending_in(1)).isfinite().all()
    for wrong in (E, 99, -7, 2**32 + 1):
        with pytest.raises(ValueError, match=f"(got|expert) {wrong}"):
            ENTRANCES[name](ids_ending_in(wrong))


def test_combining_what_was_never_dispatched():
    with pytest.raises(ValueError, match="expert 3 for token 299, which was not dispatched"):
        NEVER_DISPATCHED["stale"](ids_ending_in(3))


@pytest.mark.gpu
@pytest.mark.usefixtures("extension_loaded")
@pytest.mark.parametrize(("name", "wrong"), [*zip(ENTRANCES, [E, -7, 2**32 + 1] * 9, strict=False), ("stale", 3)])
def test_a_gpu_asserts(name, wrong):
    done = subprocess.run([sys.executable, Path(__file__), name, str(wrong)], capture_output=True, text=True)
    assert "a right id passes" in done.stdout, done.stderr
    assert "device-side assert" in done.stderr


if __name__ == "__main__":
    for last in (1, int(sys.argv[2])):
        (ENTRANCES | NEVER_DISPATCHED)[sys.argv[1]](ids_ending_in(last, "cuda"))
        torch.cuda.synchronize()
        print("a right id passes", flush=True)
