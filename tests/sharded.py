"""A small model trained on one global batch, by one process or by ranks that share it out."""

from dataclasses import dataclass, field, replace
from unittest import mock

import torch
import torch.distributed as dist
from oracle import relative_error
from presets import accepted
from processes import rank_device
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_flatten_with_path, tree_map_only
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import parallel

D, E, SEQUENCES, LENGTH = 16, 8, 12, 5
# The kernels take no float64.
DTYPE, TOLERANCE = (torch.float32, 1e-4) if torch.cuda.is_available() else (torch.float64, 1e-9)
WORLDS = {"2": (2,), "4": (4,), "2x2": (2, 2)}
SHARES = {
    "even": {2: [6, 6], 4: [3, 3, 3, 3]},
    "unequal": {2: [11, 1], 4: [1, 6, 2, 3]},
    "one_sends_nothing": {2: [0, 12], 4: [7, 0, 1, 4]},
}


@dataclass(frozen=True)
class Case:
    """`sharding` holds options of `shard_experts`. The gate never chooses the experts from `idle_from` on."""

    gate: str = "deepseek_v3"
    layer: dict = field(default_factory=dict)
    sharding: dict = field(default_factory=dict)
    shares: str = "unequal"
    wrap: str = "ddp"
    placement: object = None
    replay: bool = False
    masked: bool = False
    idle_from: int = E
    reentrant: bool | None = None
    micro_batches: int = 1
    steps: int = 2
    optimizer: str = "SGD"


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        options = accepted(case.gate, top_k=2, jitter=0.0, z_weight=0.01) | case.layer
        self.first, self.last, self.reentrant = nn.Linear(D, D), nn.Linear(D, 4), case.reentrant
        self.layers = nn.ModuleList(moelab.MoE(D, 8, E, case.gate, **options) for _ in range(2))

    def forward(self, x, mask=None, token_ids=None, replays=(None, None)):
        x, aux_loss, routings = self.first(x), 0, []
        for layer, replay in zip(self.layers, replays, strict=True):

            def run(x, layer=layer, replay=replay):
                y, loss, routing = layer(x, mask, token_ids=token_ids, replay=replay)
                routings.append(routing)
                return y, loss

            y, loss = run(x) if self.reentrant is None else checkpoint(run, x, use_reentrant=self.reentrant)
            x, aux_loss = x + y, aux_loss + loss
        return self.last(x), aux_loss, routings[:]


def build(case, seed=0):
    torch.manual_seed(seed)
    model = Model(case)
    for layer in model.layers:
        for parameter in layer.gate.parameters():
            nn.init.normal_(parameter, std=0.5)
        layer.gate.balance_bias[case.idle_from : E] = -100
    return model.to(rank_device(), DTYPE)


def mesh_of(shape):
    return init_device_mesh(rank_device().type, shape, mesh_dim_names=("dp", "ep")[-len(shape) :])


def spread(model, case, mesh):
    """`model` sharded, in the wrapper that averages its other gradients."""
    parallel.shard_experts(model, mesh, **case.sharding)
    if case.placement is not None:
        for layer in model.layers:
            parallel.apply_placement(layer, case.placement(mesh.shape[-1]))
    return (
        parallel.fully_shard(model, model.layers) if case.wrap == "fsdp" else nn.parallel.DistributedDataParallel(model)
    )


def optimizer_of(model, case):
    groups = parallel.parameter_groups(model.parameters())
    options = {"SGD": {"lr": 0.5, "momentum": 0.9}, "AdamW": {"lr": 0.01, "eps": 1e-3}}[case.optimizer]
    return getattr(torch.optim, case.optimizer)(groups, foreach=True, **options)


