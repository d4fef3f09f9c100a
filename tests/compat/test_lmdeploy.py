"""lmdeploy's calls against loops that follow its contract."""

import inspect
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from eight_bit import loop, need, real_rows, real_weight
from oracle import TOLERANCE, Case, relative_error

from moelab.compat import lmdeploy

EIGHT_BIT = [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2]


def test_the_arguments_are_upstreams():
    shard = "expert_offset=0 num_experts=None renormalize=False"
    assert {
        name: " ".join(
            key if parameter.default is parameter.empty else f"{key}={parameter.default}"
            for key, parameter in inspect.signature(getattr(lmdeploy, name)).parameters.items()
        )
        for name in lmdeploy.__all__
    } == {
        "fused_moe_kernel_launcher": "A B C sorted_idx exp_start exp_end bias=None top_k=1 num_tokens=None "
        "expert_offset=0 reindex_a=True reindex_c=True",
        "fused_moe": f"hidden_states w1 w2 topk_weights topk_ids topk w1_bias=None w2_bias=None {shard} act_func=None",
        "fused_moe_w8a8": "input input_scale w1 w1_scale w2 w2_scale topk_weights topk_ids topk "
        f"out_dtype=torch.float16 quant_dtype=torch.int8 {shard}",
        "per_token_quant_int8": "x eps quant_dtype=torch.int8",
        "per_channel_quant": "x dtype",
    }


def launcher_inputs(device, reindex_a=True, offset=0):
    """Routes to 6 experts, of which 4 are local. Expert 2 is idle, and expert 3 has more rows than there are tokens."""
    ids = torch.tensor([0, 1, 3, 3, 3, 3, 3, 4, 5])[torch.randint(9, (50 * 3,))].to(device)
    counts = torch.bincount(ids, minlength=6)
    A, B = torch.randn(50, *([] if reindex_a else [3]), 32).half(), torch.randn(4, 48, 32).half()
    return {
        "A": A.to(device),
        "B": B.to(device),
        "C": torch.full((50, 3, 64), 7.0, dtype=torch.float16, device=device)[..., :48],
        "sorted_idx": ids.argsort(),
        "exp_start": counts.cumsum(0) - counts,
        "exp_end": counts.cumsum(0),
        "top_k": 3,
        "expert_offset": offset,
        "reindex_a": reindex_a,
    }


