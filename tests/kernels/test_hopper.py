"""The extension's kernels for Hopper give the float64 loop's result, at every tile that can be chosen."""

from functools import partial

import pytest
import torch
from oracle import CLAMPED, GATED, GPT_OSS, PLAIN, TOLERANCE, Case, activate, case_with, relative_error

from moelab.kernels import cuda
from moelab.kernels.activations import ACTIVATIONS, IDENTITY, find_activation
from moelab.kernels.cuda import gemm, offers, routing, tiles
from moelab.kernels.interface import Product
from moelab.kernels.schemes import SCHEMES, TRAINING, Scheme
from moelab.kernels.weight import Weight, quantize_weight
from moelab.ops.experts import routed_experts, unfused_moe

DTYPES = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
FEW = [(1, 1), (1, 8), (2, 3), (4, 2), (3, 11), (1, 64)]  # tokens and slots
BUSY = [1, 8, 9, 16, 17, 0, 70, *[0] * 30]  # loads around each size of a pass, whose mean still streams


@pytest.fixture(params=list(tiles.TABLE))
def tile(request, monkeypatch, no_triton, poisoned):
    monkeypatch.setattr(tiles, "choose", lambda *sizes: tiles.TABLE[request.param])


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("widths", [(144, 272, 80), (8, 8, 8), (520, 136, 776)], ids=str)
def test_every_height_of_a_block(tile, widths, dtype, device):
    """The loads also span more experts than a warp holds, with idle ones at both ends."""
    loads = [0, *range(1, 300, 16), *[0] * 50, 16, 32, 48, 64, 144, 145, 288, 289, 1500, 0]
    grads = case_with(loads, *widths, dtype=dtype, device=device).check("cuda")
    idle = torch.tensor(loads, device=device) == 0
    assert grads["w1"][idle].count_nonzero() == grads["w2"][idle].count_nonzero() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [*GATED, *PLAIN, *CLAMPED])
@pytest.mark.parametrize("frozen", [(), ("w2",)])
def test_every_activation(tile, activation, frozen, device):
    case = case_with([150, 0, 1, 40], 72, 264, 40, activation=activation, dtype=torch.float16, device=device)
    case.check("cuda", frozen=frozen)


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize("activation", ["swiglu", "gelu", GPT_OSS])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("widths", [(8, 8, 8), (136, 328, 264)], ids=str)
def test_biases_in_every_layout(tile, widths, transposed, activation, dtype, device):
    case = case_with([300, 0, 1, 40], *widths, activation=activation, bias=True, dtype=dtype, device=device)
    (case.transposed() if transposed else case).check("cuda")


@pytest.mark.gpu
def test_a_bias_is_added_before_the_sum_is_rounded(tile, device):
    """The bias cancels a sum near 256, whose fraction bfloat16 would lose."""
    case = case_with([150, 40], 64, 64, 64, bias=True, dtype=torch.bfloat16, device=device)
    case.inputs["x"][:, 0], case.inputs["w1"][..., 0], case.inputs["b1"][:] = 16, 16, -256
    assert relative_error(case.forward("cuda"), case.expected()["y"]) <= TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
def test_the_two_halves_apart(tile, device):
    def apart(*, activation, **arguments):
        return unfused_moe(activation=partial(activate, activation=activation), **arguments)

    case_with([150, 0, 1, 40], 72, 264, 40, dtype=torch.float16, device=device).check("cuda", function=apart)


@pytest.mark.gpu
def test_transposed_and_sliced_weights(tile, device):
    case = case_with([150, 0, 1, 40], 80, 136, 40, dtype=torch.float16, device=device)
    case.inputs["w1"] = case.inputs["w1"].mT.contiguous().mT
    case.inputs["w2"] = torch.nn.functional.pad(case.inputs["w2"], (8, 8, 1, 1), value=torch.nan)[:, 1:-1, 8:-8]
    case.check("cuda")


@pytest.mark.gpu
def test_one_experts_nan_reaches_no_other(tile, device):
    case = Case.random(300, 64, 64, 3, 1, dtype=torch.float16, device=device)
    clean, own = case.check("cuda"), case.experts[:, 0] == 1
    case.inputs["x"][own], case.dy[own], case.inputs["w1"][1], case.inputs["w2"][1] = [torch.nan] * 4
    for name, tensor in case.run("cuda").items():
        others = [0, 2] if name in ("w1", "w2") else ~own
        assert torch.equal(tensor[others], clean[name][others]), name


