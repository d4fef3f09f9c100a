import subprocess
import sys
from functools import cache
from unittest.mock import MagicMock, Mock

import pytest
import torch
from oracle import Case

import moelab
from moelab.kernels.cuda import build
from moelab.ops import backends


def test_auto_means_the_extension_on_a_gpu_and_the_reference_elsewhere(device, best_backend):
    assert backends.resolve_backend("auto", device, torch.float32) == best_backend
    assert backends.resolve_backend("auto", device, torch.float64) == "reference"


@pytest.mark.parametrize(
    ("installed", "interpret", "dtype", "reason"),
    [
        (False, "1", torch.float32, "Triton is not installed"),
        (True, "0", torch.float32, "the tensors are on cpu"),
        (True, "1", torch.float64, "not torch.float64"),
        (True, "1", torch.bfloat16, "interpreter multiplies bfloat16 wrongly"),
    ],
)
def test_a_named_backend_that_cannot_serve_says_why(installed, interpret, dtype, reason, monkeypatch):
    monkeypatch.setattr(backends, "_has_triton", lambda: installed)
    monkeypatch.setenv("TRITON_INTERPRET", interpret)
    with pytest.raises(RuntimeError, match=reason):
        Case.random(4, 8, 8, 2, 1, dtype=dtype).forward("triton")


@pytest.fixture
def hopper(monkeypatch):
    """A card for which no one has asked for the extension yet."""
    monkeypatch.setattr(backends, "_has_triton", lambda: True)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for name in ("_too_old", "_load_extension", "extension_obstacle"):
        monkeypatch.setattr(backends, name, cache(getattr(backends, name).__wrapped__))
    return torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("error", "warns"), [(build.NoCompilerError("found no nvcc"), 0), (RuntimeError("gcc is too new"), 1)]
)
def test_without_the_extension_auto_means_triton_and_cuda_says_why(error, warns, hopper, monkeypatch, recwarn):
    monkeypatch.setattr(build, "load", load := Mock(side_effect=error))
    assert backends.resolve_backend("auto", hopper, torch.float16) == "triton"
    assert backends.extension_refusal("auto", hopper) == str(error)
    with pytest.raises(RuntimeError, match=f"backend 'cuda' cannot serve this call: {error}"):
        backends.resolve_backend("cuda", hopper, torch.float16)
    assert (load.call_count, len(recwarn)) == (1, warns)


def test_only_auto_and_cuda_build_the_extension(hopper, monkeypatch):
    monkeypatch.setattr(build, "load", load := Mock())
    for name in ("reference", "triton"):
        assert backends.resolve_backend(name, hopper, torch.float16) == name
        assert backends.extension_refusal(name, hopper) == f"the back end is {name!r}"
    assert not load.called
    assert [backends.resolve_backend(name, hopper, torch.float16) for name in ("auto", "cuda")] == ["cuda", "cuda"]


def test_other_systems_get_triton(hopper, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert backends.resolve_backend("auto", hopper, torch.float16) == "triton"


def test_cuda_refuses_the_cpu():
    with pytest.raises(RuntimeError, match="backend 'cuda' cannot serve this call: the tensors are on cpu"):
        moelab.MoE(8, 8, 4, backend="cuda")(torch.randn(3, 8))


def test_an_old_card_gets_the_reference(hopper, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert backends.resolve_backend("auto", hopper, torch.float16) == "reference"
    with pytest.raises(RuntimeError, match="cuda:0 is sm_75"):
        backends.resolve_backend("triton", hopper, torch.float16)


def test_kernels_run_without_autocast_and_leave_it_on(device):
    with torch.autocast(device.type, torch.float16):
        with backends.running_on(device):
            assert not torch.is_autocast_enabled(device.type)
        assert torch.is_autocast_enabled(device.type)


@pytest.mark.parametrize(("current", "switches"), [(0, 1), (1, 0)])
def test_kernels_switch_to_their_card_only_from_another(current, switches, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device", switch := MagicMock())
    with backends.running_on(torch.device("cuda", 1)):
        assert switch.return_value.__enter__.call_count == switches


def test_the_layer_trains_with_torch_alone():
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['triton', 'numpy', 'pandas', 'matplotlib', 'typer', 'tqdm']))\n"
        "import moelab, torch\n"
        "moelab.MoE(8, 8, 4)(torch.randn(3, 8)).output.sum().backward()\n"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
