import json
import runpy
import shutil
import sys
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import moelab
from moelab import traces

VERSION_1 = Path(__file__).parent / "version_1"  # never written again: later releases must open it as it is


def record_steps(path):
    """Parts 1 to 3 hold a step each: 2 layers of 2 sequences of 3 tokens."""
    layers = torch.nn.ModuleList(moelab.MoE(8, 8, 4) for _ in range(2))
    with traces.record(layers, path, part_routes=1) as recorder:
        for step in range(3):
            recorder.label(step=10 * step, domain=["a", "b"], tokens=torch.arange(6).view(2, 3))
            for layer in layers.train(step < 2):
                layer(torch.randn(2, 3, 8))
    return recorder.trace


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record_steps(tmp_path_factory.mktemp("trace [1] é"))


@pytest.fixture
def parts(trace, tmp_path):
    return [Path(shutil.copy(path, tmp_path)) for path in sorted(trace.path.iterdir())]


def columns(rows):
    return {name: column.tolist() for name, column in vars(rows).items()}


def test_a_trace_of_version_1_opens():
    trace = traces.load(VERSION_1)
    assert (trace.layers, trace.complete) == ((("0", 4, 1), ("1", 3, 0)), True)
    assert (trace.steps, trace.domains, trace.phases) == ((5,), ("code", "prose"), ("prefill", "training"))
    assert columns(trace.read()) == {
        "layer": [0, 0, 0, 1, 1, 1, 1],
        "rank": [0] * 7,
        "call": [0] * 6 + [1],
        "step": [5] * 6 + [-1],
        "phase": ["training"] * 6 + ["prefill"],
        "domain": ["prose", "prose", "code"] * 2 + [""],
        "sequence": [0, 0, 1, 0, 0, 1, 2],
        "position": [0, 1, 0, 0, 1, 0, 0],
        "token": [7, 8, 9, 7, 8, 9, -1],
        "experts": [[0, 3], [2, -1], [1, 1], [2, -1], [0, -1], [1, -1], [0, 2]],
        "weights": [[0.5, 0.5], [0.5, 0], [0.5, 0.5], [1, 0], [1, 0], [1, 0], [0.5, 0.5]],
        "chosen": [[0, 3], [2, 4], [1, 1], [2, -1], [0, -1], [1, -1], [0, 2]],
        "identity_weight": [0, 0.5, 0, 0, 0, 0, 0],
    }


def some(values):
    return st.none() | st.sampled_from(values) | st.lists(st.sampled_from(values), max_size=2)


@given(
    st.fixed_dictionaries(
        {
            "layer": some([0, 1]),
            "step": some([0, 10, 20, -1]),
            "phase": some(["training", "prefill"]),
            "domain": some(["a", "b", ""]),
            "call": some([0, 2, 9]),
        }
    )
)
def test_a_selection_is_the_rows_that_match(trace, wanted):
    rows, selection = trace.read(), trace.select(**wanted)
    for name, values in wanted.items():
        if values is not None:
            rows = rows[np.array([value in np.atleast_1d(values).tolist() for value in getattr(rows, name)], bool)]
    assert columns(selection.read()) == columns(rows)
    assert len(selection) == sum(map(len, selection.batches())) == len(rows)


def test_batches_are_one_layer_of_one_part_and_selections_narrow(trace):
    assert [(*set(rows.layer), *set(rows.step)) for rows in trace.batches()] == [
        (layer, step) for step in (0, 10, 20) for layer in (0, 1)
    ]
    rows = trace.select(step=np.array([0, 10]), domain="b").select(step=[10, 20], layer="1").read()
    tensors = rows.tensors()
    assert (tensors["token"].tolist(), tensors["step"].tolist()) == ([3, 4, 5], [10] * 3)
    assert (tensors["experts"].dtype, tensors["weights"].dtype) == (torch.int64, torch.float32)
    assert pq.read_table(trace.path).num_rows == len(trace) == 36


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"layer": 2}, "layer must be from 0 to 1, got 2"),
        ({"layer": "ffn"}, "layer must be one of '0', '1', got 'ffn'"),
        ({"step": 5}, r"no step 5, only \[0, 10, 20\]"),
        ({"domain": ["a", "c"]}, "no domain 'c'"),
        ({"phase": "decoding"}, "no phase 'decoding'"),
        ({"rank": 1}, "no rank 1"),
    ],
)
def test_selecting_what_is_not_there_is_an_error(trace, wanted, message):
    with pytest.raises(ValueError, match=message):
        trace.select(**wanted)