def whole(tensor):
    """A copy of any tensor's values, however it is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().clone()
    mesh, local = tensor.device_mesh, tensor.detach().to_local()
    places = torch.arange(tensor.numel(), device=local.device).view(tensor.shape)
    places = distribute_tensor(places, mesh, tensor.placements, src_data_rank=None).to_local()
    values = local.new_zeros(tensor.numel()).index_put_((places,), local)
    for group in mesh.get_all_groups():
        dist.all_reduce(values, group=group)
    return values.view(tensor.shape)


def train(wrapped, optimizer, case, steps, replays=None):
    """What each step gave. Values of tokens are in `own`, and those that all ranks must share in `common`."""
    model, found = getattr(wrapped, "module", wrapped), []
    clip = parallel.clip_grad_norm_ if dist.is_initialized() else nn.utils.clip_grad_norm_
    for step in steps:
        optimizer.zero_grad()
        for number in range(case.micro_batches):
            own, losses = _micro_batch(wrapped, case, 10 * step + number, replays and replays[step]["own"]["routes"])
        grads = {name: whole(weight.grad) for name, weight in model.named_parameters()}
        norm = clip(model.parameters(), 0.05)
        optimizer.step()
        counted = [layer.gate.pending_demand.clone() for layer in model.layers]
        for counts in counted if dist.is_initialized() else []:
            dist.all_reduce(counts)
        moelab.update_gates(model)
        state = {name: whole(value) for name, value in model.state_dict().items()}
        common = {"losses": losses, "grads": grads, "norm": norm, "counted": counted, "state": state}
        found.append(tree_map_only(torch.Tensor, lambda value: value.detach().cpu(), {"own": own, "common": common}))
    return found


def _noise(like):
    return like.detach().mul(3).cos().abs()


def _micro_batch(wrapped, case, seed, routes):
    random, device = torch.Generator().manual_seed(seed), rank_device()
    x = torch.randn(SEQUENCES, LENGTH, D, generator=random, dtype=DTYPE)
    mask, ids = torch.rand(SEQUENCES, LENGTH, generator=random) < 0.7, torch.arange(x[..., 0].numel()).view(x.shape[:2])
    size, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)

    def own(batch):
        return (batch if size == 1 else batch.split(SHARES[case.shares][size])[rank]).to(device)

    def replayed(served, chosen):
        served, chosen = (own(part.unflatten(0, (SEQUENCES, LENGTH))).flatten(0, 1) for part in (served, chosen))
        return moelab.Routing(served, None, None, None, {}, chosen=chosen)

    x = own(x).requires_grad_()
    replays = [replayed(*layer) for layer in routes] if routes and case.replay else [None, None]
    # Noise that follows the token, on whichever rank it is.
    with mock.patch.multiple(torch, randn_like=_noise, rand_like=_noise):
        y, aux_loss, routings = wrapped(x, own(mask) if case.masked else None, own(ids), replays)
        (y.square().sum() * size / (SEQUENCES * LENGTH) + aux_loss).backward()
    routes = [(routing.experts, routing.chosen) for routing in routings]
    return {"y": y, "dx": x.grad / size, "routes": routes}, [dict(routing.losses) for routing in routings]


def alone(case, replays=None):
    """One process's steps. With `replay` it serves its own choices again, as the ranks will."""
    if case.replay and replays is None:
        replays = alone(replace(case, replay=False))
    model = build(case)
    return train(model, optimizer_of(model, case), case, range(case.steps), replays)


def together(case, mesh, replays=None):
    wrapped = spread(build(case), case, mesh)
    return train(wrapped, optimizer_of(wrapped, case), case, range(case.steps), replays)


def assert_near(actual, expected, tolerance=TOLERANCE):
    (actual, layout), (expected, wanted) = tree_flatten_with_path(actual), tree_flatten_with_path(expected)
    assert layout == wanted
    for (path, value), (_, target) in zip(actual, expected, strict=True):
        if target.is_floating_point():
            bound = max(tolerance, 1e-6) if target.dtype == torch.float32 else tolerance  # a gate's state is fp32
            assert relative_error(value, target.double()) <= bound, path
        else:
            assert torch.equal(value, target), path


def assert_as_one_process(ranks, expected):
    """`ranks` holds each one's steps."""
    for steps, wanted in zip(zip(*ranks, strict=True), expected, strict=True):
        joined = torch.utils._pytree.tree_map(lambda *parts: torch.cat(parts), *(step["own"] for step in steps))
        assert_near(joined, wanted["own"])
        assert_near(steps[0]["common"], wanted["common"])
        for step in steps[1:]:
            torch.testing.assert_close(step["common"], steps[0]["common"], rtol=0, atol=0)
