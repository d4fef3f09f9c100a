"""`moelab.ops.sparse` against dense float64 products and plain loops, on every back end."""

from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import relative_error

from moelab.ops import sparse
from moelab.ops.sparse.experts import sparse_moe

pytestmark = pytest.mark.usefixtures("poisoned")
BACKENDS = ["reference", *(["triton"] if find_spec("triton") else [])]


def loop_routes(experts, num_experts, block_size=None, capacity=None):
    """The route in each row up to the last expert's end."""
    routes = []
    for expert in range(num_experts):
        own = [route for route, chosen in enumerate(experts.flatten().tolist()) if chosen == expert][:capacity]
        routes += own + [-1] * (capacity - len(own) if capacity else -len(own) % (block_size or 1))
    return routes


@pytest.mark.parametrize("backend", BACKENDS)
@given(
    sizes=st.tuples(st.integers(0, 90), st.integers(1, 3), st.integers(1, 9)),
    options=st.sampled_from(
        [{}, {"block_size": 64}, {"block_size": 128}, {"capacity": 7}, {"capacity": 64, "block_size": 64}]
    ),
)
def test_placement(backend, device, sizes, options):
    tokens, top_k, num_experts = sizes
    experts = torch.randint(-1, num_experts, (tokens, top_k), device=device)
    placement, expected = (
        sparse.place(experts, num_experts, backend=backend, **options),
        loop_routes(experts, num_experts, **options),
    )
    assert placement.routes.tolist() == expected + [-1] * (len(placement.routes) - len(expected))
    assert placement.ends[-1] == len(expected)
    row_of = {route: row for row, route in enumerate(expected)}
    assert placement.rows.flatten().tolist() == [row_of.get(route, -1) for route in range(tokens * top_k)]


def test_the_bound_on_the_rows_is_reached_by_the_worst_load(device):
    experts = torch.tensor([0, 1, *[2] * 65], device=device)[:, None]
    placement = sparse.place(experts, 3, block_size=64)
    assert len(placement.routes) == placement.ends[-1] == 256


def assert_same_with_gradients(function, oracle, *inputs):
    leaves, exact = (
        [t.detach().to(dtype).requires_grad_() for t in inputs] for dtype in (torch.float32, torch.float64)
    )
    actual, expected = function(*leaves), oracle(*exact)
    grad = torch.randn_like(actual)
    pairs = zip(
        torch.autograd.grad(actual, leaves, grad), torch.autograd.grad(expected, exact, grad.double()), strict=True
    )
    errors = [relative_error(*pair) for pair in [(actual.detach(), expected.detach()), *pairs]]
    assert all(error <= 1e-5 for error in errors), errors


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("width", "options"), [(1030, {}), (5, {"block_size": 64}), (16, {"capacity": 3})])
def test_gather_and_scatter(backend, width, options, device):
    experts = torch.tensor([[0, 2], [2, 2], [-1, -1], [2, 0], [2, -1]], device=device)
    placement = sparse.place(experts, 3, backend=backend, **options)
    placed = [(row, *divmod(route, 2)) for row, route in enumerate(loop_routes(experts, 3, **options)) if route >= 0]
    x, weights, rows = (torch.randn(n, device=device) for n in ((5, width), (5, 2), (len(placement.routes), width)))
    x[2] = weights[placement.rows < 0] = rows[placement.routes < 0] = torch.nan

    def gather(x, weights=None):
        out = x.new_zeros(rows.shape)
        for row, token, slot in placed:
            out[row] = x[token] * (1 if weights is None else weights[token, slot])
        return out

    def scatter(rows, weights=None):
        out = rows.new_zeros(x.shape)
        for row, token, slot in placed:
            out[token] += rows[row] * (1 if weights is None else weights[token, slot])
        return out

    for scales in ([], [weights]):
        assert_same_with_gradients(lambda x, *w: sparse.gather(x, placement, *w), gather, x, *scales)
        assert_same_with_gradients(lambda rows, *w: sparse.scatter(rows, placement, *w), scatter, rows, *scales)