@pytest.mark.parametrize(
    ("reindex_a", "reindex_c", "offset"), [(True, False, 0), (False, True, 0), (True, True, 2), (False, False, 2)]
)
@pytest.mark.usefixtures("auto_and_triton", "poisoned")
def test_the_launcher_fills_its_experts_rows_and_no_others(reindex_a, reindex_c, offset, device):
    given, bias = launcher_inputs(device, reindex_a, offset), torch.randn(4, 48, device=device).half()
    if offset:  # ranges need be neither adjacent nor in order
        given["exp_start"], given["exp_end"] = given["exp_start"].flip(0) + 1, given["exp_end"].flip(0)
    A, expected, routes = (
        given["A"].view(-1, 32).double(),
        given["C"].double().flatten(0, 1),
        given["sorted_idx"].tolist(),
    )
    for expert in range(4):
        for position in range(given["exp_start"][expert + offset], given["exp_end"][expert + offset]):
            row = given["B"][expert].double() @ A[routes[position] // 3 if reindex_a else position] + bias[expert]
            expected[routes[position] if reindex_c else position] = row
    assert lmdeploy.fused_moe_kernel_launcher(**given, bias=bias, num_tokens=1, reindex_c=reindex_c) is None
    actual, untouched = given["C"].flatten(0, 1), (expected == 7).all(1)
    assert relative_error(actual, expected) < TOLERANCE[torch.float16]
    assert untouched.any()
    assert (actual[untouched] == 7).all()


@pytest.mark.parametrize(
    ("routes", "starts", "ends", "expected"),
    [
        ([0, 1, 2, 3], [0, 1, 4], [2, 4, 4], [1, 2, 2, 2]),
        ([0, 1, 2, 3], [0, 1, 3], [4, 2, 0], [1, 1, 1, 1]),
        ([0, 1, 2, 3], [-9, 3, 3], [1, 3, 2**40], [1, -7, -7, 3]),
    ],
    ids=["overlapping", "nested", "ranges outside"],
)
@pytest.mark.usefixtures("auto_and_triton", "poisoned")
def test_the_launcher_writes_a_row_only_from_an_owner_and_a_token(routes, starts, ends, expected, device):
    A, C = torch.ones(4, 1, device=device), torch.full((4, 1), -7.0, device=device)
    B, lists = A.new_tensor([1, 2, 3]).view(3, 1, 1), (torch.tensor(n, device=device) for n in (routes, starts, ends))
    lmdeploy.fused_moe_kernel_launcher(A, B, C, *lists, reindex_c=False)
    assert C.flatten().tolist() == expected


def routed(device, **options):
    case = Case.random(20, 32, 48, 8, 3, out=16, dtype=torch.float16, device=device, **options)
    return case, case.inputs["x"], case.inputs["weights"]


@pytest.mark.parametrize(
    ("act_func", "renormalize"),
    [(None, False), (None, True), (lambda pre: F.gelu(pre[:, :48]) * pre[:, 48:], True)],
    ids=["swiglu", "renormalised", "own"],
)
@pytest.mark.usefixtures("auto_and_triton", "poisoned")
def test_fused_moe_whole_and_in_shards(act_func, renormalize, device):
    case, x, weights = routed(device, bias=True, activation="geglu" if act_func else "swiglu")
    if renormalize:
        case.inputs["weights"] = weights / weights.sum(1, keepdim=True)

    def shard(start, stop, **options):
        w1, w2, b1, b2 = (case.inputs[name][start:stop].requires_grad_() for name in ("w1", "w2", "b1", "b2"))
        options |= {"expert_offset": start, "renormalize": renormalize, "act_func": act_func}
        return lmdeploy.fused_moe(x, w1, w2, weights, case.experts, 3, b1, b2, **options)

    expected = case.expected()["y"]
    with torch.autocast(device.type, torch.bfloat16):
        whole = shard(0, 8)
    assert (whole.dtype, whole.requires_grad) == (torch.float16, False)
    assert relative_error(whole, expected) < TOLERANCE[torch.float16]
    assert relative_error(shard(0, 3, num_experts=8) + shard(3, 8, num_experts=8), expected) < TOLERANCE[torch.float16]


@pytest.mark.parametrize("act_func", [None, lambda pre: pre[:, :48]], ids=["swiglu", "own"])
def test_no_tokens_and_zero_weights(act_func, device):
    case, x, weights = routed(device)
    call = partial(lmdeploy.fused_moe, w1=case.inputs["w1"], w2=case.inputs["w2"], topk=3, act_func=act_func)
    assert call(x[:0], topk_weights=weights[:0], topk_ids=case.experts[:0]).shape == (0, 16)
    assert call(x, topk_weights=0 * weights, topk_ids=case.experts, renormalize=True).count_nonzero() == 0


def test_a_bias_may_be_wider_than_the_tokens(device):
    case, x, weights = routed(device, bias=True)
    w1, w2, b1, b2 = (case.inputs[name] for name in ("w1", "w2", "b1", "b2"))
    y = lmdeploy.fused_moe(x, w1, w2, weights, case.experts, 3, b1.float(), b2.float())
    assert relative_error(y, case.expected()["y"]) < TOLERANCE[torch.float16]
    given = launcher_inputs(device, offset=2)
    lmdeploy.fused_moe_kernel_launcher(**given | {"A": given["A"] * 0}, bias=torch.ones(4, 48, device=device))
    assert given["C"].unique().tolist() == [1, 7]


def quantized(weight, dtype):
    values, scales = lmdeploy.per_channel_quant(weight.flatten(0, 1), dtype)
    return values.view(weight.shape), scales.view(*weight.shape[:2], 1)


@pytest.mark.parametrize("dtype", EIGHT_BIT)
@pytest.mark.parametrize(("offset", "count"), [(0, 8), (2, 5)])
@pytest.mark.usefixtures("auto_and_triton", "poisoned")
@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter, on rows that no route fills
def test_w8a8(dtype, offset, count, device):
    need(dtype, device)
    case, x, weights = routed(device)
    x[0] = 0
    tokens = lmdeploy.per_token_quant_int8(x, 1e-7, dtype)
    w1, w2 = (quantized(case.inputs[name][offset : offset + count], dtype) for name in ("w1", "w2"))
    real = real_rows(*tokens), real_weight(*w1, blocked=False), real_weight(*w2, blocked=False)
    expected = loop(*real, case.experts - offset, weights / weights.sum(1, keepdim=True), dtype)
    call = partial(lmdeploy.fused_moe_w8a8, *tokens, *w1, *w2, weights, case.experts, 3, quant_dtype=dtype)
    y = call(out_dtype=torch.float32, expert_offset=offset, num_experts=8, renormalize=True)
    assert relative_error(y, expected) < 2e-3  # a tie in rounding may fall the other way
    assert y[0].count_nonzero() == 0
    assert call(num_experts=8).dtype == torch.float16


@pytest.mark.usefixtures("auto_and_triton")
def test_the_two_quantisers_round_ties_as_upstreams_do(device):
    x = torch.tensor([[254, 1, -1, 5], [0, 0, 0, 0]], dtype=torch.float16, device=device)
    values, scales = lmdeploy.per_token_quant_int8(x[None], 0.127)
    assert values.tolist() == [[[127, 1, -1, 3], [0, 0, 0, 0]]]
    assert (scales.shape, scales.dtype) == ((1, 2, 1), torch.float32)
    assert scales.flatten().tolist() == pytest.approx([2, 0.001])
    values, scales = lmdeploy.per_channel_quant(x, torch.int8)
    assert values.tolist() == [[127, 0, 0, 2], [0, 0, 0, 0]]
    assert (scales[0].tolist(), scales[1] > 0) == ([2], True)
    assert [part.shape for part in lmdeploy.per_token_quant_int8(x[:0], 1e-7)] == [(0, 4), (0, 1)]


def whole_path(device):
    """A call of everything that runs at inference time, and an input to change."""
    (case, x, weights), given = routed(device), launcher_inputs(device)
    w1, w2 = (quantized(case.inputs[name], torch.int8) for name in ("w1", "w2"))

    def call():
        lmdeploy.fused_moe_kernel_launcher(**given)
        own = lmdeploy.fused_moe(x, case.inputs["w1"], case.inputs["w2"], weights, case.experts, 3, act_func=half)
        tokens = lmdeploy.per_token_quant_int8(x, 1e-7)
        return given["C"].clone(), own, lmdeploy.fused_moe_w8a8(*tokens, *w1, *w2, weights, case.experts, 3)

    def half(pre):
        return pre[:, :48]

    return call, case.experts


def test_compiles_as_one_graph(device):
    call, _ = whole_path(device)
    assert all(map(torch.equal, torch.compile(call, fullgraph=True, backend="aot_eager")(), call()))


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routes(device):
    call, experts = whole_path(device)
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = call()
    experts.random_(8)
    graph.replay()
    assert all(map(torch.equal, results, call()))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"topk": 2}, r"must be \[M, topk=2\], got \[20, 3\]"),
        ({"expert_offset": 1}, "8 experts from expert_offset=1 do not fit among 8"),
        ({"hidden_states": torch.ones(19, 32).half()}, r"M = 20, got \[19, 32\]"),
        ({"act_func": lambda pre: pre}, r"\[60, 48\], got \[60, 96\]"),
        ({"act_func": lambda pre: pre[:5, :48]}, r"act_func must return 60 rows, got shape \[5, 48\]"),
        ({"act_func": lambda pre: None}, "the result of act_func must be a tensor, got NoneType"),
        ({"act_func": lambda pre: pre[:, :48].float()}, "act_func must return w2's torch.float16, got torch.float32"),
        (
            {"act_func": lambda pre: pre[:, :48], "w2": torch.ones(4, 16, 48).half()},
            r"w1 \[8, 96, 32\], w2 \[4, 16, 48\]",
        ),
        ({"act_func": lambda pre: pre[:, :48], "topk_weights": torch.ones(20, 3).int()}, "topk_weights .* torch.int32"),
        ({"num_experts": "8"}, "num_experts must be an integer, got '8'"),
        ({"w1": torch.tensor(1.0)}, r"w1 must be \[E, 2I, K\], got \[\]"),
    ],
)
def test_bad_arguments_of_fused_moe_are_named(changes, message):
    case, x, weights = routed("cpu")
    given = {"hidden_states": x, "w1": case.inputs["w1"], "w2": case.inputs["w2"], "topk_weights": weights}
    with pytest.raises((TypeError, ValueError), match=message):
        lmdeploy.fused_moe(**given | {"topk_ids": case.experts, "topk": 3} | changes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"expert_offset": 3}), "do not fit among 6"),
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"C": given["A"]}), "A, B and C must be"),
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"C": given["C"].int()}), "C must .* torch.int32"),
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"B": given["B"].float()}), "B is torch.float32"),
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"exp_end": torch.tensor(6)}), r"and \[\]"),
        (lambda given: lmdeploy.fused_moe_kernel_launcher(**given | {"A": given["A"][:0]}), "the rows of A that"),
        (lambda given: lmdeploy.per_channel_quant(given["B"], torch.int8), r"got shape \[4, 48, 32\]"),
        (lambda given: lmdeploy.per_token_quant_int8(given["A"], 1e-7, torch.int16), "got torch.int16"),
        (lambda given: lmdeploy.per_token_quant_int8(given["A"], -1), "eps must be .* got -1"),
    ],
)
def test_other_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(launcher_inputs("cpu"))
