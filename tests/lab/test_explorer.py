"""The explorer without a browser, and the batch that it routes."""

import base64
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moelab
from moelab.lab.study.plots.batch import LoadPicture
from moelab.lab.trial import route_batch

WIDGET = "application/vnd.jupyter.widget-view+json"


@pytest.fixture(scope="module")
def picture():
    return LoadPicture()


@pytest.fixture
def explorer():
    pytest.importorskip("ipywidgets")
    from moelab.lab.study.explorer import Explorer

    return Explorer


@given(st.integers(2, 32), st.integers(1, 2), st.floats(0.25, 4), st.floats(0, 2))
def test_top_k_drops_exactly_what_overflows(num_experts, top_k, factor, skew):
    outcome = route_batch("topk", num_experts, top_k, factor, skew, tokens=128)
    assert outcome.demand.sum() == 128 * top_k
    assert outcome.capacity == pytest.approx(factor * top_k * 128 / num_experts + 0.5, abs=0.501)
    assert outcome.served.tolist() == np.minimum(outcome.demand, outcome.capacity).tolist()
    assert outcome.drop_rate == pytest.approx(1 - outcome.per_token.mean() / top_k)


@pytest.mark.parametrize("gate", moelab.gates.names())
def test_the_bars_of_every_preset_are_its_counts(gate, picture):
    for num_experts, top_k, skew in ((2, 1, 0.0), (6, 5, 2.0), (24, 3, 1.0)):
        outcome = route_batch(gate, num_experts, top_k, None if gate == "token_rounding" else 0.75, skew, tokens=256)
        assert outcome.served.sum() == outcome.per_token.sum() > 0
        experts, tokens = picture.draw(outcome, gate).axes
        served, dropped, demand = (patch.get_data().values[::2] for patch in experts.patches)
        assert np.array_equal([served, dropped - served, demand], [outcome.served, outcome.dropped, outcome.demand])
        assert max(*dropped, *demand) < experts.get_ylim()[1]
        shares = tokens.patches[0].get_data().values[::2]
        assert shares @ np.arange(len(shares)) == pytest.approx(outcome.per_token.mean())


@pytest.mark.parametrize("gate", ["topk", "hash"])
def test_skew_unbalances_the_load(gate):
    even, skewed = (route_batch(gate, 16, 2, math.inf, skew).served_violation for skew in (0, 2))
    assert even < 0.5 < 2 < skewed


def test_a_batch_repeats_and_leaves_the_callers_random_numbers_alone():
    first = route_batch("gshard", 8, 2, None, 1.0)
    state = torch.manual_seed(1).get_state()
    assert route_batch("gshard", 8, 2, None, 1.0).served.tolist() == first.served.tolist()
    assert torch.equal(torch.get_rng_state(), state)
    assert route_batch("gshard", 8, 2, None, 1.0, seed=1).served.tolist() != first.served.tolist()


def test_a_refused_setting_replaces_the_picture_with_the_reason(explorer):
    shown = explorer("topk")
    shown.controls["num_experts"].value = 2
    before = bytes(shown.image.value)
    shown.controls["top_k"].value = 3
    assert (bytes(shown.image.value), shown.image.layout.display) == (b"", "none")
    assert "must be from 1 to 2, got 3" in shown.message.value
    shown.controls["top_k"].value = 2
    assert (bytes(shown.image.value), shown.image.layout.display, shown.message.value) == (before, None, "")


def test_a_gates_warning_is_shown_beside_the_picture(explorer):
    def constant(dim, num_experts, top_k):
        return moelab.gates.create("topk", dim, num_experts, 1, renormalize=True)

    shown = explorer(constant=constant)
    assert shown.image.value
    assert "makes every weight constant" in shown.message.value


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        (lambda *_, **__: {}["<b>"], "KeyError: '&lt;b&gt;'"),
        (lambda *_, **__: torch.nn.Identity(), "only a moelab.gates.Gate can route given logits, got Identity"),
    ],
)
def test_a_broken_gate_of_the_users_gives_a_message(explorer, factory, reason):
    shown = explorer(mine=factory)
    assert reason in shown.message.value
    assert "image/png" not in shown._repr_mimebundle_()


@pytest.mark.parametrize("live", [True, False])
def test_a_viewer_without_a_kernel_gets_a_picture(explorer, live):
    bundle = explorer(live=live)._repr_mimebundle_()
    assert base64.b64decode(bundle["image/png"]).startswith(b"\x89PNG")
    assert (WIDGET in bundle) == live


def test_an_unknown_gate_is_refused(explorer):
    with pytest.raises(ValueError, match=r"gate must be one of 'topk', .*got 'top2'"):
        explorer("top2")
