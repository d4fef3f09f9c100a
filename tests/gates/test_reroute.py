"""SWIPE and the cross-node budget over virtual ranks. test_ranks.py holds real processes to the same routing."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moelab import gates


@given(
    seed=st.integers(0, 999), ranks=st.sampled_from([2, 4, 8]), each=st.sampled_from([2, 4]), top_k=st.integers(1, 4)
)
def test_swipe_gives_every_rank_as_many_routes_and_moves_no_more_than_it_must(device, seed, ranks, each, top_k):
    torch.manual_seed(seed)
    logits = (torch.randn(ranks * 6, ranks * each) + 2 * torch.randn(ranks * each)).to(device)
    routing = gates.create("swipe", 4, ranks * each, top_k, num_ranks=ranks).to(device).route(logits)
    assert (routing.experts // each).flatten().bincount().tolist() == [6 * top_k] * ranks
    excess = (routing.demand.view(ranks, each).sum(1) - 6 * top_k).clamp(min=0).sum()
    assert (routing.experts != routing.chosen).sum() >= excess
    first = (routing.chosen[:, 0] // each).bincount(minlength=ranks)
    assert (routing.experts != routing.chosen)[:, 0].sum() == (first - 6 * top_k).clamp(min=0).sum()


def test_a_swiped_token_is_weighed_at_its_final_experts_however_unlikely(device):
    logits = torch.tensor([200.0, 199, 0, 1], device=device).expand(4, 4)
    routing = gates.create("swipe", 4, 4, num_ranks=4).to(device).route(logits)
    assert routing.experts.tolist() == [[0, 2], [0, 2], [1, 3], [1, 3]]
    routing = gates.create("swipe", 4, 4).to(device).route(logits, replay=torch.tensor([[2, 3]] * 4, device=device))
    torch.testing.assert_close(routing.weights, logits[:, 2:].softmax(1))


@given(
    seed=st.integers(0, 999),
    fraction=st.sampled_from([0, 0.125, 0.5, 0.75, 3]),
    top_k=st.integers(1, 3),
    rank_by=st.sampled_from(["probability", "logit"]),
    shadowed=st.sampled_from([(), (0, 7)]),
)
def test_the_budget_holds_over_all_slots_first_choices_first(device, seed, fraction, top_k, rank_by, shadowed):
    torch.manual_seed(seed)
    logits, mask = torch.randn(8, 9, 8) + torch.randn(8, 9, 1), torch.rand(8, 9) < 0.8
    expected = []
    for rank, (z, real) in enumerate(zip(logits, mask.tolist(), strict=True)):
        local = {2 * (rank // 2), 2 * (rank // 2) + 1, *shadowed}
        ranked, keys = z.argsort(descending=True).tolist(), z if rank_by == "logit" else z.softmax(1)
        remote = [
            (k, -keys[t, e], t, e)
            for t in range(9)
            for k, e in enumerate(ranked[t][:top_k])
            if real[t] and e not in local
        ]
        granted = {(t, e) for *_, t, e in sorted(remote)[: int(fraction * sum(real))]}
        for t in range(9):
            ids = [e for e in ranked[t] if real[t] and (e in local or (t, e) in granted)]
            expected.append((ids + [-1] * top_k)[:top_k])
    options = {"outgoing_fraction": fraction, "rank_by": rank_by, "shadowed": shadowed}
    gate = gates.create("faster", 4, 8, top_k, num_ranks=8, ranks_per_node=2, **options).to(device)

    routing = gate.route(logits.to(device), mask.to(device))

    assert routing.experts.tolist() == expected
    if top_k > 1:
        torch.testing.assert_close(routing.weights.sum(1).cpu(), mask.flatten().float())


def test_the_topology_gates_loss_is_on_the_unrestricted_first_choices(device):
    logits = torch.randn(32, 8, device=device)
    faster, gshard = (gates.create(name, 4, 8).to(device).route(logits) for name in ("faster", "gshard"))
    assert not torch.equal(faster.experts, faster.chosen)
    assert faster.losses["balance"].item() == pytest.approx(gshard.losses["balance"].item())


def test_shadowing_can_change_between_steps(device):
    gate = gates.create("faster", 4, 4, 1, num_ranks=2, outgoing_fraction=0).to(device)
    logits = torch.tensor([0.0, 1, 2, 3], device=device).expand(2, 4)
    assert gate.route(logits).experts.tolist() == [[1], [3]]
    gate.capacity[0].shadowed[2] = True
    assert gate.route(logits).experts.tolist() == [[2], [3]]
