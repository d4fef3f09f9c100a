"""torch's tools for training over ranks."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from processes import launch, rank_device
from torch import nn
from torch.distributed.fsdp import fully_shard

import moelab
from moelab import parallel


def overflow_in_one_ranks_experts(wrapper, fused):
    device = rank_device()
    mesh = dist.init_device_mesh(device.type, (1, 2))
    layer = parallel.shard_experts(moelab.MoE(8, 8, 4).to(device), mesh)
    model = nn.parallel.DistributedDataParallel(layer) if wrapper == "ddp" else parallel.fully_shard(layer)
    optimizer = torch.optim.AdamW(parallel.parameter_groups(model.parameters()), fused=fused)
    scaler, history = torch.amp.GradScaler(device.type, init_scale=4), []
    for overflows in (False, True, False):
        before = [getattr(p, "_local_tensor", p).detach().clone() for p in model.parameters()]
        with torch.autocast(device.type, torch.float16):
            loss = model(torch.randn(16, 8, device=device)).output.float().square().mean()
        scaler.scale(loss).backward()
        if overflows and dist.get_rank() == 1:
            layer.experts.w1.grad.to_local()[0, 0, 0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        after = [getattr(p, "_local_tensor", p) for p in model.parameters()]
        history.append((set(map(torch.equal, before, after)), scaler.get_scale()))
    return history


@pytest.mark.parametrize(("wrapper", "fused"), [("ddp", False), ("ddp", True), ("fsdp", False)])
def test_all_ranks_skip_an_overflow_together(wrapper, fused):
    assert launch(overflow_in_one_ranks_experts, 2, wrapper, fused) == [[({False}, 4), ({True}, 2), ({False}, 2)]] * 2


def add_in_place(sharded):
    device = rank_device()
    layers = nn.ModuleList(moelab.MoE(8, 8, 4, "deepseek_v3", 2) for _ in range(2)).to(device)
    whole, x = copy.deepcopy(layers), torch.randn(2, 5, 8, device=device)
    mesh = dist.init_device_mesh(device.type, (1, 2) if sharded else (2,))
    for layer in layers:
        if sharded:
            parallel.fully_shard(parallel.shard_experts(layer, mesh), reshard_after_forward=True)
        else:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)

    def gradient(model):
        hidden = start = x.clone().requires_grad_()
        for layer in model:
            y = layer(hidden).output
            y += hidden
            hidden = y
        hidden.square().sum().backward()
        return start.grad

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return gradient(layers), gradient(whole), [str(each.message) for each in caught if "view" in str(each.message)]


@pytest.mark.parametrize("sharded", [False, True])
def test_the_output_may_change_in_place_under_fsdp(sharded):
    for actual, expected, warned in launch(add_in_place, 2, sharded):
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
        assert not warned
