"""Each back end's plan, against a sort in plain Python."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moelab.kernels.interface import block_height
from moelab.kernels.reference import plan as reference
from moelab.ops.select import choose_plan

BLOCKED = {
    "triton": pytest.importorskip("moelab.kernels.triton.plan"),
    "cuda": pytest.importorskip("moelab.kernels.cuda.routing"),
}


@pytest.fixture(scope="module", params=["reference", *BLOCKED])
def kernels(request):
    if request.param == "cuda":
        request.getfixturevalue("extension_loaded")
    return BLOCKED.get(request.param, reference)


@st.composite
def routings(draw):
    num_experts, top_k = draw(st.sampled_from([1, 5, 31, 32, 70])), draw(st.integers(1, 4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    ids = torch.randint(-1, num_experts, (draw(st.integers(1, 150)), top_k), generator=generator)
    num_rows = draw(st.just(ids.numel()) | st.integers(1, ids.numel()))
    return ids.to(draw(st.sampled_from([torch.int32, torch.int64]))), num_experts, num_rows


@given(routings())
def test_plan_is_a_stable_sort_with_empty_slots_last(kernels, device, routing):
    ids, num_experts, num_rows = routing
    keys = [key if 0 <= key < num_experts else num_experts for key in ids.flatten().tolist()]
    routes = sorted(range(len(keys)), key=keys.__getitem__)[:num_rows]
    keys = [key if route in routes else num_experts for route, key in enumerate(keys)]
    plan = kernels.make_plan(ids.to(device), num_experts, num_rows)
    assert plan.routes.tolist() == routes
    assert plan.tokens.tolist() == [route // ids.shape[1] for route in routes]
    assert plan.rows.flatten().tolist() == [routes.index(r) if key < num_experts else -1 for r, key in enumerate(keys)]
    assert plan.offsets.tolist() == [sum(key < expert for key in keys) for expert in range(num_experts + 1)]


@pytest.mark.parametrize("kernels", BLOCKED, indirect=True)
@given(routings())
def test_blocks_cover_each_experts_rows_once(kernels, device, routing):
    ids, num_experts, num_rows = routing
    plan = kernels.make_plan(ids.to(device), num_experts, num_rows)
    ends, height = plan.offsets.tolist(), block_height(num_rows, num_experts)
    expected = [[e, first, ends[e + 1]] for e in range(num_experts) for first in range(ends[e], ends[e + 1], height)]
    assert plan.counters.tolist() == [len(expected), 0, 0]
    assert plan.blocks[: len(expected)].tolist() == expected


def test_more_experts_than_the_extension_takes(device):
    plan = choose_plan("auto", device, 1025, 4)(torch.tensor([[1024, 3], [-1, 0]], device=device), 1025, 4)
    assert plan.rows.tolist() == [[2, 1], [-1, 0]]
