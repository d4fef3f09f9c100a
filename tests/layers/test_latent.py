"""LatentMoE: routed experts in a narrower projection."""

import math

import pytest
import torch
from oracle import TOLERANCE, relative_error
from torch import nn

import moelab


@pytest.mark.xdist_group("transformers")
def test_it_equals_nemotron_3s_layer(device):
    modeling = pytest.importorskip("transformers.models.nemotron_h.modeling_nemotron_h")
    widths = {"moe_latent_size": 16, "moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 96}
    config = modeling.NemotronHConfig(hidden_size=32, n_routed_experts=8, num_experts_per_tok=2, **widths)
    theirs = modeling.NemotronHMoE(config).to(device)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.2)
    ours = moelab.MoE(32, 48, 8, score="sigmoid", activation="relu2", shared_experts=2, latent_dim=16).to(device)
    names = {
        "gate.score.weight": "gate.weight",
        "to_latent.weight": "fc1_latent_proj.weight",
        "experts.w1": "experts.up_proj",
        "experts.w2": "experts.down_proj",
        "from_latent.weight": "fc2_latent_proj.weight",
        "shared.up.weight": "shared_experts.up_proj.weight",
        "shared.down.weight": "shared_experts.down_proj.weight",
    }
    assert set(names) == set(dict(ours.named_parameters()))
    ours.load_state_dict({name: theirs.get_parameter(other) for name, other in names.items()}, strict=False)
    x = torch.randn(2, 12, 32, device=device, requires_grad=True)

    def results(y, layer, names):
        return y, torch.autograd.grad(y.square().mean(), [x, *map(layer.get_parameter, names)])

    expected = results(theirs(x), theirs, names.values())
    torch.testing.assert_close(results(ours(x).output, ours, names), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("gate", ["topk", "longcat"])
def test_padding_gets_zero_and_its_nan_reaches_no_gradient(device, gate, dtype):
    layer = moelab.MoE(32, 48, 16, gate, 2, bias=True, latent_dim=16).to(device, dtype)
    x, mask = torch.randn(24, 32, device=device, dtype=dtype), torch.arange(24, device=device) % 3 > 0
    padded, bare = layer(x.masked_fill(~mask[:, None], math.nan), mask).output, layer(x[mask]).output
    assert not padded[~mask].any()
    found = [[y, *torch.autograd.grad(y.square().sum(), [*layer.parameters()])] for y in (padded[mask], bare)]
    assert all(relative_error(*pair) < TOLERANCE[dtype] for pair in zip(*found, strict=True))
    if (device.type, dtype) != ("cuda", torch.float32):  # there sums over more rows round differently
        torch.testing.assert_close(*found)


def test_it_compiles_whole_under_autocast_and_quantises(device):
    layer, x = moelab.MoE(64, 32, 4, latent_dim=32).to(device), torch.randn(2, 12, 64, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        eager, compiled = layer(x).output, torch.compile(layer, fullgraph=True, backend="aot_eager")(x).output
    torch.testing.assert_close(compiled, eager)
    exact = layer(x).output
    assert 0 < (moelab.quantize(layer)(x).output - exact).norm() < 0.05 * exact.norm()


@pytest.mark.parametrize(("latent_dim", "error"), [(0, ValueError), (0.5, TypeError)])
def test_a_bad_width_is_named(latent_dim, error):
    with pytest.raises(error, match="latent_dim"):
        moelab.MoE(8, 8, 4, latent_dim=latent_dim)
