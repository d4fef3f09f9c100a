from copy import deepcopy

import pytest
import torch
import torch.distributed as dist
from processes import launch, rank_device
from torch import nn
from torch.distributed.fsdp import fully_shard

import moelab
from moelab.optim import Muon, orthogonalize, parameter_groups


def by_svd(matrix):
    """The iteration acts on each singular value alone."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def skip_interpreted(dtype, backend, device):
    if (dtype, backend, device.type) == (torch.bfloat16, "triton", "cpu"):
        pytest.skip("Triton's interpreter has no bfloat16")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("shape", [(32, 96), (96, 32), (64, 64), (67, 131), (1, 5)])
def test_each_matrix_is_orthogonalised_whatever_its_scale(shape, dtype, tolerance, backend, device, poisoned):
    skip_interpreted(dtype, backend, device)
    scales = torch.tensor([1e-12, 1e-7, 1, 1e4, 0, torch.nan], device=device)
    matrices = torch.randn(6, *shape, device=device) * scales[:, None, None]
    found = orthogonalize(matrices.to(dtype), backend)
    for matrix, update in zip(matrices[:4], found, strict=False):
        assert (update - by_svd(matrix)).norm() < tolerance * update.norm()
    assert not found[4].any()
    assert found[5].isnan().all()


@pytest.mark.parametrize("enough", [0, 2**30])
@pytest.mark.parametrize("shape", [(144, 208), (301, 259)])
def test_every_tile_of_the_symmetric_products_is_written(shape, enough, device, monkeypatch, poisoned):
    monkeypatch.setattr(pytest.importorskip("moelab.kernels.triton.muon"), "_ENOUGH_TILES", enough)
    matrices = torch.randn(2, *shape, device=device)
    expected = torch.stack([*map(by_svd, matrices)])
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 0.08)][: 2 if device.type == "cuda" else 1]:
        assert (orthogonalize(matrices.to(dtype), "triton") - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("as_tensor", [False, True])
@pytest.mark.parametrize(("shape", "parts"), [((3, 12, 8), 2), ((3, 16, 4), 1), ((18, 3), 3)])
def test_steps_equal_a_loop_over_the_matrices(shape, parts, as_tensor, backend, device):
    weights = [nn.Parameter(torch.randn(shape, device=device)) for _ in range(2)]
    rate = torch.tensor(0.1, device=device) if as_tensor else 0.1
    optimizer = Muon(weights, rate, momentum=0.9, weight_decay=0.5, parts=parts, dtype=torch.float32, backend=backend)
    rows, columns = shape[-2] // parts, shape[-1]
    expected, velocity = torch.stack(weights).detach().double().view(-1, rows, columns), 0
    for _ in range(3):
        weights[0].grad, weights[1].grad = grads = torch.randn(2, *shape, device=device)
        grads = grads.double().view_as(expected)
        optimizer.step()
        velocity = 0.9 * velocity + grads
        updates = torch.stack([by_svd(matrix) for matrix in grads + 0.9 * velocity])
        expected = 0.95 * expected - 0.1 * max(1, rows / columns) ** 0.5 * updates
    torch.testing.assert_close(torch.stack(weights).view_as(expected), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_steps_too_small_for_a_16_bit_weight_add_up_and_resume(dtype, backend, device):
    """Each is under half of the distance to the next number."""
    skip_interpreted(dtype, backend, device)
    weight = nn.Parameter(torch.full((2, 8, 8), 1.5, dtype=dtype, device=device))
    weight.grad, state, rate = torch.randn_like(weight), None, torch.finfo(dtype).eps / 4
    for _ in range(40):
        optimizer = Muon([weight], rate, momentum=0, dtype=torch.float32, backend=backend)
        optimizer.load_state_dict(state or optimizer.state_dict())
        optimizer.step()
        state = optimizer.state_dict()
    moved = -40 * rate * torch.stack([*map(by_svd, weight.grad)])
    assert (weight.double() - 1.5 - moved).abs().max() <= 0.6 * torch.finfo(dtype).eps
    assert (weight.double() + state["state"][0]["remainder"] - 1.5 - moved).norm() < 0.01 * moved.norm()


def test_strides_do_not_change_the_steps(auto_and_triton, device):
    values, grad = torch.randn(2, 3, 6, 4, device=device)
    layouts = [torch.clone, lambda tensor: tensor.mT.contiguous().mT]
    weights = [nn.Parameter(layout(values)) for layout in layouts for _ in layouts]
    for weight, layout in zip(weights, 2 * layouts, strict=True):
        weight.grad = layout(grad)
        Muon([weight], dtype=torch.float32).step()
    expected = values - 0.02 * 1.5**0.5 * torch.stack([*map(by_svd, grad)]).float()
    torch.testing.assert_close([weight.detach() for weight in weights], [expected] * 4)
    with pytest.raises(RuntimeError, match="'triton' cannot serve this call: it takes contiguous"):
        Muon(weights[-1:], backend="triton").step()


def test_a_compiled_step_is_the_same(device):
    plain, compiled = (nn.Parameter(torch.ones(2, 6, 4, device=device)) for _ in range(2))
    plain.grad = compiled.grad = torch.randn_like(plain)
    Muon([plain], dtype=torch.float32).step()
    torch.compile(Muon([compiled], dtype=torch.float32).step, backend="aot_eager")()
    torch.testing.assert_close(compiled, plain)


def test_an_adam_group_steps_as_torchs_adamw(device):
    ours, theirs = (nn.Parameter(torch.ones(5, device=device)) for _ in range(2))
    options = {"lr": 0.1, "betas": (0.7, 0.9), "weight_decay": 0.3}
    optimizers = Muon([ours], adam=True, **options), torch.optim.AdamW([theirs], **options)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(5, device=device)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(9, 8), nn.Linear(8, 8), nn.Linear(8, 9, bias=False)
        self.moe = moelab.MoE(8, 5, 4, "deepseek_v3", 2, bias=True, shared_experts=1, shared_gate=True)

    def forward(self, tokens):
        return nn.functional.cross_entropy(self.head(self.moe(self.mix(self.embedding(tokens))).output), tokens)


def test_only_hidden_matrices_get_muon():
    model = Model()
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = Muon(parameter_groups(model, head=model.head, embedding_lr=0.2), weight_decay=0.1).param_groups
    found = {names[each]: group for group in groups for each in group["params"]}
    assert len(found) == len(names)
    assert {name: group["parts"] for name, group in found.items() if not group["adam"]} == {
        **dict.fromkeys(("mix.weight", "moe.experts.w2", "moe.shared.down.weight"), 1),
        **dict.fromkeys(("moe.experts.w1", "moe.shared.up.weight"), 2),
    }
    rates = {"mix.weight": 0.02, "embedding.weight": 0.2, "head.weight": 0.006, "moe.gate.score.weight": 0.003}
    assert {name: found[name]["lr"] for name in rates} == rates
    assert [found[name]["weight_decay"] for name in ("mix.weight", "mix.bias")] == [0.1, 0]


def take_steps(model, optimizer, count):
    for _ in range(count):
        optimizer.zero_grad()
        model(torch.arange(9, device=model.head.weight.device)).backward()
        optimizer.step()


def test_it_moves_the_gates_once_a_step_and_resumes_from_its_state(device):
    first = Model().to(device)
    optimizer = Muon(parameter_groups(first, head=first.head))
    take_steps(first, optimizer, 1)
    assert first.moe.gate.balance_bias.abs().max().item() == pytest.approx(1e-3)
    second = deepcopy(first)
    (resumed := Muon(parameter_groups(second, head=second.head))).load_state_dict(deepcopy(optimizer.state_dict()))
    take_steps(first, optimizer, 2)
    take_steps(second, resumed, 2)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def sharded_and_whole(backend):
    """Three ranks cut 8 and 10 rows unevenly, and leave one rank no part of some parameters."""
    whole = Model().to(rank_device())
    sharded = fully_shard(deepcopy(whole), mesh=dist.init_device_mesh(rank_device().type, (3,)))
    for model in (whole, sharded):
        take_steps(model, Muon(parameter_groups(model, head=model.head), dtype=torch.float32, backend=backend), 3)
    sharded.unshard()
    return [[parameter.detach().clone() for parameter in model.parameters()] for model in (sharded, whole)]


def test_sharding_does_not_change_the_steps(backend):
    for sharded, whole in launch(sharded_and_whole, 3, backend):
        torch.testing.assert_close(sharded, whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((4,), {}, "takes matrices"),
        ((5, 4), {"parts": 2}, "2 equal parts, got .5, 4."),
        ((4, 4), {"lr": -1}, "lr must be"),
        ((4, 4), {"momentum": 1}, "momentum must be"),
    ],
)
def test_bad_arguments_are_named(shape, options, message):
    with pytest.raises(ValueError, match=message):
        Muon([nn.Parameter(torch.ones(shape))], **options)