@pytest.mark.parametrize("kept", [None, 0, 4, 500, -1])
def test_a_cut_off_trace_opens_up_to_its_last_whole_part(trace, parts, tmp_path, kept):
    """A killed process leaves a scratch file in place of the part; a full disk or a broken copy leaves its start."""
    whole = parts[3].read_bytes()
    parts[3].unlink()
    (tmp_path / f".{parts[3].name}.1.tmp" if kept is None else parts[3]).write_bytes(whole[: kept or 0])
    with pytest.warns(UserWarning, match=f"cut off after 24 rows.*{'not its last' if kept is None else 'truncated'}"):
        cut = traces.load(tmp_path)
    assert not cut.complete
    assert columns(cut.read()) == columns(trace.select(step=[0, 10]).read())


def test_damage_before_the_last_part_is_an_error(parts, tmp_path):
    parts[2].write_bytes(parts[2].read_bytes()[:-10])
    with pytest.raises(ValueError, match=f"{parts[2].name} is damaged"):
        traces.load(tmp_path)
    shutil.copy(record_steps(tmp_path / "other").path / parts[2].name, tmp_path)
    with pytest.raises(ValueError, match=f"{parts[2].name} does not belong here"):
        traces.load(tmp_path)
    parts[2].unlink()
    with pytest.raises(ValueError, match=f"damaged: {parts[2].name} is missing"):
        traces.load(tmp_path)


@example(place=2461, bit=1)  # these two are in a page's header, and only moelab's checksum sees them
@example(place=2463, bit=3)
@given(place=st.integers(0, 10**6), bit=st.integers(0, 7))
def test_a_flipped_bit_is_an_error_or_changes_nothing(tmp_path_factory, place, bit):
    folder = shutil.copytree(VERSION_1, tmp_path_factory.mktemp("flipped"), dirs_exist_ok=True)
    path = sorted(folder.iterdir())[1]
    content = bytearray(path.read_bytes())
    content[place % len(content)] ^= 1 << bit
    path.write_bytes(content)

    def outcome(folder):
        try:
            trace = traces.load(folder)
            return trace.layers, trace.steps, trace.domains, columns(trace.read())
        except ValueError as error:
            return path.name in str(error)

    assert outcome(folder) in (True, outcome(VERSION_1))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "has trace format 2, but this moelab reads format 1; upgrade moelab"),
        ({"format": "other"}, "is not a moelab trace file"),
        ({"end": None}, "header does not match its checksum"),
    ],
)
def test_a_last_part_that_is_whole_but_not_understood_is_an_error(parts, tmp_path, change, message):
    table = pq.read_table(parts[3])
    metadata = table.schema.metadata
    metadata[b"moelab"] = json.dumps(json.loads(metadata[b"moelab"]) | change)
    pq.write_table(table.replace_schema_metadata(metadata), parts[3])
    with pytest.raises(ValueError, match=message):
        traces.load(tmp_path)


def test_what_is_not_a_trace_is_named(parts, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / ".DS_Store").write_text("other files do no harm")
    with warnings.catch_warnings(action="error"):
        assert traces.load(str(tmp_path)).complete
    with pytest.raises(FileNotFoundError, match=r"no trace at .*absent"):
        traces.load(tmp_path / "absent")
    with pytest.raises(NotADirectoryError, match="a trace is a folder of parts"):
        traces.load(parts[1])
    with pytest.raises(ValueError, match="empty holds no whole part"):
        traces.load(tmp_path / "empty")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"needs pyarrow: .*moelab\[traces\]"):
        runpy.run_path(traces.__file__)


def test_reading_takes_little_more_than_the_rows(tmp_path):
    layer = moelab.MoE(4, 4, 4)
    with traces.record(layer, tmp_path, part_routes=1) as recorder:
        for _ in range(30):
            layer(torch.randn(500, 4))
    trace, before = recorder.trace, pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(before))
    tracemalloc.start()
    rows, peak = trace.read(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    pa.set_memory_pool(before)
    assert peak + pool.max_memory() < 1.4 * sum(column.nbytes for column in vars(rows).values())
