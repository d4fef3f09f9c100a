"""The tanh GELU, which the extension lacks and leaves to Triton."""

from functools import partial

import oracle
import pytest
import torch
import torch.nn.functional as F
from oracle import TOLERANCE, Case, relative_error

NAMES = ["gelu_tanh", "geglu_tanh"]


@pytest.fixture(autouse=True)
def _known_to_the_oracle(monkeypatch):
    monkeypatch.setitem(oracle.PLAIN, "gelu_tanh", partial(F.gelu, approximate="tanh"))
    monkeypatch.setitem(oracle.GATED, "geglu_tanh", partial(F.gelu, approximate="tanh"))


@pytest.mark.parametrize(("activation", "scale"), [("gelu_tanh", 1), ("geglu_tanh", 1), ("gelu_tanh", 1000)])
@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_output_and_gradients(activation, scale, backend, device, poisoned):
    case = Case.random(6, 16, 16, 2, 1, activation=activation, device=device)
    case.inputs["x"] *= scale
    case.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 600])
@pytest.mark.parametrize("activation", NAMES)
def test_operands_that_suit_the_extension(activation, tokens, device):
    case = Case.random(tokens, 128, 64, 8, 2, activation=activation, dtype=torch.bfloat16, device=device)
    case.check("auto")
    assert relative_error(case.forward("auto"), case.expected()["y"]) < TOLERANCE[torch.bfloat16]
