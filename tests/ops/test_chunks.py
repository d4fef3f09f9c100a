"""`fused_moe` on a few tokens at a time."""

from functools import partial

import pytest
import torch
from oracle import TOLERANCE, Case, relative_error

from moelab.ops import fused_moe
from moelab.ops.select import listening

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def case(device):
    return Case.random(9, 32, 16, 4, 2, out=48, bias=True, device=device)


def infer(case, function=fused_moe, **options):
    return function(**case.inputs, experts=case.experts, **options)


@pytest.mark.parametrize(("chunk_tokens", "sizes"), [(1, [1] * 9), (4, [4, 4, 1]), (9, [9]), (100, [9])])
def test_no_kernel_sees_more_than_a_chunk(chunk_tokens, sizes, backend, case):
    with listening() as heard:
        y = infer(case, backend=backend, chunk_tokens=chunk_tokens)
    assert relative_error(y, case.expected()["y"]) <= 1e-5
    assert {int(choice.operands.split()[0]) for choice in heard} == {2 * size for size in sizes}


def test_training_takes_all_tokens_at_once(backend, case):
    chunked, whole = case.check(backend, function=partial(fused_moe, chunk_tokens=4)), case.run(backend)
    assert all(torch.equal(chunked[name], tensor) for name, tensor in whole.items())


def test_a_bound_on_all_routes_serves_every_chunk(case):
    case.experts[3:], case.experts[0, 1] = -1, -1
    assert relative_error(infer(case, chunk_tokens=4, max_routes=5), case.expected()["y"]) <= 1e-5


def test_each_chunk_loses_its_own_routes_over_the_bound(case):
    actual = infer(case, chunk_tokens=4, max_routes=5)
    for ids in case.experts.view(-1).split(8):
        ids[ids.argsort(stable=True)[5:]] = -1
    assert relative_error(actual, case.expected()["y"]) <= 1e-5


def test_weighing_the_inputs(case):
    assert relative_error(infer(case, chunk_tokens=4, weigh_inputs=True), infer(case, weigh_inputs=True)) <= 1e-5


def test_autocast(case, device):
    with torch.autocast(device.type, torch.float16):
        y = infer(case, chunk_tokens=4)
    assert y.dtype == torch.float16
    assert relative_error(y, case.expected()["y"]) <= TOLERANCE[torch.float16]


def test_compiles_to_one_graph(device):
    compiled = torch.compile(partial(fused_moe, chunk_tokens=4), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (10, 11, 3):
        case = Case.random(tokens, 32, 16, 4, 2, device=device)
        assert relative_error(infer(case, compiled), case.expected()["y"]) <= 1e-5


@pytest.mark.gpu
def test_only_the_output_grows_with_the_tokens(device):
    def beyond_the_output(tokens):
        case = Case.random(tokens, 256, 512, 8, 2, dtype=torch.bfloat16, device=device)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        y = infer(case, chunk_tokens=2048)
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - y.nbytes

    assert beyond_the_output(4096) >= beyond_the_output(65536)
