"""Compile every kernel at every tile of the suite `sys.argv[1]`, for the card `sys.argv[2]`. Needs no GPU."""

import json
import re
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from moelab.kernels import triton as kernels
from moelab.kernels.activations import ACTIVATIONS, IDENTITY, find_activation
from moelab.kernels.interface import Product
from moelab.kernels.reference.indices import topology
from moelab.kernels.schemes import EIGHT_BIT, FOUR_BIT
from moelab.kernels.triton import muon, relu2, sparse, tiles
from moelab.kernels.weight import Adapter, Rows, Weight, quantize_weight

# Hopper's tiles come close to the limit of shared memory, so whatever changes their buffers is tried.
HOPPER_VARIANTS = [
    (),
    ("geglu", True),
    ("relu2", True),
    ("swiglu", True, True),
    ("swiglu(limit=7, alpha=1.702, shift=1, interleaved=1)", True, True),
    ("identity", True),
    ("identity", True, True),
]


def launch_all(num_tokens, dtype, name="swiglu", bias=False, transposed=False):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    activation, weights = IDENTITY if name == "identity" else find_activation(name), torch.empty(num_tokens, 2)
    x, w1, w2 = empty(num_tokens, 256), empty(4, activation.parts * 256, 256), empty(4, 256, 256)
    b1, b2 = (empty(*weight.shape[:2]) if bias else None for weight in (w1, w2))
    w1, w2 = (weight.mT.contiguous().mT if transposed else weight for weight in (w1, w2))
    up, down, past_w2, past_w1 = (
        kernels.offer(Product.of(weight, dtype, 2 * num_tokens, function))
        for weight, function in (
            (Weight(w1, b1), activation),
            (Weight(w2, b2), IDENTITY),
            (Weight(w2.mT), activation),
            (Weight(w1.mT), IDENTITY),
        )
    )
    plan = up.make_plan(torch.zeros(num_tokens, 2, dtype=torch.int64), 4, 2 * num_tokens)
    hidden, pre = up.matmul(Rows(x), Weight(w1, b1), plan, gather=True)
    pre = hidden if activation is IDENTITY else up.matmul(Rows(x), Weight(w1, b1), plan, gather=True, keep=True)[1]
    down.combine(down.matmul(hidden, Weight(w2, b2), plan)[0].values, weights, plan)
    past_w2.activation_grad(Rows(x), Weight(w2.mT), pre, weights, plan, keep=True)
    past_w2.weight_grad(Rows(x), hidden, plan, gather_left=True)
    past_w1.matmul(pre, Weight(w1.mT), plan)
    past_w1.weight_grad(pre, Rows(x), plan, gather_left=False)


def launch_floats(num_tokens, family, height):
    for variant in HOPPER_VARIANTS if family == "hopper" else [()]:
        launch_all(num_tokens, torch.float32 if family == "fp32" else torch.bfloat16, *variant)


def launch_8bit(num_tokens, family, height):
    plan = kernels.plan.make_plan(torch.zeros(num_tokens, 2, dtype=torch.int64), 4, 2 * num_tokens)
    x = torch.empty(num_tokens, 256, dtype=torch.bfloat16)
    for scheme in EIGHT_BIT.values():
        if scheme.dtype.is_floating_point and capability < 89:
            continue
        rows = kernels.quantize.quantize_rows(x, scheme)
        if scheme.rotated:  # its products are the plain scheme's
            for width in (24, 2880, 16384 + 256) if height == 16 else ():
                kernels.quantize.quantize_rows(x.new_empty(num_tokens, width), scheme)
            continue
        variants = [("swiglu", None), ("relu2", x.new_empty(4, 256))]
        for name, bias in variants if family == "hopper" else variants[:1]:
            weight = quantize_weight(torch.zeros(4, 256, 256), scheme)._replace(bias=bias)
            for activation in (ACTIVATIONS[name], IDENTITY):
                offered = kernels.offer(Product.of(weight, x.dtype, 2 * num_tokens, activation))
                offered.matmul(rows, weight, plan, gather=activation is not IDENTITY)


def launch_pair(num_tokens, weight, dtype, rank=0, backward=True):
    """A gated product, and the two steps that take the same weight backwards."""
    x, low = (torch.empty(2 * num_tokens, size, dtype=dtype) for size in (256, rank))
    plan = kernels.plan.make_plan(torch.zeros(num_tokens, 2, dtype=torch.int64), 4, len(x))
    weight = weight._replace(adapter=Adapter(x.new_empty(4, rank, 256), x.new_empty(4, 256, rank)) if rank else None)

    def offer(weight, activation=ACTIVATIONS["swiglu"]):
        return kernels.offer(Product.of(weight, dtype, len(x), activation))

    rows = Rows(x) if weight.packed or not weight.scheme else kernels.quantize.quantize_rows(x, weight.scheme)
    offer(weight).matmul(rows, weight, plan, gather=True, keep=True, low=low)
    if backward:
        back, pre = weight.transpose(dtype), Rows(x.new_empty(len(x), 512))
        offer(back).activation_grad(rows, back, pre, torch.empty(num_tokens, 2), plan, keep=True, low=low)
    if backward and not weight.packed:
        offer(back, IDENTITY).matmul(rows, back, plan, low=low)


def launch_4bit(num_tokens, family, height):
    dtype = torch.float32 if family == "fp32" else torch.bfloat16
    name, rank = {16: ("int4", 0), 64: ("int4_g128", 16), 128: ("mxfp4", 16)}[height]
    launch_pair(num_tokens, quantize_weight(torch.zeros(4, 256, 256), FOUR_BIT[name]), dtype, rank)


