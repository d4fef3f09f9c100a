"""The counted bytes are those that real ranks send, and the expected ones follow from the load."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from processes import launch, rank_device

import moelab
from moelab import parallel
from moelab.lab.traffic import Layout, Sizes, Traffic, between_nodes

R, E, D, K = 4, 8, 16, 3
SIZES = Sizes(D, 3 * D * 8, K, 4)
SHADOWS = [0, 1, 5]
TABLE = (torch.arange(E) // 2 == torch.arange(R)[:, None]) | (torch.arange(E) == 0)
TABLE[0, 7] = TABLE[1, 7] = True
LAYOUTS = {"plain": Layout.shadowed(R, E), "shadowed": Layout.shadowed(R, E, SHADOWS), "placed": Layout.placed(TABLE)}


def ids_of(rank, tokens=30):
    generator = torch.Generator().manual_seed(rank)
    ids = torch.rand(tokens * rank, E, generator=generator).topk(K).indices
    return ids.masked_fill(torch.rand(ids.shape, generator=generator) < 0.1, -1)


def spy(name):
    return mock.patch.object(dist, name, wraps=getattr(dist, name))


def sent_bytes():
    """For each layout, the bytes to each rank in all-to-alls, and the bytes of all broadcasts and reductions."""
    found, ids = {}, ids_of(dist.get_rank()).to(rank_device())
    for name in LAYOUTS:
        shadowing = parallel.Shadowing(1, 1) if name == "shadowed" else None
        layer = parallel.shard_experts(
            moelab.MoE(D, 8, E, top_k=K).to(ids.device), dist.group.WORLD, shadowing=shadowing
        )
        parallel.apply_placement(layer, TABLE if name == "placed" else None)
        x = torch.randn(len(ids), D, device=ids.device, requires_grad=True)
        with (
            mock.patch.object(parallel.Shadowing, "choose", return_value=SHADOWS),
            spy("all_to_all_single") as exchanges,
            spy("broadcast") as broadcasts,
            spy("reduce") as reductions,
        ):
            layer(x, replay=ids).output.sum().backward()
        payloads = [call.args for call in exchanges.call_args_list if call.args[1].is_floating_point()]
        to_each = sum(torch.tensor(args[3]) * args[1].shape[1:].numel() * args[1].itemsize for args in payloads)
        found[name] = (
            to_each,
            sum(call.args[0].nbytes for call in broadcasts.call_args_list + reductions.call_args_list),
        )
    return found


def test_the_count_is_what_real_ranks_send():
    ranks, far = launch(sent_bytes, R), between_nodes(R, 1)
    for name, layout in LAYOUTS.items():
        counted = Traffic.counted([ids_of(rank) for rank in range(R)], layout).step_bytes(SIZES)
        sent, spread = torch.stack([found[name][0] for found in ranks]) * far, ranks[0][name][1]
        # Which links a broadcast takes is the back end's choice, but it must reach R - 1 ranks.
        assert (spread > 0) == (name == "shadowed")
        assert counted.sum() == sent.sum() + (R - 1) * spread
        ring = (torch.arange(R)[:, None] - torch.arange(R)) % 2 == 1 if spread else ~far
        assert torch.equal(counted[~ring], sent[~ring].double())


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_expected_counts_are_those_of_tokens_that_choose_independently(name):
    torch.manual_seed(0)
    chosen = torch.rand(R, 20_000, E) < torch.rand(R, 1, E)
    counted = Traffic.counted(list(torch.where(chosen, torch.arange(E), -1)), LAYOUTS[name])
    expected = Traffic.expected(chosen.sum(1), 20_000, LAYOUTS[name])
    torch.testing.assert_close(expected.routes, counted.routes.double(), rtol=0.03, atol=0)
    torch.testing.assert_close(expected.step_bytes(SIZES), counted.step_bytes(SIZES), rtol=0.03, atol=0)


def test_a_shadow_passes_every_link_of_the_ring_but_the_one_back_to_its_owner():
    assert Layout.shadowed(3, 6, [2]).copies.tolist() == [[0, 0, 0], [0, 0, 1], [1, 0, 0]]
