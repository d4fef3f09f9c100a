"""The fused router: ids against plain Python, weights and gradients against float64. On the CPU the twin serves it."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import relative_error

from moelab.kernels.cuda import routing as extension
from moelab.kernels.reference.router import SCORES
from moelab.ops.router import Selection, Weighing

pytestmark = pytest.mark.usefixtures("extension_loaded", "poisoned")
every_score = pytest.mark.parametrize("score", SCORES)
# Experts and selection: each width that the kernel is compiled for, and groups below, at and above a warp's 32.
SHAPES = [
    (1, Selection(1)),
    (8, Selection(8)),
    (33, Selection(2, by_logit=True)),
    (60, Selection(4, 3, 2, 2)),
    (128, Selection(40)),
    (160, Selection(6, 8, 3, 1)),
    (256, Selection(8, 8, 4, 2)),
    (384, Selection(8, 32, 5, 2)),
    (1000, Selection(70, 50, 4, 2)),
    (1024, Selection(3, 1024, 9, 1)),
]
every_shape = pytest.mark.parametrize(("num_experts", "selection"), SHAPES, ids=[str(size) for size, _ in SHAPES])


def ranked(row):
    """Best first: NaN above all, and the lowest id in a tie."""
    return sorted(range(len(row)), key=lambda e: (not math.isnan(row[e]), 0 if math.isnan(row[e]) else -row[e], e))


def choose(keys, selection):
    groups = keys.view(selection.num_groups, -1)
    strengths = torch.stack([group[ranked(group.tolist())[: selection.group_k]].sum() for group in groups])
    allowed = ranked(strengths.tolist())[: selection.top_groups]
    row = [key if e // groups.shape[1] in allowed else -math.inf for e, key in enumerate(keys.tolist())]
    return ranked(row)[: selection.top_k]


def route(logits, selection, weighing, bias=None, mask=None):
    return extension.route(logits, bias, mask, *selection, *weighing)


@every_shape
@every_score
def test_ids_are_those_of_torchs_own_scores(num_experts, selection, score, device):
    logits, bias = torch.randn(num_experts, 19, device=device).T * 3, torch.randn(num_experts, device=device) / 9
    keys = ((logits if selection.by_logit else SCORES[score](logits)) + bias).cpu()
    experts, _ = route(logits, selection, Weighing(score), bias)
    assert experts.tolist() == [choose(row.contiguous(), selection) for row in keys]


@every_shape
def test_ties_infinities_and_nan_still_give_distinct_ids(num_experts, selection, device):
    palette = torch.tensor([-0.0, 0.0, -1.0, 1.0, 1.0, -math.inf, math.inf, math.nan, -math.nan])
    rows = [palette[torch.randint(stop, (num_experts,))] for stop in range(1, 10)]
    values = torch.stack(rows + [value.expand(num_experts) for value in palette])
    experts, _ = route(values.to(device), selection, Weighing())
    assert experts.tolist() == [choose(row, selection) for row in values]


@pytest.mark.gpu
@every_score
@pytest.mark.parametrize("num_experts", [8, 100, 256, 1024])
def test_scores_have_the_bits_of_torchs(score, num_experts, device):
    logits = torch.randn(64, num_experts, device=device) * torch.logspace(-3, 2, 64, device=device)[:, None]
    experts, weights = route(logits, Selection(num_experts), Weighing(score))
    assert torch.equal(weights, SCORES[score](logits).gather(1, experts))


@every_shape
@every_score
@pytest.mark.parametrize("renormalize", [False, True])
def test_weights_and_their_gradient(num_experts, selection, score, renormalize, device):
    logits = torch.randn(21, num_experts, device=device) * 2
    logits = logits.abs() + 0.1 if score == "identity" else logits
    mask, weighing = torch.arange(21, device=device) % 4 > 0, Weighing(score, renormalize, 2.5)
    padded = logits.where(mask[:, None], math.nan)
    experts, weights = route(padded, selection, weighing, torch.randn(num_experts, device=device) / 9, mask)
    assert torch.equal(experts == -1, ~mask[:, None].expand_as(experts))

    exact, d_weights = logits.double().requires_grad_(), torch.randn_like(weights)
    formulas = {"softmax": exact.softmax(1), "sigmoid": exact.sigmoid(), "sqrt_softplus": F.softplus(exact).sqrt()}
    chosen = formulas.get(score, exact).gather(1, experts.clamp(min=0))
    expected = 2.5 * mask[:, None] * (chosen / chosen.sum(1, keepdim=True) if renormalize else chosen)
    assert relative_error(weights, expected) < 1e-6
    d_logits = extension.route_grad(d_weights.where(mask[:, None], math.nan), padded, experts, weights, *weighing)
    # Against the size of what came in: a lone renormalised weight's gradient is all cancellation.
    error = (d_logits - torch.autograd.grad(expected, exact, d_weights.double())[0]).norm() / d_weights.norm()
    assert error < (1e-5 if score == "identity" else 2e-6)


def test_a_renormalised_softmax_survives_underflow_and_minus_infinity(device):
    logits = torch.tensor([[900.0, 1.0, 1.0, 0.0], [0.0, 5.0, -math.inf, -math.inf], [-math.inf] * 4], device=device)
    bias = torch.tensor([-math.inf, 0, 0, 0], device=device)
    weighing = Weighing("softmax", True)
    experts, weights = route(logits, Selection(2), weighing, bias)
    assert (experts[:2].tolist(), weights.tolist()) == ([[1, 2], [1, 2]], [[0.5, 0.5], [1, 0], [0, 0]])
    assert extension.route_grad(torch.ones_like(weights), logits, experts, weights, *weighing).count_nonzero() == 0


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_scores_that_vanish_give_finite_gradients(score, device):
    logits, weighing = torch.tensor([[-200.0] * 3, [-200.0, 1.0, 200.0]], device=device), Weighing(score, True)
    experts, weights = route(logits, Selection(3), weighing)
    d_logits = extension.route_grad(torch.randn_like(weights), logits, experts, weights, *weighing)
    assert weights.isfinite().all()
    assert d_logits.isfinite().all()
    assert d_logits[logits < 0].count_nonzero() == 0


def test_no_tokens(device):
    logits = torch.empty(0, 8, device=device)
    experts, weights = route(logits, Selection(2, 4, 2, 2), Weighing("softmax"))
    assert experts.shape == weights.shape == (0, 2)
    assert extension.route_grad(weights, logits, experts, weights, *Weighing("softmax")).shape == (0, 8)
