"""BASE's prices against float64, and its auction against one in plain Python. On the CPU the twins serve."""

import numpy as np
import pytest
import torch

from moelab.kernels.cuda import routing as extension
from moelab.kernels.reference import assignment

pytestmark = pytest.mark.usefixtures("extension_loaded", "poisoned")


@pytest.mark.parametrize("rounds", [1, 2, 64])
@pytest.mark.parametrize(("tokens", "num_experts"), [(1, 1), (300, 5), (4099, 16), (2049, 1024)])
def test_prices_are_those_of_float64(tokens, num_experts, rounds, device):
    gains, shares = torch.randn(tokens, num_experts) + torch.randn(num_experts), torch.rand(tokens).round() + 0.5
    shares *= num_experts / shares.sum()
    found = extension.prices(gains.to(device).T, shares.to(device), rounds).cpu()
    expected = assignment.prices(gains.double().T, shares.double(), rounds)
    assert (found - expected).norm() <= 1e-4 * expected.norm()
    assert (found - expected).std(correction=0) <= 1e-4 * expected.std(correction=0)  # only their differences choose


def test_prices_even_the_load(device):
    gains = (torch.randn(8, 8000) + 2 * torch.randn(8, 1)).to(device)
    prices = extension.prices(gains, torch.full((8000,), 1e-3, device=device), 64)
    assert (gains.argmax(0).bincount() - 1000).abs().max() > 1000
    assert ((gains - prices[:, None]).argmax(0).bincount() - 1000).abs().max() <= 20


def plain_auction(gains, real, limit, rounds):
    prices, bidders = np.zeros(gains.shape[1], np.float32), [[] for _ in gains[0]]
    waiting = np.flatnonzero(real).tolist()
    for _ in range(rounds):
        for token in waiting:
            offers = gains[token] - prices
            favourite, second = offers.argmax(), np.sort(np.append(offers, np.float32(-np.inf)))[-2]
            bidders[favourite].append((-(prices[favourite] + offers[favourite] - second + np.float32(0.01)), token))
        waiting = []
        for expert, queue in enumerate(bidders):
            queue.sort()
            if len(queue) >= limit:
                prices[expert] = -queue[limit - 1][0]
                waiting += [token for _, token in queue[limit:]]
                del queue[limit:]
    won = {token: expert for expert, queue in enumerate(bidders) for _, token in queue}
    return [won.get(token, -1) for token in range(len(gains))]


@pytest.mark.parametrize("rounds", [1, 5])
@pytest.mark.parametrize("kinds", [1, 7, None], ids=["equal", "few kinds", "distinct"])
@pytest.mark.parametrize(("tokens", "num_experts"), [(1, 1), (3, 8), (300, 5), (1500, 1024), (9001, 16)])
def test_each_expert_keeps_its_highest_bids(tokens, num_experts, kinds, rounds, device):
    gains = torch.randn(tokens, num_experts) + torch.randn(num_experts)
    gains, real = gains[torch.arange(tokens) % (kinds or tokens)], torch.arange(tokens) % 11 != 2
    limit = -(-real.sum() // num_experts)
    won = extension.auction(gains.to(device), real.to(device), limit.to(device), rounds)
    assert won.tolist() == plain_auction(gains.numpy(), real.numpy(), int(limit), rounds)