def launch_adapted(num_tokens, family, height):
    weight = torch.zeros(4, 256, 256, dtype=torch.bfloat16)
    launch_pair(num_tokens, Weight(weight), weight.dtype, 64)
    launch_pair(num_tokens, quantize_weight(weight, EIGHT_BIT["int8"]), weight.dtype, 64, backward=False)


def launch_narrow(num_tokens, family, height):
    plan = kernels.plan.make_plan(torch.zeros(num_tokens, 2, dtype=torch.int64), 4, 2 * num_tokens)
    x, weight = Rows(torch.empty(num_tokens, 256).bfloat16()), Weight(torch.empty(4, tiles.NARROW, 256).bfloat16())
    offered = kernels.offer(Product.of(weight, torch.bfloat16, 2 * num_tokens))
    offered.weight_grad(offered.matmul(x, weight, plan, gather=True)[0], x, plan, gather_left=False)


def launch_sparse(height, family, block):
    dtype = torch.float32 if family == "fp32" else torch.bfloat16

    def empty(*shape):
        return torch.empty(shape, dtype=dtype)

    listed = topology(torch.full((2,), block, dtype=torch.int32), block, height, 256 // block)
    x, w, bias, data = (
        empty(height * block, 256),
        empty(2, 256, 256),
        empty(2, 256),
        empty(len(listed.rows), block, block),
    )
    sparse.sdd(x, w.mT, None, listed, block)
    sparse.dsd(data, w.mT, None, listed)
    sparse.dds(x.T, data, listed, 256)
    if family == "hopper":
        sparse.sdd(empty(256, len(x)).T, w, bias, listed, block)
        sparse.dsd(data, w, bias, listed)
        sparse.dsd_transposed(data, x, listed, 256)
        sparse.dsd_transposed(data, empty(256, len(x)).T, listed, 256)
    ids = torch.zeros(height, 2, dtype=torch.int32)
    routes, _ = sparse.place(ids.flatten(), ids[0], ids[0], height, 2 * height)
    sparse.gather(x[:height], ids.float(), routes, 2)
    sparse.scatter(x, ids.float(), ids)
    sparse.route_dots(x[:height], x, ids)


def launch_muon(_, family, count):
    dtype = torch.float32 if family == "fp32" else torch.bfloat16
    for x in (torch.empty(count, 256, 384, dtype=dtype), torch.empty(count, 384, 256, dtype=dtype)):
        for norms in (torch.empty(count), None):
            muon._symmetric(muon._symmetric(x, norms), norms, muon.QUINTIC)
    muon.look_ahead(x, x, 0.9, x)
    muon.descend(x, x if x.itemsize == 2 else None, x, torch.ones(()), 1.0, 0.0)


def launch_relu2(num_tokens, family, _):
    dtype = torch.float32 if family == "fp32" else torch.bfloat16
    x, weight = torch.empty(16 * num_tokens, 256, dtype=dtype), torch.empty(256, 256, dtype=dtype)
    relu2.product(x, weight.T, relu2.product(x, weight, None))


def compile_all(launch, family, height):
    """Describe the kernels of one row of a table, and say whether other token counts need new ones."""
    compiled, run = [], JITFunction.run
    JITFunction.run = lambda *args, warmup, **kwargs: compiled.append(run(*args, warmup=True, **kwargs))
    tiles.card_family = sparse.tiles.card_family = lambda device: family
    tiles.block_height = kernels.plan.block_height = lambda *sizes: height
    counts = [64, 1, 333]
    for num_tokens in counts:
        launch(num_tokens, family, height)
    JITFunction.run = run
    period = len(compiled) // len(counts)
    for index, kernel in enumerate(compiled[:period]):
        ptx = kernel.asm["ptx"]
        yield {
            "family": family,
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "multiplies": "tt.dot" in kernel.asm["ttir"],
            "wgmma": "wgmma" in ptx,
            "factor_in_registers": bool(re.search(r"wgmma\.mma_async\S*\s*\{[^}]*\},\s*\{", ptx)),
            "tma": "cp.async.bulk.tensor" in ptx,
            "decodes": "elementwise_inline_asm" in kernel.asm["ttir"] and launch is launch_4bit,
            "staged": "ttg.local_alloc %" in kernel.asm["ttgir"].split("tt.dot")[0],
            "atomic": bool(re.search(r"\b(atom|red)\.\S*global", ptx)),
            "nested_descriptor": any(
                "tensordesc" in str(kind) for kind in kernel.src.signature.values() if isinstance(kind, tuple)
            ),
            "recompiled": any(other is not kernel for other in compiled[index::period]),
        }


if __name__ == "__main__":
    capability = int(sys.argv[2])
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    tables = {
        "fused": {launch_floats: tiles.TABLE, launch_8bit: tiles.TABLE_8BIT},
        "adapted": {
            launch_4bit: tiles.TABLE_4BIT,
            launch_adapted: [("hopper", 128)],
            launch_narrow: [("portable", height) for height in tiles.TABLE_NARROW],
        },
        "sparse": {launch_sparse: sparse.tiles.TABLE},
        "trainer": {
            launch_muon: [(family, count) for family in ("portable", "fp32") for count in (1, 256)],
            launch_relu2: [(family, 128) for family in ("hopper", "portable", "fp32")],
        },
    }[sys.argv[1]]
    entries = [(launch, *entry) for launch, table in tables.items() for entry in table]
    entries = [entry for entry in entries if entry[1] != "hopper" or capability == 90]
    print(json.dumps([kernel for entry in entries for kernel in compile_all(*entry)]))
