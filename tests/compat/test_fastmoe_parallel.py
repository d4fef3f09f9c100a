"""FastMoE's layers on several ranks, against one process that runs every expert on the global batch in float64.

Each world starts once and runs all its cases. Every rank works out the whole reference for itself.
"""

import os
import warnings
from dataclasses import dataclass, field
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from oracle import TOLERANCE, relative_error
from processes import launch, rank_device
from torch import nn
from torch.utils.checkpoint import checkpoint

from moelab.compat import fastmoe as fmoe
from moelab.compat.fastmoe import transformer
from moelab.compat.fastmoe.fastermoe import shadow_policy
from moelab.compat.fastmoe.functions import MOEGather, MOEScatter, prepare_forward
from moelab.compat.fastmoe.layers import _fmoe_general_global_forward

pytestmark = pytest.mark.xdist_group("fastmoe_parallel")
D, H, EACH = 16, 32, 2
STEPS = {"FMOE_FASTER_SCHEDULE_ENABLE": "1", "FMOE_FASTER_GROUP_SIZE": "1"}
PAIRS = {"FMOE_FASTER_SCHEDULE_ENABLE": "ON", "FMOE_FASTER_GROUP_SIZE": "2"}
SHADOW = {"FMOE_FASTER_SHADOW_ENABLE": "1", "FMOE_FASTER_GLBPLC_GPUTP": "1e8"}  # so slow that small batches gain
NODES = {"FMOE_TOPO_GPUS_PER_NODE": "1", "FMOE_TOPO_OUTGOING_FRACTION": "0.2"}


def drawn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(rank_device())


def fill(module, seed):
    for number, parameter in enumerate(module.to(rank_device()).parameters()):
        parameter.data.copy_(0.3 * drawn(100 * seed + number, *parameter.shape))


def seeded(layer, first=0):
    """Expert e has the same values in whichever layer holds it."""
    fill(layer.gate, 1)
    for j, expert in enumerate(layer.experts):
        fill(expert, 2 + first + j)
    return layer


def error(actual, expected):
    """A missing gradient is zero."""
    if actual is None or expected is None:
        return float(any(value is not None and value.any() for value in (actual, expected)))
    return relative_error(actual, expected)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def failure(call):
    try:
        call()
    except (TypeError, ValueError) as raised:
        return str(raised)
    return ""


class Narrow(nn.Module):
    """It returns a constant for zero rows."""

    def __init__(self, d_model, hidden=5):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(d_model, hidden), nn.Tanh(), nn.Linear(hidden, 3))

    def forward(self, rows, count):
        assert count.tolist() == [len(rows)]
        return self.net(rows) if len(rows) else rows.new_zeros(0, 3)


class Recomputed(Narrow):
    def forward(self, rows, count):
        return checkpoint(super().forward, rows, count, use_reentrant=False)


class Idle(nn.Linear):
    """It hands back zero rows, which autocast has not touched."""

    def __init__(self, d_model):
        super().__init__(d_model, d_model)

    def forward(self, rows, count):
        return super().forward(rows) if len(rows) else rows


