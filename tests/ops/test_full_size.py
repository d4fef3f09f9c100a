"""Real models' shapes, and tensors past 2^31 elements. One process takes them all, in turn."""

import pytest
import torch
from oracle import Case, relative_error

import moelab

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

SHAPES = {
    "mixtral": (4096, 14336, 8, 2),
    "qwen3": (2048, 768, 128, 8),
    "olmoe": (2048, 1024, 64, 8),
    "dsv3": (7168, 2048, 32, 8),
}


@pytest.fixture(autouse=True)
def _large_card(device):
    if torch.cuda.get_device_properties(device).total_memory < 70 * 2**30:
        pytest.skip("needs 70 GiB of GPU memory")
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def backends(best_backend):
    return {"triton", best_backend}


@pytest.mark.parametrize("tokens", [16, 16384])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("poisoned")
def test_bfloat16_against_float64(shape, tokens, backends, device, record_property):
    case = Case.random(tokens, *SHAPES[shape], dtype=torch.bfloat16, device=device)
    expected = case.expected()
    for backend in backends:
        errors = {name: relative_error(tensor, expected[name]) for name, tensor in case.run(backend).items()}
        record_property(backend, errors)
        assert all(error <= 1e-2 for error in errors.values()), (backend, errors)


@pytest.mark.parametrize("tokens", [1, 16])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.usefixtures("poisoned")
def test_decoding_against_float64(shape, tokens, device):
    case = Case.random(tokens, *SHAPES[shape], dtype=torch.bfloat16, device=device)
    assert relative_error(case.forward("auto"), case.expected()["y"]) <= 1e-2


@pytest.mark.parametrize("shape", SHAPES)
def test_memory_kept_for_backward(shape, best_backend, device):
    _, hidden, _, top_k = SHAPES[shape]
    case = Case.random(16384, *SHAPES[shape], dtype=torch.bfloat16, device=device)
    for tensor in case.inputs.values():
        tensor.requires_grad_()
    before = torch.cuda.memory_allocated()
    y = case.forward(best_backend)
    kept = torch.cuda.memory_allocated() - before - y.nbytes
    assert 1 <= kept / (16384 * top_k * 2 * hidden * y.element_size()) <= 1.05


@pytest.mark.parametrize(
    ("name", "options"),
    [("expert_choice", {}), ("token_rounding", {}), ("remoe", {"max_k": 8}), ("remoe", {"capacity_factor": 1})],
)
def test_a_ragged_gates_peak_memory_follows_its_routes(name, options, device, record_property):
    """Buffers of T·E rows would take eight times those of top-8."""

    def peak(name, **options):
        with device:
            layer, x = moelab.MoE(2048, 1024, 64, name, 8, **options).bfloat16(), torch.randn(16384, 2048).bfloat16()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        layer(x.requires_grad_()).output.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    record_property("ratio", ratio := peak(name, **options) / peak("topk"))
    assert ratio < 1.15


@pytest.mark.parametrize(
    ("tokens", "dim", "hidden", "k"),
    [(53000, 4096, 64, 10), (530000, 4096, 64, 1), (530000, 64, 4096, 1), (530000, 4097, 17, 1)],
    ids=["routes", "tokens", "hidden", "pointers"],
)
def test_activations_past_two_to_the_31(tokens, dim, hidden, k, backends, device):
    """The last tokens go to the last expert, so their offsets are the largest. They must not feel the others."""
    case = Case.random(tokens, dim, hidden, 11, k, dtype=torch.bfloat16, device=device)
    case.experts.clamp_(max=9)[-300:] = 10
    inputs = {name: t[-300:] if name in ("x", "weights") else t for name, t in case.inputs.items()}
    expected = Case(inputs, case.experts[-300:], case.dy[-300:], "swiglu").expected()
    for backend in backends:
        for name, actual in case.run(backend).items():
            last = slice(-1 if name in ("w1", "w2") else -300, None)
            assert relative_error(actual[last], expected[name][last]) <= 1e-2, (backend, name)


@pytest.mark.parametrize("tokens", [8, 40, 40000], ids=["by-route", "by-expert", "largest-tile"])
def test_weights_past_two_to_the_31(tokens, backends, device):
    case = Case.random(tokens, 4096, 4096, 130, 1, dtype=torch.bfloat16, device=device)
    case.experts.fill_(129)
    inputs = {name: t[-1:] if name in ("w1", "w2") else t for name, t in case.inputs.items()}
    expected = Case(inputs, case.experts - 129, case.dy, "swiglu").expected()
    for backend in backends:
        assert relative_error(case.forward(backend), expected["y"]) <= 1e-2, backend
        for name, actual in case.run(backend).items():
            assert relative_error(actual[-len(expected[name]) :], expected[name]) <= 1e-2, (backend, name)


@pytest.mark.parametrize("tokens", [4, 2048])
def test_a_cuda_graph_replays_with_changed_routing(tokens, device):
    case = Case.random(tokens, 256, 128, 8, 2, dtype=torch.bfloat16, device=device)
    case.run("triton")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = case.run("triton")
    case.experts.copy_(torch.randint_like(case.experts, -1, 3))
    graph.replay()
    assert all(torch.equal(replayed[name], tensor) for name, tensor in case.check("triton").items())