@pytest.mark.gpu
def test_many_tiles_for_each_block_repeat_bit_for_bit(tile, device):
    """Large enough that the rings go round many times, which is where a missing barrier would show."""
    case = Case.random(8195, 1040, 528, 12, 3, dtype=torch.bfloat16, device=device)
    first = case.check("cuda")
    for _ in range(100):
        assert all(torch.equal(tensor, first[name]) for name, tensor in case.run("cuda").items())
    assert torch.equal(case.forward("cuda"), first["y"])


@pytest.mark.gpu
def test_a_graph_replays_with_changed_routing(tile, device):
    case, graph = Case.random(2048, 256, 128, 8, 2, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
    case.run("cuda")
    with torch.cuda.graph(graph):
        replayed = case.run("cuda")
    for high in (3, 0, 8):
        case.experts.copy_(torch.randint_like(case.experts, -1, high))
        graph.replay()
        assert all(torch.equal(replayed[name], tensor) for name, tensor in case.check("cuda").items())


@pytest.mark.gpu
def test_tokens_that_are_copied_give_the_same_bits(tile, monkeypatch, choose_afresh, device):
    case = case_with([150, 0, 1, 300], 72, 264, 40, dtype=torch.float16, device=device)
    gathered = case.check("cuda")
    copying = tiles.choose()._replace(copies_tokens=True)
    monkeypatch.setattr(tiles, "choose", lambda product: copying)
    choose_afresh()
    assert all(torch.equal(tensor, gathered[name]) for name, tensor in case.run("cuda").items())


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(8, 8), (776, 1544), (3080, 136)], ids=str)
@pytest.mark.usefixtures("no_triton", "poisoned")
def test_streaming_at_every_split_and_load(widths, monkeypatch, device):
    monkeypatch.setattr(routing, "make_plan", None)
    case = case_with(BUSY, *widths, 136, dtype=torch.float16, device=device)
    y = case.forward("cuda")
    assert relative_error(y, case.expected()["y"]) <= TOLERANCE[torch.float16]
    assert all(torch.equal(case.forward("cuda"), y) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("loads", "widths", "activation"),
    [
        ([1, 0, 1, *[0] * 9], (16, 16), "swiglu"),
        (BUSY, (1552, 3088), "swiglu"),
        (BUSY, (6160, 272), "gelu"),
        (BUSY, (7168, 16), "swiglu"),
    ],
    ids=["few", "gated", "ungated", "evenly split"],
)
@pytest.mark.usefixtures("no_triton", "poisoned")
def test_streaming_8_bits(name, loads, widths, activation, monkeypatch, device):
    """Each product against float64, on the very operands that it gets; and then their sum."""
    calls, stream = [], gemm._stream

    def recorded(*arguments):
        calls.append((arguments, results := stream(*arguments)))
        return results

    monkeypatch.setattr(gemm, "_stream", recorded)
    case = case_with(loads, *widths, 136, activation=activation, dtype=torch.bfloat16, device=device)
    x, w1, w2, weights = case.inputs.values()
    quantized = [quantize_weight(w * (0.2 + torch.rand_like(w[..., :1])), SCHEMES[name]) for w in (w1, w2)]
    y = routed_experts(x, *quantized, case.experts, weights, activation=activation, backend="cuda")

    ids = case.experts.flatten()
    routes = ((ids >= 0) & (ids < len(loads))).nonzero()[:, 0]
    inputs = x[routes // 2]
    for (arguments, (result, _)), (values, _, scales, *_) in zip(calls, quantized, strict=True):
        source, _, _, _, row_scales, *_, first = arguments
        rows = (source.float().double() * row_scales)[routes // 2 if first else routes]
        assert relative_error(rows, inputs.double()) <= 0.1  # they are the inputs, in 8 bits
        exact = torch.stack(
            [values[e].float().double() * scales[e] @ row for e, row in zip(ids[routes].tolist(), rows, strict=True)]
        )
        inputs = result[routes]
        assert relative_error(inputs, activate(exact, activation) if first else exact) <= TOLERANCE[torch.bfloat16]
    total = y.new_zeros(y.shape, dtype=torch.float64).index_add_(
        0, routes // 2, exact * weights.flatten()[routes, None]
    )
    assert relative_error(y, total) <= TOLERANCE[torch.bfloat16]


@pytest.mark.gpu
@DTYPES
@pytest.mark.parametrize(
    ("method", "tokens", "k"),
    [
        *[(method, *sizes) for method in ("by route", "transposed", "by expert") for sizes in FEW],
        ("by expert", 128, 8),
    ],
)
@pytest.mark.parametrize(("activation", "bias"), [("swiglu", False), ("geglu", True), ("relu2", True), (GPT_OSS, True)])
@pytest.mark.usefixtures("no_triton", "poisoned")
def test_decoding(method, tokens, k, activation, bias, dtype, monkeypatch, device):
    monkeypatch.setattr(routing, "make_plan", None)
    monkeypatch.setattr(tiles, "decoding_method", lambda *sizes: method.replace("transposed", "by route"))
    case = Case.random(tokens, 1304, 1064, 64, k, out=40, activation=activation, bias=bias, dtype=dtype, device=device)
    if method == "transposed":
        case.transposed(*{3: ["w1"], 2: ["w2"]}.get(k, []))
    if k > 2:
        case.experts[0, 1], case.experts[-1, 2] = case.experts[0, 0], -1
        case.inputs["weights"][-1, 2] = torch.nan
    y = case.forward("cuda")
    assert relative_error(y, case.expected()["y"]) <= TOLERANCE[dtype]
    case.experts = case.experts.int()
    assert torch.equal(case.forward("cuda"), y)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "k"), [(1, 8), (8, 8), (32, 8), (700, 11)])
