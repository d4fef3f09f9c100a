"""`moelab.quantize`, and the call under it."""

import copy
import io
import pickle

import pytest
import torch
from eight_bit import KINDS, bits, loop, need, real_weight, rotated, rounded_rows
from four_bit import real_numbers
from oracle import relative_error
from torch import nn

import moelab
from moelab.kernels.schemes import EIGHT_BIT, FOUR_BIT, Scheme
from moelab.kernels.weight import Weight, quantize_weight
from moelab.layers.experts import Experts
from moelab.ops import backends
from moelab.ops.experts import routed_experts

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # the interpreter, on a NaN
# About twice and 1.4 times what rounding costs here.
ERROR = {"int8": 0.03, "int8_rotated": 0.03, "fp8": 0.09, "fp8_block": 0.09}


@pytest.fixture(params=list(KINDS))
def scheme(request, device):
    need(KINDS[request.param], device)
    return request.param


@pytest.fixture
def x(device):
    return torch.randn(12, 144, device=device)


def build(device, dim=144, hidden_dim=160, **options):
    return moelab.MoE(dim, hidden_dim, 4, **{"top_k": 2, "bias": True} | options).to(device).eval()


class Doubled(Experts):
    def forward(self, x, routing):
        return 2 * super().forward(x, routing)


def saved(module):
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def same_state(first, second):
    return first.keys() == second.keys() and all(
        first[key].dtype == second[key].dtype and torch.equal(bits(first[key]), bits(second[key])) for key in first
    )


@pytest.mark.usefixtures("poisoned")
def test_the_layer_equals_the_loop_on_rounded_numbers(scheme, backend, x, device):
    layer = build(device, backend=backend)
    exact = layer(x).output
    assert moelab.quantize(layer, scheme) is layer
    y, _, routing = layer(x)
    own, blocked = layer.experts, scheme == "fp8_block"
    w1, w2 = real_weight(own.w1_values, own.w1_scales, blocked, 2), real_weight(own.w2_values, own.w2_scales, blocked)
    rotates = scheme == "int8_rotated"
    tokens = rounded_rows(rotated(x) if rotates else x, KINDS[scheme], blocked)
    expected = loop(
        tokens, w1, w2, routing.experts, routing.weights, KINDS[scheme], blocked, own.b1, own.b2, rotates=rotates
    )
    assert relative_error(y, expected) < 2e-3  # a tie in rounding may fall the other way
    assert ERROR[scheme] / 4 < relative_error(y, exact) < ERROR[scheme]


@pytest.mark.usefixtures("poisoned")
def test_zero_rows_give_zero_and_a_nan_stays_in_its_token(scheme, backend, x, device):
    layer, x = build(device, 32, 32, backend=backend, bias=False), x[:, :32]
    with torch.no_grad():
        layer.experts.w1[0], layer.experts.w2[1, 3] = 0, 0
        routing = layer.gate(x)
        x[0], x[1, 30] = 0, torch.nan
        y = moelab.quantize(layer, scheme).experts(x, routing)
    assert y[0].count_nonzero() == 0
    assert y[1].isnan().all()
    assert y[2:].isfinite().all()


@pytest.mark.parametrize("gate", ["llama4", "expert_choice", "gshard"])
@pytest.mark.usefixtures("poisoned")
def test_other_gates_with_padding(gate, backend, x, device):
    layer = build(device, 32, 32, gate=gate, top_k=None, backend=backend)
    x, mask = x[:, :32], torch.arange(12, device=device) % 4 > 0
    x[~mask] = torch.nan
    exact, y = layer(x, mask).output, moelab.quantize(layer)(x, mask).output
    assert relative_error(y, exact) < ERROR["int8"]
    assert y[~mask].count_nonzero() == 0


def test_no_tokens(backend, x, device):
    assert moelab.quantize(build(device, backend=backend))(x[:0]).output.shape == (0, 144)


