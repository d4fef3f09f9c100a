"""Pruning and SWIPE, against queues in plain Python. On the CPU the twins serve the operators."""

import pytest
import torch

from moelab.kernels.cuda import routing as extension

pytestmark = pytest.mark.usefixtures("extension_loaded", "poisoned")


def skewed_ids(shape, num_experts):
    return (torch.rand(shape) ** 3 * num_experts).long().where(torch.rand(shape) > 0.1, -1)


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("same_limit", [False, True])
@pytest.mark.parametrize(
    ("tokens", "top_k", "num_experts"), [(0, 2, 4), (1, 1, 1), (300, 3, 5), (1024, 8, 1024), (9001, 2, 70)]
)
def test_prune_serves_each_queue_up_to_its_limit(tokens, top_k, num_experts, same_limit, shuffled, device):
    ids, mean = skewed_ids((top_k, tokens), num_experts).T, tokens * top_k // num_experts
    limits = torch.randint(0, 2 * mean + 1, (num_experts,), device=device)
    limits = limits.new_tensor(mean).expand(num_experts) if same_limit else limits
    order = torch.randperm(ids.numel()) if shuffled else torch.arange(ids.numel()).view_as(ids).T.flatten()
    expected, left = ids.flatten().tolist(), limits.tolist()
    for route in order.tolist():
        if (expert := expected[route]) >= 0:
            left[expert] -= 1
            expected[route] = expert if left[expert] >= 0 else -1
    served = extension.prune(ids.to(device), limits, order.to(device) if shuffled else None)
    assert (served.flatten().tolist(), served.shape) == (expected, ids.shape)


@pytest.mark.parametrize("slack", [0, 7])
@pytest.mark.parametrize(
    ("tokens", "num_ranks", "experts_each"), [(0, 2, 2), (1, 1, 3), (300, 4, 2), (3000, 1024, 1), (9001, 40, 3)]
)
def test_swipe_over_three_processes_equals_one_queue(tokens, num_ranks, experts_each, slack, device):
    ids, local = skewed_ids((3, tokens), num_ranks * experts_each), experts_each - 1
    asked = torch.stack([(row[row >= 0] // experts_each).bincount(minlength=num_ranks) for row in ids])
    room = torch.randint(0, slack + 1, (num_ranks,)) + -(-asked.sum() // num_ranks)
    expected, left, displaced = ids.flatten().tolist(), room.tolist(), []
    for route, expert in enumerate(expected):
        if expert >= 0 and left[expert // experts_each]:
            left[expert // experts_each] -= 1
        elif expert >= 0:
            displaced.append(route)
    for route in displaced:
        refuge = next(rank for rank, free in enumerate(left) if free)
        expected[route], left[refuge] = refuge * experts_each + local, left[refuge] - 1
    assert displaced or tokens < 2

    ids, room, asked = ids.to(device), room.to(device), asked.to(device)
    results = [extension.swipe(ids[i], room, asked[:i].sum(0), asked.sum(0), experts_each, local) for i in range(3)]
    assert torch.cat([moved for moved, _ in results]).tolist() == expected
    assert [rest.tolist() for _, rest in results] == [left] * 3