@pytest.mark.usefixtures("no_triton")
def test_layers_in_a_chain_wait_for_one_another(tokens, k, device):
    """A kernel starts before the last has ended, and a graph leaves no gap to hide an early read. Poisoning would."""
    case, graph = Case.random(tokens, 512, 256, 16, k, dtype=torch.bfloat16, device=device), torch.cuda.CUDAGraph()
    case.inputs["weights"] /= k
    x = case.inputs["x"]

    def chain(between):
        case.inputs["x"] = x
        for _ in range(4):
            case.inputs["x"] = case.forward("cuda")
            between()
        return case.inputs["x"]

    chain(lambda: None)
    with torch.cuda.graph(graph):
        replayed = chain(lambda: None)
    for _ in range(20):
        x.normal_(std=8)
        case.experts.random_(16)
        graph.replay()
        assert replayed.count_nonzero() > 0
        assert torch.equal(replayed, chain(torch.cuda.synchronize))


def halves(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype)


def eighths(kind, blocked=False):
    return Weight(halves(2, 32, 32, dtype=kind), scales=torch.ones(2, 32, 1), scheme=Scheme(kind, blocked))


@pytest.fixture
def on_hopper(monkeypatch):
    monkeypatch.setattr(offers, "card_family", lambda device: "hopper")


@pytest.mark.parametrize(
    ("weight", "dtype", "reason"),
    [
        (Weight(halves(2, 32, 48)), None, None),
        (Weight(halves(2, 48, 32).mT), None, None),
        (Weight(halves(2, 32, 56)[..., 8:]), None, None),
        (Weight(halves(2, 32, 48).float()), None, "not torch.float32"),
        (Weight(halves(2, 32, 48), halves(2, 32)), None, None),
        (eighths(torch.int8)._replace(bias=halves(2, 32)), torch.bfloat16, "no bias"),
        (Weight(halves(2, 32, 48)[..., :44]), None, "a width of 44"),
        (Weight(halves(2, 24, 48)), None, "a width of 12"),
        (Weight(halves(2, 32, 52)[..., :48]), None, "multiples of 16 bytes"),
        (Weight(halves(2, 32, 56)[..., 1:49]), None, "multiples of 16 bytes"),
        (Weight(halves(1, 32, 48).expand(2, -1, -1)), None, "multiples of 16 bytes"),
        (Weight(halves(2, 32, 96)[..., ::2]), None, "must be contiguous"),
        (eighths(torch.int8), torch.bfloat16, None),
        (eighths(torch.float8_e4m3fn), torch.bfloat16, None),
        (eighths(torch.float8_e5m2), torch.bfloat16, "takes int8 and e4m3"),
        (eighths(torch.float8_e4m3fn, blocked=True), torch.bfloat16, "hidden width of 16 is not a multiple of 128"),
        (eighths(torch.int8), torch.float16, "gives bfloat16"),
        (eighths(torch.int8)._replace(values=halves(2, 32, 32, dtype=torch.int8).mT), torch.bfloat16, "contiguous"),
        (eighths(torch.int8)._replace(values=halves(2, 32, 24, dtype=torch.int8)), torch.bfloat16, "16 bytes"),
    ],
)
def test_a_product_is_taken_or_refused_with_its_reason(weight, dtype, reason, monkeypatch, on_hopper):
    product = Product.of(weight, dtype or weight.values.dtype, 5, ACTIVATIONS["swiglu"])
    answer = cuda.offer(product).matmul
    assert callable(answer) if reason is None else reason in answer
    monkeypatch.setattr(offers, "card_family", lambda device: "portable")
    assert cuda.offer(product).matmul == "it needs a Hopper card"