def test_autocast_sets_the_dtype_of_the_result(scheme, x, device):
    layer = build(device)
    exact = layer(x).output
    with torch.autocast(device.type, torch.bfloat16):
        y = moelab.quantize(layer, scheme)(x).output
    assert y.dtype == torch.bfloat16
    assert relative_error(y, exact) < ERROR[scheme]


def test_every_layer_is_converted_and_tied_experts_stay_tied(device):
    model = nn.Sequential(build(device), nn.Sequential(build(device, shared_experts=1)), build(device))
    model[2].experts = model[0].experts
    moelab.quantize(model)
    assert model[2].experts is model[0].experts
    assert [layer.experts.w2_values.dtype for layer in (model[0], model[1][0])] == [torch.int8] * 2
    assert model[1][0].shared.up.weight.dtype == torch.float32


@pytest.mark.parametrize("home", ["same", "meta"])
def test_saving_and_loading(scheme, home, x, device):
    layer = moelab.quantize(build(device), scheme)
    fresh = moelab.quantize(build("meta" if home == "meta" else device), scheme)
    fresh.load_state_dict(saved(layer), assign=home == "meta")
    assert torch.equal(fresh(x).output, layer(x).output)


def test_copying_and_pickling(scheme, x, device):
    layer = moelab.quantize(build(device), scheme)
    before = saved(layer)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), copy.copy(layer), layer):
        assert same_state(before, twin.state_dict())
        assert torch.equal(twin(x).output, layer(x).output)


def test_the_state_is_that_of_the_docs():
    state = moelab.quantize(build("cpu"), "fp8_block").experts.state_dict()
    assert state["format_version"] == 1
    assert {key: list(tensor.shape) for key, tensor in state.items()} == {
        "format_version": [],
        "w1_values": [4, 320, 144],
        "w1_scales": [4, 4, 2],
        "w2_values": [4, 144, 160],
        "w2_scales": [4, 2, 2],
        "b1": [4, 320],
        "b2": [4, 144],
    }


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("int8", {}, r"w1_values is torch.int8 .* scheme 'fp8' needs"),
        ("int8_rotated", {}, "format_version is 2, .* for scheme 'fp8'; it is another scheme's"),
        ("fp8_block", {}, r"w1_scales is torch.float32 \[4, 4, 2\]"),
        ("fp8", {"experts.format_version": torch.tensor(3)}, "is 3, but this moelab reads format 1 .* upgrade"),
        ("fp8", {"experts.format_version": torch.tensor([1, 1])}, r"format_version is \[1, 1\], .* damaged"),
        ("fp8", {"experts.format_version": 1}, "experts.format_version must be a tensor, got int"),
        ("fp8", {"experts.w2_scales": torch.full((4, 144, 1), torch.nan)}, "w2_scales holds NaN or infinity"),
        (None, {}, "experts.w1 is not quantised"),
    ],
)
def test_a_foreign_state_is_refused_and_leaves_the_experts_alone(source, changes, message):
    layer, other = moelab.quantize(build("cpu"), "fp8"), build("cpu")
    before = saved(layer.experts)
    state = saved(moelab.quantize(other, source) if source else other) | changes
    with pytest.raises((RuntimeError, TypeError), match=message):
        layer.load_state_dict(state, strict=False)
    assert same_state(before, layer.experts.state_dict())


@pytest.mark.parametrize(("wrote", "reads"), [("int8", "int8_rotated"), ("int8_rotated", "int8")])
@pytest.mark.parametrize("order", [list, reversed])
def test_an_int8_state_brings_its_rotation_along(wrote, reads, order, x, device):
    source, layer = moelab.quantize(build(device), wrote), moelab.quantize(build(device), reads)
    for key, tensor in order(saved(source).items()):
        layer.load_state_dict({key: tensor}, strict=False)
    assert layer.experts.scheme == wrote
    assert same_state(source.state_dict(), layer.state_dict())
    assert torch.equal(layer(x).output, source(x).output)


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
def test_the_default_bears_a_channel_that_ruins_plain_int8(activation, backend, device):
    layer, x = build(device, 256, 64, bias=False, activation=activation, backend=backend), torch.randn(12, 256)
    x = x.to(device)
    x[:, 7] *= 50
    layer.experts.w1.data[..., 7] /= 50
    exact = layer(x).output
    plain, default = moelab.quantize(copy.deepcopy(layer), "int8"), moelab.quantize(layer)
    assert relative_error(default(x).output, exact) < 0.05 < relative_error(plain(x).output, exact) / 2