def densified(data, layout):
    """S as a whole [R, E·N] matrix, by the topology's lists."""
    block, num_experts = layout.block_size, len(layout.placement.ends)
    whole = data.new_zeros(len(layout.placement.routes), (len(layout.topology.column_offsets) - 1) * block)
    for index, (row, column) in enumerate(
        zip(layout.topology.rows.tolist(), layout.topology.columns.tolist(), strict=True)
    ):
        if row >= 0:
            whole[row * block : (row + 1) * block, column * block : (column + 1) * block] = data[index]
    return whole.unflatten(1, (num_experts, -1))[..., : layout.width].flatten(1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("product", ["sdd", "dsd", "dsd transposed", "dds", "dds transposed"])
def test_products_equal_the_dense_ones(backend, product, device):
    experts = torch.tensor([2] * 70 + [0, -1], device=device)[:, None]
    layout = sparse.Layout(sparse.place(experts, 3, block_size=64, backend=backend), 70)
    shapes = (len(layout.topology.rows), 64, 64), (len(layout.placement.routes), 9), (3, 70, 9), (3, 70), (3, 9)
    data, x, w, b1, b2 = (torch.randn(shape, device=device) for shape in shapes)
    exists = densified(torch.ones_like(data), layout).double()
    owner = exists[:, ::70]
    assert owner.sum(0).tolist() == [64, 0, 128]

    def whole(data):
        return densified(data, layout)

    arguments = {
        "sdd": (
            lambda x, w, b: whole(sparse.sdd(x, w.mT, layout, bias=b)),
            lambda x, w, b: (x @ w.flatten(0, 1).T + b.flatten()) * exists,
            *(x, w, b1),
        ),
        "dsd": (
            lambda s, w, b: sparse.dsd(s, w, layout, bias=b),
            lambda s, w, b: whole(s) @ w.flatten(0, 1) + owner @ b,
            *(data, w.mT.contiguous().mT, b2),
        ),
        "dsd transposed": (
            lambda s, x: sparse.dsd(s, x, layout, transpose=True).flatten(0, 1),
            lambda s, x: whole(s).T @ x,
            *(data, x),
        ),
        "dds": (lambda x, s: torch.cat([*sparse.dds(x.T, s, layout)], 1), lambda x, s: x.T @ whole(s), x, data),
        "dds transposed": (
            lambda w, s: sparse.dds(w.mT, s, layout, transpose=True),
            lambda w, s: w.flatten(0, 1).T @ whole(s).T,
            *(w, data),
        ),
    }
    assert_same_with_gradients(*arguments[product])


def test_a_weights_gradient_comes_in_its_own_layout(device):
    layout = sparse.Layout(sparse.place(torch.zeros(5, 1, dtype=torch.int64, device=device), 2, block_size=64), 16)
    w1, w2 = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 16, 32), (2, 32, 16)))
    y = sparse.dsd(sparse.sdd(torch.randn(128, 32, device=device), w1.mT, layout), w2.mT, layout)
    assert all(grad.is_contiguous() for grad in torch.autograd.grad(y.sum(), (w1, w2)))


IDS = torch.zeros(5, 2, dtype=torch.int64)
PLACED = sparse.place(IDS, 2, block_size=64)
LAYOUT = sparse.Layout(PLACED, 16)
X, W, DATA = torch.ones(128, 8), torch.ones(2, 8, 16), torch.ones(2, 64, 64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sparse.place(IDS.float(), 2), TypeError, "experts must be int32 or int64, got torch.float32"),
        (lambda: sparse.place(IDS[0], 2), ValueError, r"experts must be \[T, K\], got \[2\]"),
        (lambda: sparse.place(IDS, 0), ValueError, "num_experts must be at least 1, got 0"),
        (lambda: sparse.place(IDS, 2, block_size=32), ValueError, "block_size must be one of 64, 128, got 32"),
        (lambda: sparse.place(IDS, 2, block_size=64.0), TypeError, "block_size must be an integer, got 64.0"),
        (lambda: sparse.place(IDS, 2, block_size=64, capacity=65), ValueError, "multiple of block_size 64, got 65"),
        (lambda: sparse.place(IDS, 2, capacity=2**30), ValueError, "at most 1073741824 routes and rows"),
        (lambda: sparse.place(IDS, 2, backend="fast"), ValueError, "unknown backend 'fast'"),
        (lambda: sparse.gather(X, PLACED), ValueError, r"x must be \[T=5, N\], got \[128, 8\]"),
        (lambda: sparse.gather(X, IDS), TypeError, r"placement must be a result of place\(\), got Tensor"),
        (lambda: sparse.scatter(X.int(), PLACED), TypeError, "rows must be float16, .* got torch.int32"),
        (lambda: sparse.scatter(X, PLACED, torch.ones(10)), ValueError, r"weights must be \[T=5, K=2\], got \[10\]"),
        (lambda: sparse.Layout(sparse.place(IDS, 2), 16), ValueError, r"give place\(\) a block_size"),
        (lambda: sparse.Layout(PLACED, 0), ValueError, "width must be at least 1, got 0"),
        (lambda: sparse.sdd(X, W, LAYOUT.topology), TypeError, "layout must be a Layout, got Topology"),
        (lambda: sparse.sdd(X, W.mT, LAYOUT), ValueError, r"right must be \[E=2, M=8, N=16\], got \[2, 16, 8\]"),
        (lambda: sparse.sdd(X, W.half(), LAYOUT), TypeError, "right is torch.float16 but left is torch.float32"),
        (lambda: sparse.sdd(X, W.to("meta"), LAYOUT), ValueError, "right is on meta but the routes are on cpu"),
        (lambda: sparse.sdd(X[:, :0], W[:, :0], LAYOUT), ValueError, r"left must not be empty, got \[128, 0\]"),
        (lambda: sparse.sdd(X, W, LAYOUT, bias=W[0]), ValueError, r"bias must be \[E=2, N=16\], got \[8, 16\]"),
        (lambda: sparse.dsd(DATA[:1], W.mT, LAYOUT), ValueError, r"data must be \[B=2, .* got \[1, 64, 64\]"),
        (lambda: sparse.dsd(DATA, X, LAYOUT, bias=X, transpose=True), ValueError, "cannot go with transpose"),
        (
            lambda: sparse_moe(X[:5], W.mT, W.half(), IDS, X[:5, :2], block_size=64, activation="relu"),
            TypeError,
            "w2 is torch.float16",
        ),
        (lambda: sparse.dds(X, DATA, LAYOUT), ValueError, r"left must be \[M, R=128\], got \[128, 8\]"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
