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


def gate(logits, selection, weighing, bias=None, mask=None, counted="chosen", sequences=1):
    """The results, and a function from their gradients to that of the logits."""
    *results, notes = extension.gate(logits, bias, mask, *selection, *weighing, counted, sequences)

    def grad(d_weights=None, d_balance=None, d_z=None):
        return extension.gate_grad(d_weights, d_balance, d_z, logits, notes, selection.top_k, *weighing, sequences)

    return *results, grad


def exact_scores(exact, score):
    formulas = {"softmax": exact.softmax(1), "sigmoid": exact.sigmoid(), "sqrt_softplus": F.softplus(exact).sqrt()}
    return formulas.get(score, exact)


@every_shape
@every_score
@pytest.mark.parametrize("renormalize", [False, True])
def test_weights_and_their_gradient(num_experts, selection, score, renormalize, device):
    logits, bias = torch.randn(21, num_experts, device=device) * 2, torch.randn(num_experts, device=device) / 9
    logits = logits.abs() + 0.1 if score == "identity" else logits
    mask, weighing = torch.arange(21, device=device) % 4 > 0, Weighing(score, renormalize, 2.5)
    padded = logits.where(mask[:, None], math.nan)
    experts, weights, *_, grad = gate(padded, selection, weighing, bias, mask)
    assert all(map(torch.equal, (experts, weights), route(padded, selection, weighing, bias, mask)))
    assert torch.equal(experts == -1, ~mask[:, None].expand_as(experts))

    exact, d_weights = logits.double().requires_grad_(), torch.randn_like(weights)
    chosen = exact_scores(exact, score).gather(1, experts.clamp(min=0))
    expected = 2.5 * mask[:, None] * (chosen / chosen.sum(1, keepdim=True) if renormalize else chosen)
    assert relative_error(weights, expected) < 1e-6
    d_logits = grad(d_weights.where(mask[:, None], math.nan))
    # Against the size of what came in: a lone renormalised weight's gradient is all cancellation.
    error = (d_logits - torch.autograd.grad(expected, exact, d_weights.double())[0]).norm() / d_weights.norm()
    assert error < (1e-5 if score == "identity" else 2e-6)


def check_losses(num_experts, selection, score, counted, sequences, length, device):
    logits, bias = (
        torch.randn(sequences * length, num_experts, device=device) * 2,
        torch.randn(num_experts, device=device),
    )
    mask = torch.rand(sequences, length, device=device) > 0.2
    mask[0, 0], mask[1::3] = True, False
    arguments = (
        logits.where(mask.view(-1, 1), math.nan),
        selection,
        Weighing(score),
        bias,
        mask.flatten(),
        counted,
        sequences,
    )
    experts, _, demand, balance, z, grad = gate(*arguments)
    assert torch.equal(demand, experts[mask.flatten()].flatten().bincount(minlength=num_experts))

    exact = logits.double().requires_grad_()
    unbiased = SCORES[score](logits).argsort(dim=1, descending=True, stable=True)[:, : selection.top_k]
    ids = {"chosen": experts, "first": experts[:, :1], "unbiased": unbiased}[counted].unflatten(0, mask.shape)
    shares = F.normalize(exact_scores(exact, score), p=1).unflatten(0, mask.shape)
    each = [
        num_experts
        * own[real].flatten().bincount(minlength=num_experts).double()
        / own[real].numel()
        @ share[real].mean(0)
        for own, share, real in zip(ids, shares, mask, strict=True)
        if real.any()
    ]
    expected = torch.stack(each).mean(), exact[mask.flatten()].logsumexp(1).square().mean()
    torch.testing.assert_close((balance, z), expected, rtol=2e-6, atol=0, check_dtype=False)
    factor = logits.new_tensor(0.3)
    for actual, loss in zip((grad(None, factor), grad(None, None, factor)), expected, strict=True):
        (wanted,) = torch.autograd.grad(0.3 * loss, exact)
        assert (actual - wanted).norm() < 5e-6 * max(wanted.norm(), len(logits) ** -0.5)  # an even load's is 0
    assert all(torch.equal(torch.stack(gate(*arguments)[3:5]), torch.stack([balance, z])) for _ in range(3))


@every_shape
@pytest.mark.parametrize(
    ("score", "counted", "sequences"),
    [("softmax", "chosen", 1), ("sigmoid", "unbiased", 5), ("sqrt_softplus", "first", 2)],
)
def test_demand_losses_and_their_gradients(num_experts, selection, score, counted, sequences, device):
    check_losses(num_experts, selection, score, counted, sequences, 19, device)


@pytest.mark.parametrize(("sequences", "length"), [(1, 1), (1, 20011), (3, 4099), (1500, 1), (300, 67)])
def test_losses_over_many_blocks(sequences, length, device):
    check_losses(72, Selection(6, 8, 4, 2), "sigmoid", "unbiased", sequences, length, device)


def test_only_padding_gives_zeros(device):
    logits, one = torch.full((6, 8), math.nan, device=device), torch.ones((), device=device)
    _, weights, *totals, grad = gate(logits, Selection(2), Weighing("softmax"), None, logits[:, 0] > 0, sequences=2)
    assert not any(each.any() for each in (weights, *totals, grad(weights + 1, one, one)))


def test_a_loss_whose_gradient_is_zero_spreads_no_nan(device):
    logits, zero = torch.tensor([[math.inf, 1.0, 2.0]], device=device), torch.zeros((), device=device)
    _, weights, *_, z, grad = gate(logits, Selection(2), Weighing("sigmoid"))
    assert not z.isfinite()
    assert grad(weights, zero, zero).isfinite().all()


def test_a_renormalised_softmax_survives_underflow_and_minus_infinity(device):
    logits = torch.tensor([[900.0, 1.0, 1.0, 0.0], [0.0, 5.0, -math.inf, -math.inf], [-math.inf] * 4], device=device)
    bias = torch.tensor([-math.inf, 0, 0, 0], device=device)
    experts, weights, *_, grad = gate(logits, Selection(2), Weighing("softmax", True), bias)
    assert (experts[:2].tolist(), weights.tolist()) == ([[1, 2], [1, 2]], [[0.5, 0.5], [1, 0], [0, 0]])
    assert grad(torch.ones_like(weights)).count_nonzero() == 0


@pytest.mark.parametrize("score", ["sigmoid", "sqrt_softplus"])
def test_scores_that_vanish_give_finite_gradients(score, device):
    logits = torch.tensor([[-200.0] * 3, [-200.0, 1.0, 200.0]], device=device)
    _, weights, _, balance, _, grad = gate(logits, Selection(3), Weighing(score, True))
    d_logits = grad(torch.randn_like(weights), torch.ones_like(balance))
    assert weights.isfinite().all()
    assert d_logits.isfinite().all()
    assert d_logits[logits < 0].count_nonzero() == 0


def test_no_tokens(device):
    experts, weights = route(torch.empty(0, 8, device=device), Selection(2, 4, 2, 2), Weighing("softmax"))
    assert experts.shape == weights.shape == (0, 2)