def test_a_state_loads_shard_by_shard():
    layer, state = moelab.quantize(build("cpu")), saved(moelab.quantize(build("cpu")))
    for key, tensor in state.items():
        layer.load_state_dict({key: tensor}, strict=False)
    assert same_state(state, layer.state_dict())


def test_unquantised_experts_do_not_take_8_bit_values():
    layer = build("cpu")
    before = layer.experts.w1.clone()
    with pytest.raises(RuntimeError, match="w1_values"):
        layer.load_state_dict(saved(moelab.quantize(build("cpu"))))
    assert torch.equal(layer.experts.w1, before)


def test_casting_and_moving_keep_values_and_scales(scheme, x, device):
    layer = moelab.quantize(build(device, bias=False), scheme)
    before, routing = saved(layer.experts), layer.gate(x)
    expected = layer.experts(x, routing)
    layer.half().to("cpu", torch.float64).to(device).to(torch.bfloat16).experts.type(torch.float16)
    assert same_state(before, layer.experts.to(device).state_dict())
    assert relative_error(layer.experts(x.bfloat16(), routing), expected) < ERROR[scheme]
    assert {tensor.device.type for tensor in layer.to("meta").experts.buffers()} == {"meta"}
    assert moelab.quantize(build("cpu"), scheme).half().experts.b1.dtype == torch.float16


def test_gradients_reach_the_tokens_and_the_gate(scheme, x, device):
    layer = build(device).train()
    trained = [x.requires_grad_(), layer.gate.score.weight]
    exact = torch.autograd.grad(layer(x).output.square().sum(), trained)
    found = torch.autograd.grad(moelab.quantize(layer, scheme)(x).output.square().sum(), trained)
    assert max(map(relative_error, found, exact)) < 2 * ERROR[scheme]


@pytest.mark.parametrize(("scheme", "grad"), [("int8_rotated", False), ("fp8_block", True)], indirect=["scheme"])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_as_one_graph(scheme, grad, x, device):
    layer = moelab.quantize(build(device), scheme)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.set_grad_enabled(grad):
        for batch in (x, x[:7]):
            assert relative_error(compiled(batch).output, layer(batch).output) < 1e-5


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_new_tokens(scheme, x, device):
    layer = moelab.quantize(build(device), scheme)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = layer(x).output
    x.normal_()
    graph.replay()
    assert torch.equal(y, layer(x).output)


