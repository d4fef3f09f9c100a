from itertools import product

import numpy as np
import pandas as pd
import pytest

from moelab.lab.study.laws import Law, within_sizes

ACTIVE, EXPERTS = np.array([*product([1e6, 4e6, 16e6], [1, 2, 4, 8, 16, 32, 64])]).T
TRUE = {"a": -0.082, "b": -0.108, "c": 0.009, "d": 1.104, "start": 2.0, "limit": 10**2.5}


def true_loss(active, experts, **changes):
    a, b, c, d, start, limit = (TRUE | changes).values()
    bent = 1 / (1 / (experts - 1 + start * limit / (limit - start)) + 1 / limit)
    return 10**d * active**a * bent ** (b + c * np.log10(active))


def test_exact_losses_give_back_the_law_and_predict_a_larger_model():
    law = Law(ACTIVE, EXPERTS, true_loss(ACTIVE, EXPERTS))
    for column in ("value", "low", "high"):
        assert law.coefficients[column].to_dict() == pytest.approx(TRUE)
    assert list(law.predict([1e9, 1e9], [1, 128])["value"]) == pytest.approx(true_loss(1e9, np.array([1, 128])))


def test_a_law_that_levels_off_after_a_few_experts_is_found():
    found = Law(ACTIVE, EXPERTS, true_loss(ACTIVE, EXPERTS, limit=10**0.5)).coefficients["value"]
    assert found.to_dict() == pytest.approx(TRUE | {"limit": 10**0.5})


def test_intervals_hold_the_truth_about_nineteen_times_in_twenty():
    random, held = np.random.default_rng(0), []
    for _ in range(20):
        law = Law(ACTIVE, EXPERTS, true_loss(ACTIVE, EXPERTS) * random.normal(1, 0.002, len(ACTIVE)))
        found, new = law.coefficients, law.predict([64e6], [16]).iloc[0]
        held += [found["low"][name] <= TRUE[name] <= found["high"][name] for name in "abcd"]
        held.append(new["low"] <= true_loss(64e6, 16) * random.normal(1, 0.002) <= new["high"])
        assert found["low"]["c"] > 0
        assert new["high"] < 1.02 * new["low"]
    assert np.mean(held) >= 0.85


def test_within_sizes_a_bend_between_them_leaves_the_experts_terms_exact():
    loss = pd.Series(true_loss(ACTIVE, EXPERTS) * np.where(ACTIVE == 4e6, 0.95, 1))
    assert Law(ACTIVE, EXPERTS, loss).coefficients["low"]["c"] < 0.002
    found = Law(ACTIVE, EXPERTS, within_sizes(pd.Series(ACTIVE), loss)).coefficients
    for name in ("b", "c"):
        assert list(found.loc[name]) == pytest.approx([TRUE[name]] * 3)


@pytest.mark.parametrize("rows", [slice(0, 7), slice(4, 10)])
def test_too_few_models_or_sizes_are_refused(rows):
    with pytest.raises(ValueError, match="over 6 models, of two or more sizes"):
        Law(ACTIVE[rows], EXPERTS[rows], true_loss(ACTIVE, EXPERTS)[rows])
