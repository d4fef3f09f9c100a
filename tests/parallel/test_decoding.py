"""Sharded layers on the low-latency exchange equal the whole ones. Each world starts once and runs all its cases."""

import copy
import gc
import os
import weakref
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.distributed as dist
from processes import NCCL, launch, rank_device
from torch import nn

import moelab
from moelab.parallel import apply_placement, shard_experts
from moelab.parallel.decoding import LowLatency

pytestmark = [pytest.mark.xdist_group("decoding"), pytest.mark.usefixtures("extension_loaded")]
DIM, E, M = 40, 8, 9
TOKENS = [M, 0, 1, 5]
LAYERS = {
    "topk": {"top_k": 2, "bias": True, "shared_experts": 1},
    "weighed inputs": {"gate": "llama4", "top_k": 2},
    "expert choice": {"gate": "expert_choice"},
}
BOUNDS = dict.fromkeys([*LAYERS, "replicas", "repeated ids", "max_routes", "two layers"], 1e-5)
BOUNDS |= {"bfloat16": 1e-2, "autocast": 1e-2, "fp8": 0.08}
worlds = pytest.mark.parametrize(
    ("transport", "size"),
    [
        pytest.param(name, size, marks=[pytest.mark.gpu] * (name == "kernels"))
        for name in ("collectives", "kernels")
        for size in (2, 4)
    ],
)


def pair(dim=DIM, dtype=torch.float32, **options):
    torch.manual_seed(0)
    whole = moelab.MoE(dim, 16, E, **options).to(rank_device(), dtype).eval()
    return whole, shard_experts(copy.deepcopy(whole), dist.group.WORLD)


def tokens(dim=DIM, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(10 * seed + dist.get_rank())
    return torch.randn(TOKENS[dist.get_rank()], dim, generator=generator).to(rank_device(), dtype)


def error(actual, expected):
    assert (actual.shape, actual.dtype, actual.requires_grad) == (expected.shape, expected.dtype, False)
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def decode(transport):
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "0" if NCCL else "1"
    found, x = {}, tokens()

    def compare(whole, sharded, x, fp8=False, **extras):
        with LowLatency(sharded, M, fp8=fp8, transport=transport) as decoder:
            assert decoder.transport == transport
            return error(sharded(x, **extras).output, whole(x, **extras).output)

    for name, options in LAYERS.items():
        found[name] = compare(*pair(**options), x)
    found["bfloat16"] = compare(*pair(dtype=torch.bfloat16), x.bfloat16())
    with pytest.raises(TypeError, match=r"w1 is torch\.bfloat16 but x is torch\.float32"):
        compare(*pair(3 * DIM, torch.bfloat16), tokens(3 * DIM))
    whole, sharded = pair()
    found["fp8"] = compare(whole, sharded, x, fp8=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        found["autocast"] = compare(whole, sharded, x)
    ids = torch.randint(-1, 3, (len(x), 5), device=x.device)  # and the last ranks receive nothing
    found["repeated ids"] = compare(whole, sharded, x, replay=ids)
    found["max_routes"] = compare(whole, sharded, x, replay=replace(whole(x).routing, max_routes=len(x)))

    table = torch.eye(dist.get_world_size(), dtype=torch.bool).repeat_interleave(E // dist.get_world_size(), 1).flip(0)
    table[:, 0] = table[1, 7] = True
    apply_placement(sharded, table)
    found["replicas"] = compare(whole, sharded, x)

    (narrow, wide), both = zip(pair(), pair(3 * DIM), strict=True)
    decoder = LowLatency(nn.ModuleList(both), M, transport=transport)
    inputs = x, tokens(3 * DIM)
    expected = [layer(each).output.detach() for layer, each in zip((narrow, wide), inputs, strict=True)]
    for _ in range(2):
        with decoder:
            outputs = [layer(each).output for layer, each in zip(both, inputs, strict=True)]
            with pytest.raises(ValueError, match="has 10 tokens, but at most 9"):
                both[0](x.new_ones(M + 1, DIM))
            with torch.enable_grad(), pytest.raises(RuntimeError, match="has no gradient"):
                both[0](x)
    found["two layers"] = max(map(error, outputs, expected))
    found["trains afterwards"] = both[0](x).output.requires_grad

    if transport == "kernels":
        gc.collect()  # freeing an earlier case's symmetric memory would spoil the capture
        with decoder:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = both[0](x).output
            found["graph"] = []
            for seed in range(1, 4):
                x.copy_(tokens(seed=seed))
                graph.replay()
                found["graph"].append(error(y, narrow(x).output))
        with LowLatency(sharded, M, transport=transport):
            sharded(x)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = sharded(x).output
            fetched = [weakref.ref(weight) for weight in sharded.experts._kept[1].values()]
            sharded.eval()
            assert all(weight() is not None for weight in fetched)
            graph.replay()
            found["graph"].append(error(y, whole(x).output))
    return found


@cache
def world(transport, size):
    return launch(decode, size, transport)


@worlds
@pytest.mark.parametrize("name", BOUNDS)
def test_it_equals_the_whole_layer(transport, size, name):
    assert all(found[name] < BOUNDS[name] for found in world(transport, size))


@worlds
def test_fp8_is_used_and_the_training_path_comes_back(transport, size):
    assert world(transport, size)[0]["fp8"] > 1e-3
    assert all(found["trains afterwards"] for found in world(transport, size))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2, 4])
def test_a_graph_replays_it_on_new_tokens(size):
    assert all(error < 1e-5 for found in world("kernels", size) for error in found["graph"])


def test_a_model_that_is_not_sharded_is_refused():
    with pytest.raises(ValueError, match="MoE has no sharded experts"):
        LowLatency(moelab.MoE(8, 8, 4))