def test_a_card_without_fp8_is_named(monkeypatch, x, device):
    pytest.importorskip("triton")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
        obstacle = backends.fp8_obstacle.__wrapped__(torch.device("cuda", 0))
    monkeypatch.setattr(backends, "fp8_obstacle", lambda device: obstacle)
    with pytest.raises(RuntimeError, match="FP8 needs sm_89 or newer, and cuda:0 is sm_86; use int8"):
        moelab.quantize(build(device, backend="triton"), "fp8")(x)
    for scheme, backend in (("int8", "triton"), ("fp8", "reference")):
        assert moelab.quantize(build(device, 32, 32, backend=backend), scheme)(x[:, :32]).output.isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: moelab.quantize(build("cpu"), "int3"), "scheme must be one of .* got 'int3'"),
        (lambda: moelab.quantize(nn.Linear(2, 2)), "Linear holds no moelab.MoE"),
        (lambda: moelab.quantize(moelab.quantize(build("cpu"))), "MoE is already quantised"),
        (lambda: moelab.quantize(build("cpu", 1, 2**17)), "experts has rows of 131072 values"),
        (lambda: moelab.quantize(nn.Sequential(Doubled(4, 4, 2))), "0 is a Doubled, whose own forward"),
        (lambda: moelab.quantize({}), "got dict"),
    ],
)
def test_bad_calls_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_weight_that_is_not_finite_leaves_the_model_as_it_was():
    model = nn.Sequential(build("cpu"), build("cpu"))
    model[1].experts.w2.data[2, 3, 4] = torch.inf
    before = saved(model)
    with pytest.raises(ValueError, match=r"1\.experts\.w2 holds NaN or infinity"):
        moelab.quantize(model)
    assert same_state(before, model.state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w1_scales": torch.ones(2, 8)}, r"w1_scales must be \[2, 8, 1\], got \[2, 8\]"),
        ({"w2_scales": torch.ones(2, 6, 1).half()}, "w2_scales must be .* got torch.float16"),
        ({"w2_scales": torch.ones(2, 6, 1, device="meta")}, "w2_scales is on meta"),
        ({"w1": torch.ones(2, 8, 6)}, "w1 must be .* got torch.float32"),
        ({"w2": torch.ones(2, 6, 4).to(torch.float8_e4m3fn)}, "w2 must be .* got torch.float8_e4m3fn"),
        ({"x_scales": torch.ones(3, 1)}, "x must be .* got torch.float32"),
        ({"out_dtype": torch.int32}, "out_dtype must be .* got torch.int32"),
        ({"blocked": True, "w1_scales": torch.ones(2, 2, 1), "w2_scales": torch.ones(2, 1, 1)}, "need FP8"),
        ({"x": torch.ones(3, 2**17), "w1": torch.ones(2, 8, 2**17, dtype=torch.int8)}, "overflow .* got 131072"),
    ],
)
def test_bad_operands_are_named(changes, message):
    given = {"x": torch.ones(3, 6), "experts": torch.zeros(3, 1, dtype=torch.int64), "weights": torch.ones(3, 1)}
    for name, shape in (("w1", (2, 8, 6)), ("w2", (2, 6, 4))):
        given[name], _, given[f"{name}_scales"], *_ = quantize_weight(torch.ones(shape), EIGHT_BIT["int8"])
    given |= changes
    blocked = given.pop("blocked", False)
    for name in ("w1", "w2"):
        given[name] = Weight(given[name], scales=given.pop(f"{name}_scales"), scheme=Scheme(torch.int8, blocked))
    with pytest.raises((TypeError, ValueError), match=message):
        routed_experts(**given)


def test_interleaved_rows_are_refused_by_a_layer_and_in_8_bits(device):
    with pytest.raises(ValueError, match="a layer keeps its gate rows before its up rows"):
        moelab.MoE(16, 8, 4, activation="swiglu(interleaved=1)")
    layer = moelab.quantize(moelab.MoE(16, 8, 4).to(device), "int8")
    layer.experts.activation = "swiglu(interleaved=1)"
    with pytest.raises(ValueError, match="quantised experts keep their gate rows before their up rows"):
        layer(torch.randn(3, 16, device=device))


@pytest.mark.parametrize("in_place", [False, True])
def test_a_loader_that_writes_the_tensors_itself_gets_their_scheme(in_place, device):
    saved, layer = (moelab.quantize(moelab.MoE(32, 16, 4).to(device), *scheme) for scheme in (["int8"], []))
    layer.gate, x = saved.gate, torch.randn(9, 32, device=device)
    for name, tensor in saved.experts.state_dict().items():
        if in_place:
            layer.experts.get_buffer(name).copy_(tensor)
        else:
            layer.experts._buffers[name] = tensor.clone()
    assert torch.equal(layer(x).output, saved(x).output)