class Nested(Narrow):
    def forward(self, inp, count):
        assert (inp["key"].dtype, inp["flag"].dtype) == (torch.int64, torch.bool)
        scaled = inp["x"] * (inp["key"] % 7)[:, None] * inp["flag"][:, None]
        return {"narrow": super().forward(inp["x"], count), "wide": [scaled.view(-1, 2, D // 2)]}


class FlatGate(fmoe.NaiveGate):
    def forward(self, x):
        ids, weights = super().forward(x)
        return ids.flatten(), weights[:, None]


class HotGate(fmoe.NaiveGate):
    """Every first choice is the last expert, which the second may repeat."""

    def forward(self, x):
        ids, weights = super().forward(x)
        return torch.stack([torch.full_like(ids[:, 0], self.tot_expert - 1), ids[:, 1]], 1), weights


class NestedGate(HotGate):
    def forward(self, inp):
        return super().forward(inp["x"])


class Leaning(fmoe.FasterGate):
    """Most tokens want the last expert."""

    def __init__(self, *args, **options):
        super().__init__(*args, policy_fn=shadow_policy.global_policy, **options)
        self.gate.register_forward_hook(lambda gate, x, z: z + 6 * (torch.arange(z.shape[1]) == z.shape[1] - 1).to(z))


class Naming(fmoe.FasterGate):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.shadow_mask = torch.arange(self.tot_expert) % 3 == 0


class HalfEmptyGate(fmoe.NaiveGate):
    """Second choices name no expert."""

    def forward(self, x):
        ids, weights = super().forward(x)
        return ids.index_fill(1, ids.new_ones(1), -1), weights


class Joined(fmoe.FMoE):
    """Its `experts` is one module, as a subclass gives it."""

    class Together(nn.ModuleList):
        def forward(self, rows, counts):
            return torch.cat(
                [
                    expert(*part)
                    for expert, *part in zip(self, rows.split(counts.tolist()), counts.split(1), strict=True)
                ]
            )

    def __init__(self, num_expert, **options):
        super().__init__(num_expert, D, **options)
        self.experts = self.Together(Narrow(D) for _ in range(num_expert))


def watched_on_one_rank(num_expert, **options):
    layer = mlp()(num_expert, **options)
    if dist.get_rank() == 1:
        layer.experts[0].register_forward_hook(lambda *args: None)
    return layer


class OwnForward(fmoe.FMoE):
    def forward(self, x):
        fmoe.ensure_comm(x, self.moe_group)
        ids, weights = self.gate(x)
        self.gate_hook(ids, weights, None)
        return (self.by_slot(x, ids).unflatten(0, ids.shape) * weights[..., None]).sum(1)

    def by_slot(self, x, ids):
        return _fmoe_general_global_forward(x, ids, self.expert_fn, self.num_expert, self.world_size)


class OwnExchange(OwnForward):
    def by_slot(self, x, ids):
        pos, sent, received, counts, total = prepare_forward(ids, self.num_expert, self.world_size)
        rows = MOEScatter.apply(x, pos // 2, sent, received, total, self.world_size)
        return MOEGather.apply(self.expert_fn(rows, counts), pos, sent, received, ids.numel(), self.world_size)


def softmax_weights(gate, x, ids):
    return gate.gate(x).gather(1, ids.clamp(min=0)).masked_fill(ids < 0, -torch.inf).softmax(1)


def top_weights(gate, x, ids):
    """A dropped route keeps its share."""
    return gate.gate(x).topk(2).values.softmax(1)


def switch_weights(gate, x, ids):
    return gate.gate(x).softmax(1).amax(1, keepdim=True)


def noisy_weights(gate, x, ids):
    return (x @ gate.w_gate).gather(1, ids).softmax(1)


def even_weights(gate, x, ids):
    return torch.full_like(ids, 0.5, dtype=x.dtype)


def mlp(**options):
    return partial(fmoe.FMoETransformerMLP, d_model=D, d_hidden=H, **options)


def custom(expert, kind=fmoe.FMoE, **options):
    return partial(kind, d_model=D, expert=expert, **options)


@dataclass
class Case:
    """`shadows` is whether some expert must be shadowed; `fused` whether the kernels must serve, None for either."""

    build: object
    weights: object = top_weights
    env: dict = field(default_factory=dict)
    tokens: tuple = (24, 0, 7, 13)
    each: int = EACH
    training: bool = True
    fused: bool | None = False
    shadows: bool = False
    masked: bool = False
    nested: bool = False
    autocast: bool = False
    constant_input: bool = False
    recomputed: bool = False

    @property
    def dtype(self):
        """float64 wherever neither the kernels nor autocast need less."""
        return torch.float64 if self.fused is False and not self.autocast else torch.float32


TIGHT, FULL = {"capacity": (0.5, 0.5)}, (24, 20, 7, 13)


def shadowing(build, env=None, **options):
    return Case(build, env=SHADOW | (env or {}), tokens=FULL, shadows=True, **options)


CASES = {
    "naive": Case(mlp(), fused=True, tokens=FULL),
    "a rank without tokens": Case(mlp(), fused=True),
    "no tokens at all": Case(mlp(), fused=True, tokens=(0, 0, 0, 0)),
    "one expert a rank": Case(mlp(), fused=True, each=1),
    "unfused": Case(mlp(activation=F.silu)),
    "noisy": Case(mlp(gate=fmoe.NoisyGate), noisy_weights, training=False, fused=True),
    "gshard": Case(mlp(gate=partial(fmoe.GShardGate, **TIGHT)), fused=True),
    "dc": Case(mlp(gate=partial(fmoe.DCGate, **TIGHT)), fused=True),
    "switch": Case(mlp(gate=partial(fmoe.SwitchGate, switch_eps=0, **TIGHT), top_k=1), switch_weights, fused=True),
    "swipe": Case(mlp(gate=fmoe.SwipeGate), softmax_weights, fused=True),
    "faster": Case(mlp(gate=fmoe.FasterGate), softmax_weights, NODES, fused=True),
    "zero": Case(mlp(gate=fmoe.ZeroGate), even_weights, fused=True),
    "flat ids": Case(mlp(gate=FlatGate), fused=True),
    "masks": Case(mlp(), masked=True, fused=True, tokens=FULL),
    "empty slots": Case(mlp(gate=HalfEmptyGate), fused=True),
    "kernels on some ranks": Case(watched_on_one_rank, env=STEPS, fused=None),
    "experts in one module": Case(Joined),
    "own experts": Case(custom(Narrow)),
    "idle ranks return constants": Case(custom(Narrow, gate=fmoe.ZeroGate), even_weights),
    "only experts have gradients": Case(custom(Narrow, gate=fmoe.ZeroGate), even_weights, constant_input=True),
    "nests": Case(custom(Nested, gate=NestedGate), nested=True),
    "autocast": Case(mlp(), autocast=True, fused=True),
    "autocast with idle ranks": Case(custom(Idle, gate=fmoe.ZeroGate), even_weights, autocast=True),
    "own forward": Case(custom(Narrow, OwnForward, gate=partial(fmoe.GShardGate, **TIGHT))),
    "own forward with idle ranks": Case(custom(Narrow, OwnForward, gate=fmoe.ZeroGate), even_weights),
    "own exchange": Case(custom(partial(transformer._Expert, 1, d_hidden=H, activation=F.silu), OwnExchange)),
    "schedule": Case(mlp(), env=STEPS, fused=True),
    "schedule in pairs": Case(mlp(), env=PAIRS, fused=True, tokens=FULL),
    "schedule with own experts": Case(custom(Nested, gate=NestedGate), env=STEPS, nested=True),
    "shadows": shadowing(mlp(gate=HotGate), PAIRS, fused=True),
    "shadows with masks": shadowing(mlp(gate=HotGate), fused=True, masked=True),
    "shadows under autocast": shadowing(mlp(gate=HotGate), fused=True, autocast=True),
    "shadows recomputed": shadowing(mlp(gate=HotGate), STEPS, fused=True, recomputed=True),
    "shadows of own experts": shadowing(custom(Recomputed, gate=HotGate), STEPS),
    "shadows with nests": shadowing(custom(Nested, gate=NestedGate), nested=True),
    "shadows that do not pay": Case(
        mlp(gate=HotGate), env=SHADOW | {"FMOE_FASTER_GLBPLC_NETBW": "1e3"}, tokens=FULL, fused=True
    ),
    "shadows of the gate's policy": shadowing(mlp(gate=Leaning), STEPS | NODES, weights=softmax_weights, fused=True),
    "shadows that a rank does not use": Case(
        custom(Narrow, gate=Naming), softmax_weights, SHADOW | NODES, shadows=True
    ),
}


def batch(case, rank):
    x = drawn(1000 + rank, case.tokens[rank], D) + drawn(999, D)  # all lean to the same experts
    keys = torch.arange(len(x), device=x.device)
    return {"x": x.to(case.dtype), "key": (keys - 3) * (2**56 + 1), "flag": keys % 5 > 0, "mask": keys % 3}


def joined(y):
    return torch.cat([y["narrow"], y["wide"][0].flatten(1)], 1) if isinstance(y, dict) else y


def dense(layer, inp, ids, weights):
    count = torch.tensor([len(ids)])
    outputs = (joined(expert(inp, count)) for expert in layer.experts)
    return sum((weights * (ids == e)).sum(1, keepdim=True) * output for e, output in enumerate(outputs))


def compare(case):
    """Only the ids are taken from the ranks; the gates' own tests hold those to their references."""
    rank, size, seen = dist.get_rank(), dist.get_world_size(), []
    with mock.patch.dict(os.environ, case.env):
        layer = case.build(case.each, world_size=size, gate_hook=lambda ids, *_: seen.append(ids))
        seeded(layer, rank * case.each).to(case.dtype).train(case.training)
        own = batch(case, rank)
        x = own["x"].requires_grad_(not case.constant_input)
        if case.masked:
            layer.mask, layer.mask_dict = own["mask"], {1: 0.5}
        with (
            mock.patch.object(transformer, "fused_moe", wraps=transformer.fused_moe) as kernels,
            torch.autocast(x.device.type, torch.bfloat16, enabled=case.autocast),
        ):
            y = joined(
                checkpoint(layer, x, use_reentrant=False) if case.recomputed else layer(own if case.nested else x)
            )
            calls, shadowed = kernels.call_count, layer.shadowed
            with torch.inference_mode():
                again = joined(layer(own if case.nested else x)) if case.shadows else y
    dy = drawn(7, sum(case.tokens[:size]), y.shape[1])
    mine = slice(sum(case.tokens[:rank]), sum(case.tokens[: rank + 1]))
    y.backward(dy[mine].to(y.dtype))
    for parameter in layer.gate.parameters():
        if parameter.grad is not None:
            dist.all_reduce(parameter.grad)

    whole = seeded(case.build(case.each * size)).double()
    batches = [batch(case, source) for source in range(size)]
    inp = {key: torch.cat([part[key] for part in batches]) for key in own}
    x64 = inp["x"] = inp["x"].double().requires_grad_()
    ids = torch.cat(everyones(seen[0].view(-1, layer.top_k).cpu())).to(x.device)
    weights = case.weights(whole.gate, x64, ids)
    expected = dense(whole, inp if case.nested else x64, ids, weights)
    if case.masked:
        expected = torch.where(inp["mask"][:, None] == 0, expected, 0.5 * (inp["mask"][:, None] == 1))
    expected.backward(dy.double())
    errors = {"y": error(y, expected[mine]), "dx": 0 if case.constant_input else error(x.grad, x64.grad[mine])}
    errors["inference"] = error(again, expected[mine])
    twin = nn.ModuleDict({"experts": nn.ModuleList(list(whole.experts)[rank * case.each :]), "gate": whole.gate})
    errors |= {name: error(value.grad, twin.get_parameter(name).grad) for name, value in layer.named_parameters()}
    return {
        "errors": errors,
        "dtype": y.dtype,
        "kernels": calls,
        "shadowed": shadowed,
        "named": layer.gate.shadowed.nonzero()[:, 0].tolist() if isinstance(layer.gate, fmoe.FasterGate) else None,
    }


class Model(nn.Module):
    def __init__(self, num_expert, **options):
        super().__init__()
        self.moe = fmoe.FMoETransformerMLP(num_expert, D, H, **options)
        self.before, self.rare, self.unused = nn.Linear(D, D), nn.Linear(D, D), nn.Linear(D, D)
        self.register_buffer("origin", torch.tensor(dist.get_rank()))
        for expert in self.moe.experts:
            expert.register_buffer("origin", torch.tensor(dist.get_rank()))

    def forward(self, x, number):
        y = self.moe(self.before(x))
        return (self.rare(y) if number == 0 else y).square().mean()

    def start(self, first=0):
        seeded(self.moe, first)
        for seed, module in enumerate((self.before, self.rare, self.unused), 50):
            fill(module, seed)
        return self.to(rank_device(), torch.float64)


# The groups that share out the experts, that hold copies of them, and that hold one batch.
LAYOUTS = {
    "experts over all": ("all", None, None),
    "copies of all experts": (None, "all", None),
    "experts and copies": ("near", "far", None),
    "slices within the experts' ranks": ("all", None, "near"),
    "experts over slices": ("near", "far", "near"),
    "copies over slices": ("far", "near", "near"),
    "slices of whole layers": (None, "all", "near"),
}


def train(groups, layout, micro_batches=1, **options):
    rank, size = dist.get_rank(), dist.get_world_size()
    moe, copies, slices = map(groups.get, layout)
    width, sliced = (1 if group is None else group.size() for group in (moe, slices))
    first, tag = 0 if moe is None else moe.rank() * EACH, "none" if copies is None else "copies"
    model = Model(EACH, world_size=width, moe_group=moe, slice_group=slices, expert_dp_comm=tag).start(first)
    for parameter in model.parameters():
        holders = {"none": None, "copies": copies}.get(getattr(parameter, "dp_comm", "dp"), groups["all"])
        parameter.data += 0 if holders is None else holders.rank()  # for the first rank's values to replace
    model.moe.requires_grad_(False)
    fmoe.DistributedGroupedDataParallel(model, need_sync=False)
    wrapped = fmoe.DistributedGroupedDataParallel(model, copies_group=copies)
    model.float().double().moe.requires_grad_()  # the scaling must outlast a cast and a thaw
    whole, num_batches = Model(EACH * width).start(), size // sliced
    for step in range(micro_batches):
        batches = drawn(step, num_batches, 12, D).double()
        wrapped(batches[rank // sliced], number=rank // sliced).backward()
        wrapped.allreduce_params(**options)
        total = sum(whole(x, number) for number, x in enumerate(batches))
        (total if options.get("no_scale") else total / num_batches).backward()
    whole.moe.experts = nn.ModuleList(list(whole.moe.experts)[first:])
    return {
        "errors": {name: error(value.grad, whole.get_parameter(name).grad) for name, value in model.named_parameters()},
        "missing": [name for name, value in model.named_parameters() if value.grad is None],
        "origins": (model.origin.item(), model.moe.experts[0].origin.item()),
        "first copy": rank if copies is None else dist.get_global_rank(copies, 0),
    }


def in_fp32(rank):
    """Four ranks' bf16 sum would lose the small terms."""
    model = nn.Linear(1, 1, bias=False).to(rank_device(), torch.bfloat16)
    wrapped = fmoe.DistributedGroupedDataParallel(model)
    model.weight.grad = torch.full_like(model.weight, 256 if rank == 0 else 0.75)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        wrapped.allreduce_gradients(no_scale=True, fp32_allreduce=True)
    return reduce.call_args.args[0].dtype, model.weight.grad.item()


def warnings_of(call):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
    return " ".join(str(warning.message) for warning in caught)


def unlike_experts(rank, size):
    """One rank's expert is changed, and none may shadow."""
    changes = {
        "nothing": lambda expert: None,
        "hook": lambda expert: expert.register_forward_hook(lambda *args: None),
        "buffer": lambda expert: expert.register_buffer("seen", torch.zeros(1)),
        "activation": lambda expert: setattr(expert, "activation", torch.tanh),
        "frozen": lambda expert: expert.requires_grad_(False),
    }
    found, x = {}, drawn(rank, 24, D)
    for name, change in changes.items():
        with mock.patch.dict(os.environ, SHADOW):
            layer = mlp(gate=HotGate, activation=F.silu)(EACH, world_size=size).to(x.device)
        for expert in layer.experts if rank == size - 1 else []:
            change(expert)
        found[name] = warnings_of(partial(layer, x)), layer.shadowed
    return found


def policies(rank, size):
    counts = torch.tensor([0, 500] + [0] * (EACH * size - 2))
    fmoe.ensure_comm(counts, None)
    found = {}
    for name, env in (("off", {}), ("on", SHADOW), ("huge", SHADOW | {"FMOE_FASTER_GLBPLC_NETBW": "1e3"})):
        with mock.patch.dict(os.environ, env):
            mask = shadow_policy.get_shadow_policy(1024)(counts, None, EACH, size, rank_device())
        found[name] = mask.nonzero()[:, 0].tolist()
    return found


def faults(rank, size):
    x, last = drawn(0, 4, D), rank == size - 1

    def call(each=EACH, env=None, **options):
        with mock.patch.dict(os.environ, env if env and last else {}):
            return failure(lambda: mlp()(each, **{"world_size": size} | options).to(x.device)(x))

    def wrapped_experts(tag):
        layer = custom(Narrow)(EACH, world_size=size).to(x.device)
        if tag:
            layer.mark_parallel_comm(tag)
        weight = nn.init.constant_(next(layer.experts.parameters()), dist.get_rank())
        fmoe.DistributedGroupedDataParallel(layer)
        return "kept apart" if (weight == dist.get_rank()).all() else "made equal"

    return {
        "schedule": call(env=STEPS),
        "shadow": call(env=SHADOW),
        "experts": call(EACH + last),
        "top_k": call(top_k=2 + last),
        "size": call(world_size=3),
        "group": failure(lambda: fmoe.DistributedGroupedDataParallel(nn.Identity(), dp_group=3)),
        "mistagged": failure(lambda: wrapped_experts("dp")),
        "untagged": wrapped_experts(None),
    }


def gates_in_groups(rank, groups):
    """Collective gates find the layer's group, though another layer has run since."""
    x, options = drawn(rank % 2, 12, D), {"world_size": 2, "moe_group": groups["near"]}
    with mock.patch.dict(os.environ, NODES):
        layers = [mlp(gate=gate)(EACH, **options) for gate in (fmoe.SwipeGate, fmoe.DCGate, fmoe.FasterGate)]
    everyone = seeded(mlp()(EACH, world_size=dist.get_world_size()), rank * EACH)
    outputs = []
    for layer in layers:
        everyone(x)
        outputs.append(seeded(layer, rank % 2 * EACH).train(layer is layers[0])(x).detach())
    return torch.stack(outputs), layers[2].gate.node_rank


def all_cases():
    rank, size = dist.get_rank(), dist.get_world_size()
    near = [dist.new_group([first, first + 1]) for first in range(0, size, 2)][rank // 2]
    far = [dist.new_group(list(range(first, size, 2))) for first in range(2)][rank % 2]
    groups = {"all": dist.group.WORLD, "near": near, "far": far}
    found = {"faults": faults(rank, size)}  # the group must survive them
    found |= {name: compare(case) for name, case in CASES.items()}
    found |= {name: train(groups, layout) for name, layout in LAYOUTS.items()}
    found["twice"] = train(groups, LAYOUTS["slices within the experts' ranks"], 2, reduce_after=True)
    found["sum"] = train(groups, LAYOUTS["experts and copies"], no_scale=True)
    found |= {"fp32": in_fp32(rank), "unlike": unlike_experts(rank, size), "policies": policies(rank, size)}
    return found | {"groups": gates_in_groups(rank, groups)}


@pytest.fixture(scope="module", params=[2, 4], ids="{}_ranks".format)
def world(request):
    return launch(all_cases, request.param, timeout=400 if torch.cuda.is_available() else 90)


def too_large(errors, dtype):
    return {name: value for name, value in errors.items() if not value <= TOLERANCE[dtype]}


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_those_of_one_process(world, name):
    case = CASES[name]
    dtype = torch.bfloat16 if case.autocast else case.dtype
    for found in (found[name] for found in world):
        assert too_large(found["errors"], dtype) == {}
        assert case.fused in (None, found["kernels"] > 0)
        assert (bool(found["shadowed"]), found["dtype"]) == (case.shadows, dtype)


def test_the_schedule_computes_in_steps(world):
    for found in world:
        steps = [found[name]["kernels"] for name in ("naive", "schedule", "schedule in pairs")]
        assert steps == [1, len(world), len(world) // 2]


def test_the_busy_expert_and_the_gates_choice_are_shadowed(world):
    for found in world:
        assert EACH * len(world) - 1 in found["shadows"]["shadowed"]
        assert found["shadows"]["shadowed"] == world[0]["shadows"]["shadowed"]
        assert found["shadows of the gate's policy"]["shadowed"] == found["shadows of the gate's policy"]["named"]
        assert found["shadows that a rank does not use"]["shadowed"] == list(range(0, EACH * len(world), 3))
        assert found["policies"] == {"off": [], "on": [1], "huge": []}


@pytest.mark.parametrize("change", ["hook", "buffer", "activation", "frozen"])
def test_experts_that_differ_are_not_shadowed(world, change):
    for found in (found["unlike"] for found in world):
        assert "is ignored" not in found["nothing"][0]
        assert found["nothing"][1]
        assert "FMOE_FASTER_SHADOW_ENABLE is ignored" in found[change][0]
        assert found[change][1] == []


@pytest.mark.parametrize("name", [*LAYOUTS, "twice", "sum"])
def test_the_wrapper_gives_the_gradients_of_the_global_loss(world, name):
    for found in (found[name] for found in world):
        assert too_large(found["errors"], torch.float64) == {}
        assert found["missing"] == ["unused.weight", "unused.bias"]
        assert found["origins"] == (0, found["first copy"])


def test_the_wrapper_adds_in_fp32(world):
    assert {found["fp32"] for found in world} == {(torch.float32, {2: 256, 4: 258}[len(world)])}


def test_gates_use_the_layers_group(world):
    for rank, (outputs, node) in enumerate(found["groups"] for found in world):
        assert torch.equal(outputs, world[rank % 2]["groups"][0])
        assert node == rank % 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("schedule", "must agree on the ranks in a step (FMOE_FASTER_SCHEDULE_ENABLE"),
        ("shadow", "must agree on FMOE_FASTER_SHADOW_ENABLE"),
        ("experts", "must agree on num_expert, but rank 0 has 2"),
        ("top_k", "top_k"),
        ("size", "world_size=3 but the group has"),
        ("group", "must be a process group that holds this rank, got 3"),
        ("mistagged", "'dp' would make different experts of a layer equal"),
        ("untagged", "kept apart"),
    ],
)
def test_every_rank_hears_of_a_fault(world, fault, message):
    assert all(message in found["faults"][fault] for found in world)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("SCHEDULE_ENABLE", "yes", "must be one of '1', 'ON', '0', 'OFF', got 'yes'"),
        ("SHADOW_ENABLE", "2", "must be one of"),
        ("GROUP_SIZE", "4", "must divide world_size=6, got 4"),
        ("GROUP_SIZE", "0", "must be at least 1, got 0"),
        ("GROUP_SIZE", "1.5", "must be a number such as 3, got '1.5'"),
        ("GLBPLC_NETBW", "50GB", "must be a number such as"),
        ("GLBPLC_GPUTP", "nan", "must be in"),
        ("GLBPLC_ALPHA", "0", "must be in"),
        ("GLBPLC_DMODEL", "-8", "must be in"),
    ],
)
def test_a_bad_variable_is_named_when_the_layer_is_built(name, value, message):
    with mock.patch.dict(os.environ, SHADOW | {"FMOE_FASTER_SCHEDULE_ENABLE": "1"}):
        mlp()(EACH, world_size=6)
        os.environ[f"FMOE_FASTER_{name}"] = value
        with pytest.raises(ValueError, match=f"FMOE_FASTER_{name} {message}"):
            mlp()(EACH, world_size=6)


@pytest.mark.parametrize(("name", "value"), [("ALPHA", "1000"), ("DMODEL", "16000")])
def test_a_larger_expert_is_not_worth_its_shadow(name, value, monkeypatch):
    sent = torch.tensor([[[100], [0]], [[100], [0]]])
    assert shadow_policy.global_policy(sent, None, 1, 2, D, True).tolist() == [True, False]
    monkeypatch.setenv(f"FMOE_FASTER_GLBPLC_{name}", value)
    assert not shadow_policy.global_policy(sent, None, 1, 2, D, True).any()


def test_scatter_and_gather_on_one_rank(device):
    x, ids = torch.randn(3, D).to(device), torch.tensor([[1, -1], [0, 1], [-1, 0]], device=device)
    pos, sent, received, _, total = prepare_forward(ids, 2, 1)
    rows = MOEScatter.apply(x, pos // 2, sent, received, total, 1)
    assert torch.equal(rows, x[[1, 2, 0, 1]])
    assert torch.equal(
        MOEGather.apply(rows, pos, sent, received, 6, 1).view(3, 2, D), x[:, None] * (ids >= 0)[..., None]
    )
    with pytest.raises(ValueError, match="receive 4, but pos has 4 and the experts' buffer 3"):
        MOEGather.apply(rows[1:], pos, sent, received, 6, 1)
    with pytest.raises(ValueError, match="n entries for each of 3 ranks, got 2 and 2"):
        MOEScatter.apply(x, pos // 2, sent, received, total, 3)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"auto_allreduce": True}, ValueError, "call allreduce_params"),
        ({"device_ids": [0]}, TypeError, r"<tag>_group, got \['device_ids'\]"),
        ({}, RuntimeError, "initialised"),
    ],
)
def test_the_wrapper_refuses_what_it_cannot_do(options, kind, message):
    with pytest.raises(kind, match=message):
        fmoe.distributed.DistributedGroupedDataParallel(nn.Identity(), **options)
