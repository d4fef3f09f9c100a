"""The tanh GELU, which Triton computes by a sigmoid and which the extension leaves to Triton."""

import pytest
import torch
from oracle import TOLERANCE, Case, relative_error


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
def test_far_from_zero(backend, device):
    case = Case.random(6, 16, 16, 2, 1, activation="gelu_tanh", device=device)
    case.inputs["x"] *= 1000
    case.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 600])
@pytest.mark.parametrize("activation", ["gelu_tanh", "geglu_tanh"])
def test_operands_that_suit_the_extension(activation, tokens, device):
    case = Case.random(tokens, 128, 64, 8, 2, activation=activation, dtype=torch.bfloat16, device=device)
    case.check("auto")
    assert relative_error(case.forward("auto"), case.expected()["y"]) < TOLERANCE[torch.bfloat16]