@pytest.mark.parametrize("scheme", FOUR_BIT)
def test_a_4_bit_layer_is_the_plain_one_on_its_numbers_through_casts_and_copies(scheme, device):
    plain, x = build(device, 128, 128), torch.randn(12, 128, device=device)
    layer = moelab.quantize(copy.deepcopy(plain), scheme)
    for name in ("w1", "w2"):
        numbers = real_numbers(layer.experts.get_buffer(f"{name}_values"), layer.experts.get_buffer(f"{name}_scales"))
        assert relative_error(numbers, getattr(plain.experts, name)) < 0.13
        getattr(plain.experts, name).data.copy_(numbers)
    assert relative_error(layer(x).output, plain(x).output) < 1e-5
    fresh = moelab.quantize(build("meta", 128, 128), scheme)
    fresh.load_state_dict(before := saved(layer), assign=True)
    for twin in (fresh, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(twin(x).output, layer(x).output)
    after = layer.half().double().bfloat16().type(torch.float16).state_dict()
    exact = [name for name in before if name.endswith(("values", "scales"))]
    assert same_state(*({name: state[name] for name in exact} for state in (before, after)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_int4_scales_are_loaded_unrounded(dtype):
    layer = moelab.quantize(build("cpu", 32, 32).half(), "int4")
    assert layer.experts.w1_scales.dtype == torch.float16
    state = saved(moelab.quantize(build("cpu", 32, 32), "int4").experts)
    state |= {name: torch.rand(state[name].shape, dtype=dtype) for name in ("w1_scales", "w2_scales")}
    layer.float().experts.load_state_dict(state)
    assert same_state(state, layer.experts.state_dict())
    assert layer(torch.randn(3, 32)).output.isfinite().all()


@pytest.mark.parametrize(
    ("wrote", "reads", "message"),
    [
        ("int4", "mxfp4", "saved in scheme 'int4', but these experts are in 'mxfp4'"),
        ("mxfp4", "int4", "saved in scheme 'mxfp4', but these experts are in 'int4'"),
        ("int4_g64", "int4", "saved in scheme 'int4_g64', but these experts are in 'int4'"),
        ("mxfp4", "int8", "saved in scheme 'mxfp4', but these experts are in 'int8'"),
        ("fp8", "int4", "float8_e4m3fn .* but scheme 'int4' needs"),
        ("int8_rotated", "mxfp4", "for scheme 'mxfp4'; it is another scheme's"),
    ],
)
def test_a_state_of_another_scheme_or_group_is_refused_by_name(wrote, reads, message):
    source, layer = (moelab.quantize(build("cpu", 64, 64), scheme) for scheme in (wrote, reads))
    before = saved(layer.experts)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(source.state_dict())
    assert same_state(before, layer.experts.state_dict())


@pytest.mark.parametrize(("width", "remedy"), [(96, "mxfp4 or int4$"), (40, "an 8-bit scheme")])
def test_widths_that_do_not_fill_the_groups_leave_the_model_as_it_was(width, remedy):
    model = nn.Sequential(build("cpu", 64, 64), build("cpu", 64, width))
    before = saved(model)
    with pytest.raises(ValueError, match=f"1.experts has rows of 64 and {width} .* multiples of 64; use {remedy}"):
        moelab.quantize(model, "int4_g64")
    assert same_state(before, model.state_dict())


@pytest.mark.gpu
def test_a_gpu_holds_only_one_layers_results_beside_the_model(device):
    model = nn.Sequential(*(moelab.MoE(256, 256, 32) for _ in range(8))).to(device, torch.bfloat16)
    layer_bytes = sum(each.nbytes for each in model[0].experts.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    moelab.quantize(model, "int8")  # all results together are four layers' bytes
    assert torch.cuda.max_memory_allocated() - before < 2 * layer_bytes
    assert before - torch.cuda.memory_allocated() > 3 * layer_bytes
    assert all(each.is_cuda for each in model.buffers())
