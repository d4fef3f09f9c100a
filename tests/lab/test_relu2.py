"""The fused dense layer gives what the plain one gives in float64."""

import pytest
import torch
from oracle import TOLERANCE, relative_error

from moelab.lab.config import Config
from moelab.lab.train.model import Block
from moelab.lab.train.relu2 import Relu2FeedForward
from moelab.layers.experts import FeedForward


def check(layer, tokens, dtype, device, compiled=False):
    hidden_dim, dim = layer.up.weight.shape
    plain = FeedForward(dim, hidden_dim, activation="relu2").to(device, torch.float64)
    plain.load_state_dict(layer.to(device, dtype).state_dict())
    (x, dy), found = torch.randn(2, 1, tokens, dim, device=device, dtype=dtype), []
    for module, given in ((torch.compile(layer, fullgraph=True, disable=not compiled), x), (plain, x.double())):
        y = module(given.requires_grad_())
        found.append([y, *torch.autograd.grad(y, [given, *module.parameters()], dy.to(y.dtype))])
    assert all(relative_error(*pair) < TOLERANCE[dtype] for pair in zip(*found, strict=True))


@pytest.mark.parametrize("family", ["hopper", "portable", "fp32"])
@pytest.mark.parametrize(("tokens", "dim", "hidden_dim"), [(259, 80, 272), (1, 16, 16), (131, 17, 135)])
@pytest.mark.usefixtures("poisoned")
def test_every_tile(family, tokens, dim, hidden_dim, force_tiles, device):
    force_tiles(family, 128)
    check(
        Relu2FeedForward(dim, hidden_dim, "triton"), tokens, torch.float32 if family == "fp32" else torch.half, device
    )


def test_rows_that_start_at_an_odd_address(force_tiles, device):
    force_tiles("hopper", 128)
    layer = Relu2FeedForward(16, 32, "triton").to(device, torch.half)
    x = torch.randn(1 + 5 * 16, device=device, dtype=torch.half)[1:].view(5, 16)
    assert torch.equal(layer(x), layer(x.clone()))


def test_the_twin(device):
    check(Relu2FeedForward(17, 35, "reference"), 21, torch.float64, device)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.usefixtures("poisoned")
def test_more_tiles_than_programs(compiled, device):
    check(Relu2FeedForward(512, 2048, "triton"), 20_000, torch.bfloat16, device, compiled)


def test_a_nan_reaches_its_token_alone(backend, device):
    x = torch.randn(3, 16, device=device)
    x[1, 0] = torch.nan
    assert Relu2FeedForward(16, 32, backend).to(device)(x).isnan().any(1).tolist() == [False, True, False]


def test_a_dense_block_takes_it_and_follows_autocast(device):
    layer = Block(Config(dense=True, activation="relu2", init="uniform"), 0).feed_forward.to(device)
    assert isinstance(layer, Relu2FeedForward)
    x = torch.randn(5, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert relative_error(y, FeedForward.forward(layer, x)) < TOLERANCE[torch.bfloat16]
    y.sum().backward()
    assert all(weight.grad.dtype == torch.float32 and weight.grad.any() for weight in layer.parameters())
