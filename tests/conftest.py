"""With a GPU the tests run on it. Without one they run on the CPU, and Triton interprets the kernels."""

import gc
import json
import os
import random
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import settings

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import interpreter_builder

    # The interpreter would repeat all integer arithmetic in 64 bits, for an assertion that it then drops.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

# For the programs that tests start.
_SOURCE = str(Path(__file__).parents[1] / "src")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_SOURCE, os.environ.get("PYTHONPATH")]))

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # pytest-xdist gives each core a process


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers again


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report leaks at exit


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def parts_by_size_alone(monkeypatch):
    """Or the parts of a trace would depend on how fast the test runs."""
    if recording := sys.modules.get("moelab.traces.recording"):
        monkeypatch.setattr(recording, "PART_SECONDS", 3600)


@pytest.fixture(autouse=True)
def choose_afresh():
    """Kernels are chosen once for each product, and tests patch the rules. Call it after a patch in mid-test."""
    from moelab.ops import select

    def forget():
        select._choose.cache_clear()
        select._choose_decode.cache_clear()

    forget()
    yield forget
    forget()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture(scope="session")
def extension_loaded(device):
    """On a GPU the extension's tests need nvcc or a cached build."""
    from moelab.ops.backends import extension_obstacle

    if HAS_GPU and (obstacle := extension_obstacle(device)):
        (pytest.skip if "no suitable nvcc" in obstacle else pytest.fail)(obstacle)


@pytest.fixture(scope="session")
def best_backend(device):
    """What "auto" must mean here."""
    from moelab.ops.backends import extension_obstacle

    if not HAS_GPU:
        return "reference"
    return "triton" if "no suitable nvcc" in (extension_obstacle(device) or "") else "cuda"


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    if request.param == "triton":
        pytest.importorskip("triton")
    return request.param


@pytest.fixture(params=["auto", "triton"])
def auto_and_triton(request, monkeypatch):
    """For calls that name no back end: without a GPU this is their only way to the Triton kernels."""
    from moelab.ops import backends

    if request.param == "triton":
        pytest.importorskip("triton")
    resolve = backends.resolve_backend
    monkeypatch.setattr(backends, "resolve_backend", lambda _, *tensors: resolve(request.param, *tensors))


@pytest.fixture
def poisoned():
    """Every new tensor starts as NaN or the largest integer, so reading what nothing wrote shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """Lines that a small model can learn to predict."""
    path = tmp_path_factory.mktemp("text") / "sums.txt"
    pairs = (divmod(each, 11) for each in random.Random(0).choices(range(77), k=3000))
    path.write_text("".join(f"{a} plus {b} makes {a + b}\n" for a, b in pairs))
    return path


@pytest.fixture
def corpus(text_file, monkeypatch):
    from moelab.lab.corpus import load_corpus

    monkeypatch.setenv("MOELAB_CACHE", str(text_file.parent / "cache"))
    return load_corpus(text_file)


@pytest.fixture
def edit(monkeypatch):
    """Append text to a module of moelab, as far as keys can tell."""
    from moelab.lab.sources import MODULES

    return lambda module, text="edited = True": monkeypatch.setitem(MODULES, module, MODULES[module] + text.encode())


@pytest.fixture
def version_1_corpus(tmp_path_factory):
    """The tokens of the runs in version_1, as the first release left them in its cache."""
    from moelab.lab.corpus import load_corpus

    folder, run = tmp_path_factory.mktemp("tokens"), Path(__file__).parent / "version_1" / "run.json"
    text = "".join(f"{n % 7} plus {n % 11} makes {n % 7 + n % 11}\n" for n in range(3000)) + "\n"
    cut = len(text) - round(0.05 * len(text))
    sides = {"train": text[:cut], "held_out": text[cut:]}
    for name, side in sides.items():
        (folder / f"{name}.bin").write_bytes(side.encode("utf-16-le"))
    manifest = {"name": "sums.txt", "fingerprint": json.loads(run.read_bytes())["corpus"]["fingerprint"], "merges": []}
    stretches = {name: [["", len(side)]] for name, side in sides.items()}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"stretches": stretches}))
    return load_corpus(folder)


@pytest.fixture
def no_triton(monkeypatch, device, extension_loaded):
    """Whatever the extension's kernels for Hopper do not serve fails."""
    from moelab.kernels import triton
    from moelab.kernels.interface import Kernels, card_family

    if card_family(device) != "hopper":
        pytest.skip("needs a Hopper card")
    only_quantising = Kernels._make([None] * len(Kernels._fields))._replace(quantize_rows=triton.quantize.quantize_rows)
    monkeypatch.setattr(triton, "offer", lambda product: only_quantising)


@pytest.fixture
def force_tiles(monkeypatch, device):
    """Make Triton take one row of its tables."""
    triton = pytest.importorskip("moelab.kernels.triton")

    def force(family, height):
        if family == "hopper" and device.type == "cuda" and triton.tiles.card_family(device) != "hopper":
            pytest.skip("needs a Hopper card")
        monkeypatch.setattr(triton.tiles, "card_family", lambda device: family)
        for module in (triton.tiles, triton.plan):
            monkeypatch.setattr(module, "block_height", lambda *sizes: height)

    return force
