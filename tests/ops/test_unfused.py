"""The two halves of the experts, with torch between them."""

from functools import partial

import pytest
import torch
from oracle import Case, activate, relative_error

from moelab.ops.experts import unfused_moe


def apart(*, activation, **arguments):
    return unfused_moe(activation=partial(activate, activation=activation), **arguments)


def awkward_case(device, **options):
    """Odd widths, an idle expert, a repeated id and empty slots."""
    case = Case.random(7, 19, 13, 4, 2, out=11, bias=True, device=device, **options)
    case.experts[case.experts == 2] = -1
    case.experts[0], case.experts[1] = -1, 3
    return case


@pytest.mark.parametrize("finish", [None, lambda rows, ids: rows])
def test_output_and_gradients(finish, backend, device, poisoned):
    awkward_case(device).check(backend, function=partial(apart, finish=finish))


@pytest.mark.parametrize("trained", ["x", "w1", "w2", "weights", "b1", "b2"])
def test_one_gradient_alone(trained, device, poisoned):
    case = awkward_case(device, dtype=torch.float64)
    case.check("auto", function=apart, frozen=set(case.inputs) - {trained})


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_bfloat16_at_the_largest_tiles(bias, transposed, device, poisoned):
    case = Case.random(1000, 320, 192, 8, 2, bias=bias, dtype=torch.bfloat16, device=device)
    case.experts[case.experts == 2] = -1
    for name in ("w1", "w2") if transposed else ():
        case.inputs[name] = case.inputs[name].mT.contiguous().mT
    case.check("auto", function=apart)


def test_finish_gets_each_route_s_id_and_may_make_nan_of_an_empty_slot(device):
    case = awkward_case(device)
    finish = lambda rows, ids: rows * (ids[:, None] + 1) * (rows.detach() / rows.detach())  # noqa: E731
    actual = apart(**case.inputs, experts=case.experts, activation="swiglu", finish=finish)
    case.inputs["weights"] *= case.experts + 1
    assert relative_error(actual, case.expected()["y"]) < 1e-5


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(7, 18)}, ValueError, r"expected x \[T, D\].* got x \[7, 18\]"),
        ({"b2": torch.ones(4, 12)}, ValueError, r"b2 \[4, 12\]"),
        ({"weights": torch.ones(7, 3)}, ValueError, r"weights \[7, 3\]"),
        ({"experts": torch.ones(7, 2)}, TypeError, "experts must be one of"),
        ({"x": torch.ones(7, 19).double()}, TypeError, "w1 is torch.float32 but x is torch.float64"),
        ({"activation": "relu"}, ValueError, r"must give \[R, I\] = \[14, 13\], got \[14, 26\]"),
    ],
)
def test_bad_operands(change, error, message):
    case = awkward_case("cpu")
    with pytest.raises(error, match=message):
        apart(**(case.inputs | {"experts": case.experts, "activation": "swiglu"} | change))
