"""The extension's operators on counts and ids, against plain Python. On the CPU their twins serve them."""

from itertools import accumulate, pairwise

import pytest
import torch
from oracle import relative_error

from moelab.kernels.cuda import routing as extension
from moelab.kernels.reference import plan
from moelab.routing import Topology

pytestmark = pytest.mark.usefixtures("extension_loaded", "poisoned")
every_integer = pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])


def random_ends(num_bins, most, device, step=1):
    """About half of the bins are empty."""
    return (torch.randint(-most, most + 1, (num_bins,)).clamp(min=0).cumsum(0) * step).int().to(device)


def spans(ends):
    return list(pairwise([0, *ends.tolist()]))


@every_integer
@pytest.mark.parametrize(
    ("rows", "length", "num_bins"), [(1, 0, 3), (0, 5, 3), (1, 1, 1), (3, 4097, 300), (2, 9000, 8192), (2, 900, 8193)]
)
def test_histogram_counts_what_is_in_range(rows, length, num_bins, dtype, device):
    ids = torch.randint(-3, num_bins + 3, (length, rows), dtype=dtype).T
    expected = [[0] * num_bins for _ in range(rows)]
    for counts, row in zip(expected, ids.tolist(), strict=True):
        for value in row:
            if 0 <= value < num_bins:
                counts[value] += 1
    counts = extension.histogram(ids.to(device), num_bins)
    assert (counts.tolist(), counts.dtype, counts.shape) == (expected, torch.int32, (rows, num_bins))


def test_histogram_does_not_wrap_a_large_id_into_range(device):
    assert extension.histogram(torch.tensor([[2**32 + 1, 1, -(2**32)]], device=device), 2).tolist() == [[0, 1]]


@every_integer
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("rows", "length"), [(1, 0), (0, 4), (1, 1), (3, 256), (2, 1500)])
def test_scan(rows, length, exclusive, dtype, device):
    counts = torch.randint(-9, 20, (length, rows), dtype=dtype).T * (2**40 if dtype == torch.int64 else 1)
    sums = extension.scan(counts.to(device), exclusive)
    expected = [list(accumulate(row, initial=0)) for row in counts.tolist()]
    assert (sums.tolist(), sums.dtype) == ([row[:-1] if exclusive else row[1:] for row in expected], dtype)


@every_integer
@pytest.mark.parametrize("bits", [1, 7, 15, None])
@pytest.mark.parametrize("length", [0, 1, 300, 40000])
def test_sort_is_stable_on_the_low_bits(length, bits, dtype, device):
    keys = torch.randint(-2000, 2000, (length,), dtype=dtype) * (2**40 + 1 if dtype == torch.int64 else 1)
    listed = keys.tolist()
    order = sorted(range(length), key=lambda i: listed[i] % 2**bits if bits else listed[i])
    actual = extension.sort(keys.to(device), bits or 8 * dtype.itemsize)
    assert [part.tolist() for part in actual] == [[listed[i] for i in order], order]
    assert [part.dtype for part in actual] == [dtype, torch.int32]


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.int32, torch.float64])
@pytest.mark.parametrize(("num_bins", "extra"), [(1, 0), (7, 5), (200, -3)])
def test_replicate_fills_each_bin_and_then_zeros(num_bins, extra, dtype, device):
    ends = random_ends(num_bins, 40, device) + 4
    values, width = torch.randint(1, 99, (num_bins, 3)).to(dtype).T, int(ends[-1]) + extra
    expected = [
        [value for value, (a, b) in zip(row, spans(ends), strict=True) for _ in range(a, b)] for row in values.tolist()
    ]
    assert extension.replicate(values.to(device), ends, width).tolist() == [(row + [0] * 5)[:width] for row in expected]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(("num_bins", "extra"), [(1, 0), (7, 5), (200, -3)])
def test_sum_bins_rounds_once(num_bins, extra, dtype, device):
    ends = random_ends(num_bins, 300, device) + 4
    values = torch.rand(3, int(ends[-1]) + extra, device=device).to(dtype)
    expected = torch.stack([values[:, a:b].double().sum(1) for a, b in spans(ends)], 1)
    sums = extension.sum_bins(values, ends)
    assert sums.dtype == dtype
    assert relative_error(sums, expected) < torch.finfo(dtype).eps * (0.5 if dtype.itemsize == 2 else 4)


@pytest.mark.parametrize("spare", [0, 3, -2])
@pytest.mark.parametrize(("num_experts", "block", "width"), [(1, 64, 1), (5, 128, 3), (70, 64, 6), (400, 128, 112)])
def test_topology_lists_each_experts_rectangle_both_ways(num_experts, block, width, spare, device):
    ends = random_ends(num_experts, 3, device, block) + 2 * block + abs(spare)  # ends round down to whole blocks
    height = int(ends[-1]) // block + spare
    blocks = [
        (row, expert * width + column)
        for expert, (a, b) in enumerate(spans(ends))
        for row in range(a // block, min(b // block, height))
        for column in range(width)
    ]
    by_column = sorted(range(len(blocks)), key=lambda i: blocks[i][::-1])
    padding = [-1] * (height * width - len(blocks))

    def offsets(axis, size):
        counts = torch.tensor([pair[axis] for pair in blocks], dtype=torch.int64).bincount(minlength=size)
        return list(accumulate(counts.tolist(), initial=0))

    topology = Topology(*extension.topology(ends, block, height, width))
    assert {name: part.tolist() for name, part in topology._asdict().items()} == {
        "rows": [row for row, _ in blocks] + padding,
        "columns": [column for _, column in blocks] + padding,
        "row_offsets": offsets(0, height),
        "by_column": by_column + padding,
        "rows_by_column": [blocks[i][0] for i in by_column] + padding,
        "column_offsets": offsets(1, num_experts * width),
    }
    assert {part.dtype for part in topology} == {torch.int32}


@pytest.mark.gpu
@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("num_experts", [1, 256, 1024])
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 8), (257, 1), (1024, 8), (8193, 1), (16384, 8), (100003, 3)])
def test_the_plan_equals_its_twin_in_one_launch_and_in_two(tokens, top_k, num_experts, skewed, device):
    ids = torch.randint(-1, num_experts, (tokens, top_k), device=device)
    ids = ids.where(torch.rand(ids.shape, device=device) < 0.1, num_experts - 1) if skewed else ids.int()
    for num_rows, height in ((ids.numel(), 128), (ids.numel() // 3 + 1, 16)):
        actual, expected = (kernels.blocked_plan(ids, num_experts, num_rows, height) for kernels in (extension, plan))
        assert [torch.equal(a, e) for a, e in zip(actual, expected, strict=True)] == [True] * 6


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    values, width = torch.arange(1, 4, dtype=torch.int16, device=device)[:, None], 2**30
    spread = extension.replicate(values, torch.tensor([width - 1], dtype=torch.int32, device=device), width)
    expected = [[1, width - 1, 0, 0], [1, 0, width - 1, 0], [1, 0, 0, width - 1]]
    assert extension.histogram(spread, 4).tolist() == expected
