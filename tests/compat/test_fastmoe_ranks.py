"""SWIPE and FastMoE's other collectives on real processes. Each world starts once and runs all its cases."""

import copy
import math
import os
import random
from collections import Counter
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from processes import launch
from torch import nn

import moelab
from moelab.compat import fastmoe as fmoe
from moelab.compat.fastmoe import fmoe_cuda

pytestmark = pytest.mark.xdist_group("fastmoe_ranks")
TOKENS = 12


def model_once(ids, capacities, each, bias):
    """SWIPE in plain Python, one step of the algorithm after another: each rank's new ids and capacity."""
    ranks, room = range(len(ids)), list(capacities)
    asked = [[sum(expert // each == r for expert in ids[s]) for r in ranks] for s in ranks]
    granted = [[0 for _ in ranks] for _ in ranks]
    for r in ranks:
        for s in ranks:
            granted[s][r] = min(asked[s][r], room[r])
            room[r] -= granted[s][r]
    overflow = [sum(asked[s]) - sum(granted[s]) for s in ranks]
    for s in ranks:
        for r in ranks:
            poured = min(overflow[s], room[r])
            granted[s][r] += poured
            room[r] -= poured
            overflow[s] -= poured
    new = [list(row) for row in ids]
    for s in ranks:
        displaced = []
        for token, expert in enumerate(ids[s]):
            if granted[s][expert // each]:
                granted[s][expert // each] -= 1
            else:
                displaced.append(token)
        for token in displaced:
            r = next(r for r in ranks if granted[s][r])
            granted[s][r] -= 1
            new[s][token] = r * each + bias
    return new, room


def model_gate(logits, each, top_k):
    """Each rank's ids [T, K], from each rank's logits."""
    ids, room = [part.topk(top_k).indices for part in logits], [len(part) * top_k for part in logits]
    for slot in range(top_k):
        columns, room = model_once([part[:, slot].tolist() for part in ids], room, each, slot % each)
        for part, column in zip(ids, columns, strict=True):
            part[:, slot] = torch.tensor(column, dtype=torch.int64)
    assert room == [0] * len(logits)
    return ids


def all_logits(size, each, uneven=False):
    """Each rank's logits. All lean to the same experts, which overloads some ranks."""
    generator = torch.Generator().manual_seed(size + each)
    lean = 2 * torch.randn(size * each, generator=generator)
    lengths = [(5 * rank + 7) % 12 if uneven else TOKENS for rank in range(size)]  # rank 1 may have none
    return [torch.randn(length, size * each, generator=generator) + lean for length in lengths]


def once_cases(size, each):
    """Ids, capacities that hold them, exactly or not, and a bias."""
    rng = random.Random(size + each)
    for case in range(8):
        popularity = [rng.random() ** 4 for _ in range(size * each)]
        ids = [rng.choices(range(size * each), popularity, k=rng.randrange(10)) for _ in range(size)]
        units = Counter(rng.choices(range(size), k=sum(map(len, ids)) + case % 2 * 5))
        yield ids, [units[rank] for rank in range(size)], rng.randrange(each)


def direct(kind, each, size, device, **options):
    """A gate whose input is its logits."""
    gate = kind(each * size, each, size, **options)
    nn.init.eye_(gate.gate.weight)
    nn.init.zeros_(gate.gate.bias)
    return gate.to(device)


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)
    return ""


def swipes(rank, size, each, device):
    found, gate = {}, fmoe.SwipeGate(4, each, size)
    for case, (ids, room, bias) in enumerate(once_cases(size, each)):
        given = torch.tensor(ids[rank], device=device, dtype=torch.int64), torch.tensor(room[rank])
        new, left = gate.swipe_once(*given, bias) if case % 4 else fmoe.swipe_once(*given, each, size, bias)
        assert (new.device, left.device.type, left.dtype, left.shape) == (device, "cpu", torch.int64, ())
        assert (given[0].tolist(), given[1].item()) == (ids[rank], room[rank])
        found["once", case] = new.tolist(), left.item()
    even, uneven = (all_logits(size, each, uneven)[rank].to(device) for uneven in (False, True))
    for top_k in (k for k in (2, 4) if k <= size * each):
        gate = direct(fmoe.SwipeGate, each, size, device, top_k=top_k)
        native = moelab.gates.create("swipe", 4, size * each, top_k, group=dist.group.WORLD).to(device).route(even)
        found["native", top_k] = native.experts, native.weights
        found["compat", top_k], found["uneven", top_k] = gate(even), gate(uneven)
        found["eval", top_k] = gate.eval()(even)
    return found


def capacities(rank, size, each, device):
    logits = all_logits(size, each, uneven=True)[rank].to(device)
    ids = logits.topk(2).indices
    found = {"count": fmoe.count_by_gate(ids, each, size), "limit": fmoe.limit_by_capacity(ids, each, size, 2 + rank)}
    found["exchange"] = fmoe_cuda.expert_exchange(found["count"][1], each, size)
    for kind in (fmoe.DCGate, fmoe.SwitchGate):
        gate = direct(kind, each, size, device, capacity=(1, 0.7)).eval()
        found[kind.__name__] = gate(logits)[0], gate.get_loss()
    return found


def faults(rank, size, device):
    """Only the last rank is at fault."""
    ids, last = torch.zeros(3, dtype=torch.int64, device=device), rank == size - 1
    return {
        "room": error_of(lambda: fmoe.swipe_once(ids, 3 - last, 2, size, 0)),
        "bias": error_of(lambda: fmoe.swipe_once(ids, 3, 2, size, 2 * last)),
        "ids": error_of(lambda: fmoe.count_by_gate(ids + 99 * last, 2, size)),
        "capacity": error_of(lambda: fmoe.limit_by_capacity(ids, 2, size, -last)),
    }


def in_pairs(rank, size, device):
    pair = [dist.new_group([first, first + 1]) for first in range(0, size, 2)][rank // 2]
    logits = all_logits(2, 4)[rank % 2].to(device)
    found = {"given": copy.deepcopy(direct(fmoe.SwipeGate, 4, 2, device, group=pair))(logits)[0]}
    fmoe.ensure_comm(logits, pair)
    found["recorded"] = direct(fmoe.SwipeGate, 4, 2, device)(logits)[0]
    found["wrong size"] = error_of(lambda: fmoe.count_by_gate(found["given"], 4, 3))
    fmoe.ensure_comm(logits, None)
    return found


def topology(rank, size, device):
    os.environ.update(FMOE_TOPO_GPUS_PER_NODE=str(size // 2), FMOE_TOPO_OUTGOING_FRACTION="0")
    gate, logits, calls = direct(fmoe.FasterGate, 4, size, device), all_logits(size, 4)[rank].to(device), []

    def busiest(sent, received, *rest):
        calls.append((sent, received, rest))
        return F.one_hot(received.sum(1).argmax(), 4 * size).bool()

    gate.policy_fn = busiest
    ids = gate(logits)[0]
    return {
        "node": gate.node_rank,
        "ids": ids,
        "calls": calls,
        "counts": fmoe.count_by_gate(logits.topk(2)[1], 4, size),
    }


def sliced(device, **options):
    """In float64, so that no process compiles a kernel."""
    torch.manual_seed(0)
    layer = fmoe.FMoETransformerMLP(4, 6, 8, mask=torch.arange(16) % 3, mask_dict={1: 2.0}, **options)
    x = torch.randn(16, 6, dtype=torch.float64).to(device).requires_grad_()
    y = layer.to(device, torch.float64)(x)
    y.square().sum().backward()
    layer.mask = None
    grads = torch.cat([parameter.grad.flatten() for parameter in layer.parameters()])
    return {"y": y.detach(), "dx": x.grad, "grads": grads, "odd": error_of(lambda: layer(x[:15]))}


def all_cases(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    found = {"faults": faults(rank, size, device), "pairs": in_pairs(rank, size, device)}  # the group must survive both
    found |= {each: swipes(rank, size, each, device) | capacities(rank, size, each, device) for each in (1, 4)}
    return found | {"topology": topology(rank, size, device), "slices": sliced(device, slice_group=dist.group.WORLD)}


@pytest.fixture(scope="module", params=[2, 4, 8], ids="{}_ranks".format)
def world(request, device):
    return launch(all_cases, request.param, device)


@pytest.mark.parametrize("each", [1, 4])
def test_swipe_once_follows_the_model(world, each):
    moved = 0
    for case, (ids, room, bias) in enumerate(once_cases(len(world), each)):
        new, left = map(list, zip(*(found[each]["once", case] for found in world), strict=True))
        assert (new, left) == model_once(ids, room, each, bias)
        load = Counter(expert // each for row in new for expert in row)
        assert [load[rank] + left[rank] for rank in range(len(world))] == room
        moved += new != ids
    assert moved


@pytest.mark.parametrize("kind", ["compat", "native", "uneven"])
@pytest.mark.parametrize("each", [1, 4])
def test_swipe_gates_follow_the_model_and_balance_the_ranks(world, each, kind):
    size = len(world)
    logits = all_logits(size, each, uneven=kind == "uneven")
    for top_k in (k for k in (2, 4) if k <= size * each):
        results = [found[each][kind, top_k] for found in world]
        for (ids, weights), expected, part in zip(results, model_gate(logits, each, top_k), logits, strict=True):
            assert torch.equal(ids, expected)
            assert ids.is_contiguous()
            torch.testing.assert_close(weights, part.gather(1, expected).softmax(1))
        owners = torch.cat([ids.flatten() for ids, _ in results]) // each
        assert owners.bincount(minlength=size).tolist() == [len(part) * top_k for part in logits]
        moved = any(not torch.equal(ids, part.topk(top_k)[1]) for (ids, _), part in zip(results, logits, strict=True))
        assert moved or top_k == size * each


@pytest.mark.parametrize("each", [1, 4])
def test_swipe_in_eval_is_top_k(world, each):
    for found, logits in zip(world, all_logits(len(world), each), strict=True):
        assert torch.equal(found[each]["eval", 2][0], logits.topk(2).indices)


FIRST = [[0, 1, 0, 2], [1, 0, 0, 3], [0, 4, 1, 0]]
SECOND = [[1, 2, 3, 0], [2, 2, 1, 0], [1, 0, 2, 3]]
VECTORS = [
    (FIRST, [4, 4, 4], 1, ([[0, 1, 0, 2], [1, 3, 3, 3], [5, 4, 5, 5]], [0, 0, 0])),
    (FIRST, [8, 8, 8], 0, ([[0, 1, 0, 2], [1, 0, 0, 3], [0, 4, 1, 2]], [0, 5, 7])),
    (SECOND, [0, 5, 7], 1, ([[5, 2, 3, 5], [2, 2, 5, 5], [5, 5, 2, 5]], [0, 0, 0])),
]


def vectors(device):
    rank, gate = dist.get_rank(), fmoe.SwipeGate(4, 2, 3)
    return [
        gate.swipe_once(torch.tensor(ids[rank], device=device), torch.tensor(room[rank]), bias)
        for ids, room, bias, _ in VECTORS
    ]


def test_swipe_vectors_on_three_ranks(device):
    for (ids, room, bias, expected), results in zip(
        VECTORS, zip(*launch(vectors, 3, device), strict=True), strict=True
    ):
        assert model_once(ids, room, 2, bias) == expected
        assert ([new.tolist() for new, _ in results], [left.item() for _, left in results]) == expected


def test_one_ranks_bad_input_raises_on_all(world):
    *others, last = (found["faults"] for found in world)
    assert all(f"cannot hold their {3 * len(world)} routes" in errors["room"] for errors in [*others, last])
    for name, cause in {"bias": "bias", "ids": "got 99", "capacity": "must not be negative"}.items():
        assert cause in last[name]
        assert all(f"ranks [{len(others)}]" in errors[name] for errors in others)


def test_a_group_is_given_or_recorded(world):
    expected = model_gate(all_logits(2, 4), 4, 2)
    for rank, found in enumerate(world):
        assert torch.equal(found["pairs"]["given"], expected[rank % 2])
        assert torch.equal(found["pairs"]["recorded"], expected[rank % 2])
        assert "world_size=3 but the group has 2 ranks" in found["pairs"]["wrong size"]


def first_come(ids, limit):
    seen, served = Counter(), []
    for expert in ids.tolist():
        seen[expert] += 1
        served.append(expert if seen[expert] <= limit(expert) else -1)
    return torch.tensor(served)


def counts_of(ids, rank, each):
    """What `rank` sends to each expert, and what each rank sends to its experts."""
    sent = [part.flatten().tolist() for part in ids]
    local = [sent[rank].count(expert) for expert in range(len(ids) * each)]
    return [local, [row.count(rank * each + j) for row in sent for j in range(each)]]


@pytest.mark.parametrize("each", [1, 4])
def test_helpers_count_and_limit_over_the_ranks(world, each):
    ids = [part.topk(2).indices for part in all_logits(len(world), each, uneven=True)]
    served = first_come(torch.cat(ids).flatten(), lambda expert: 2 + expert // each)
    served = served.view(-1, 2).split([len(part) for part in ids])
    for rank, found in enumerate(world):
        (pos, *counts), (*new_counts, new_ids) = found[each]["count"], found[each]["limit"]
        assert pos.tolist() == sorted(range(ids[rank].numel()), key=ids[rank].flatten().tolist().__getitem__)
        assert [count.tolist() for count in counts] == counts_of(ids, rank, each)
        assert torch.equal(found[each]["exchange"], counts[1])
        assert [count.tolist() for count in new_counts] == counts_of(served, rank, each)
        assert torch.equal(new_ids, served[rank])


@pytest.mark.parametrize(("name", "top_k"), [("DCGate", 2), ("SwitchGate", 1)])
@pytest.mark.parametrize("each", [1, 4])
def test_shared_capacity_and_loss_do_not_depend_on_where_experts_live(world, each, name, top_k):
    logits, experts = all_logits(len(world), each, uneven=True), len(world) * each
    asked = torch.cat(logits).topk(top_k).indices
    limit = math.ceil(Fraction(7, 10) * asked.numel() / experts)
    expected = first_come(asked.T.flatten(), lambda _: limit).view(top_k, -1).T
    assert (expected < 0).any()
    assert torch.equal(torch.cat([found[each][name][0] for found in world]), expected)
    for found, part in zip(world, logits, strict=True):
        products = F.one_hot(part.argmax(1), experts).sum(0) * part.softmax(1).sum(0)
        torch.testing.assert_close(found[each][name][1], experts * products.sum() / max(len(part), 1) ** 2)


def test_a_policy_sees_all_counts_and_its_experts_become_local(world):
    size, results = len(world), [found["topology"] for found in world]
    sent, received = (torch.stack([found["counts"][i] for found in results]).view(size, size, 4) for i in (1, 2))
    busiest = sent.sum(0).argmax()
    for rank, (found, logits) in enumerate(zip(results, all_logits(size, 4), strict=True)):
        ((seen_sent, seen_received, rest),) = found["calls"]
        assert (seen_sent.tolist(), seen_received.tolist()) == (sent.tolist(), received.tolist())
        assert (found["node"], rest) == (rank // (size // 2), (4, size, 4 * size, True))
        remote = torch.arange(4 * size) // (2 * size) != found["node"]
        remote[busiest] = False
        assert torch.equal(found["ids"], logits.masked_fill(remote, -torch.inf).topk(2).indices)


def test_slices_equal_the_whole_batch_and_lose_no_token(world):
    whole, parts = sliced(torch.device("cpu")), [found["slices"] for found in world]
    for part in parts:
        torch.testing.assert_close((part["y"], part["dx"]), (whole["y"], whole["dx"]))
        assert "do not divide 15 tokens" in part["odd"]
    torch.testing.assert_close(sum(part["grads"] for part in parts), whole["grads"])