@pytest.mark.parametrize(
    ("w1", "w2", "tokens", "answer"),
    [
        (Weight(halves(2, 32, 32), halves(2, 32)), Weight(halves(2, 32, 32)), 1, gemm.decode),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 32, 32)), 3, gemm.stream),
        (eighths(torch.int8), eighths(torch.int8), 1, gemm.stream),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 32, 32)), 9, "worth a plan"),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 32, 32).mT), 1, gemm.decode),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 32, 32).mT), 3, "only for the fewest routes"),
        (Weight(halves(2, 32, 40)[..., 8:]), Weight(halves(2, 32, 32)), 1, "takes contiguous weights"),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 12, 32)), 1, "a width of 12"),
        (Weight(halves(2, 32, 32)), Weight(halves(2, 32, 32), halves(65)[1:].view(2, 32)), 1, "16 bytes"),
        (eighths(torch.int8), eighths(torch.int8)._replace(bias=halves(2, 32)), 1, "no bias"),
    ],
)
def test_few_tokens_go_without_a_plan_if_both_products_suit(w1, w2, tokens, answer, on_hopper):
    offered = cuda.offer_decode(*(Product.of(weight, torch.bfloat16, tokens) for weight in (w1, w2)), tokens)
    assert answer in offered if isinstance(answer, str) else offered.func is answer


@pytest.mark.parametrize(
    ("weight", "activation", "dtype", "declined"),
    [
        (halves(2, 256, 48), "swiglu", torch.bfloat16, set()),
        (halves(2, 48, 256, dtype=torch.float32).mT, "swiglu", torch.bfloat16, set()),
        (halves(2, 128, 48), "swiglu", torch.bfloat16, {"matmul"}),  # forward that is w1, and backward w2 transposed
        (halves(2, 96, 48), "gelu", torch.bfloat16, {"matmul", "activation_grad"}),
        (halves(2, 256, 48), GPT_OSS, torch.bfloat16, {"matmul", "activation_grad"}),
        (halves(2, 96, 48), None, torch.bfloat16, {"activation_grad"}),
        (halves(2, 256, 64)[..., :48], "swiglu", torch.bfloat16, {"quantize_weight"}),
        (halves(2, 256, 40), "swiglu", torch.bfloat16, set(offers._IN_FP8)),
        (halves(2, 256, 48), "swiglu", torch.float16, set(offers._IN_FP8)),
    ],
)
def test_fp8_training_leaves_to_emulation_only_what_it_must(weight, activation, dtype, declined, on_hopper):
    product = Product.of(Weight(weight), dtype, 500, find_activation(activation) if activation else IDENTITY)
    offered = cuda.offer(product._replace(scheme=TRAINING))._asdict()
    assert {step for step in offers._IN_FP8 if isinstance(offered[step], str)} == declined


def test_each_load_has_a_tile():
    def choose(num_rows, num_experts, width=72, depth=8):
        return tiles.choose(Product(torch.device("cpu"), torch.float16, num_rows, (num_experts, width, depth)))

    assert [choose(8 * load, 8) for load in tiles.TABLE] == list(tiles.TABLE.values())
    assert choose(2**30, 1) == choose(2**30, 8)
    assert [choose(2**30, 1, *widths).narrow for widths in ((64, 512), (64, 504), (72, 1024), (512, 64))] == [
        1,
        0,
        0,
        0,
    ]
    assert [choose(*sizes).copies_tokens for sizes in ((512, 1, 8192), (511, 1, 8192), (512, 1, 8184))] == [1, 0, 0]
    packed = Product(torch.device("cpu"), torch.bfloat16, 0, (1, 64, 64), scheme=SCHEMES["mxfp4"])
    assert [tiles.choose(packed._replace(num_rows=load)).label for load in (24, 288, 289)] == [
        f"144 × 256{how}" for how in ("", ", clustered", ", ticketed")
    ]


@pytest.mark.parametrize(
    ("sizes", "method"),
    [
        ((1, 2, 8), "by route"),
        ((4, 8, 128), "by route"),
        ((2, 2, 8), "by expert"),
        ((1, 65, 512), "by expert"),
        ((128, 8, 1024), "by expert"),
        ((129, 8, 1024), None),
        ((128, 2, 8), None),
    ],
)
def test_decoding_keeps_within_its_kernels_bounds(sizes, method):
    assert tiles.decoding_method(*sizes) == method
