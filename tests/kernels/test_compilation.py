"""Every Triton kernel compiles for the cards that its tiles are for, and fits them. No GPU is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "shared_kib"), [(80, 163), (89, 99), (90, 227)])
@pytest.mark.parametrize(
    ("suite", "names", "hopper_products"),
    [("fused", 8, 5 * 7 + 2 * 6 + 3 * 4), ("adapted", 6, 4), ("sparse", 8, 2 * 7), ("trainer", 4, 2)],
)
def test_kernels_compile_and_fit_shared_memory(suite, names, hopper_products, capability, shared_kib):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"  # nothing here reads it, and it takes a seventh of the time
    command = [sys.executable, Path(__file__).with_name("cross_compile.py"), suite, str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = json.loads(done.stdout)
    assert len({kernel["name"] for kernel in kernels}) == names + (suite == "adapted" and capability == 90)
    assert max(kernel["shared"] for kernel in kernels) <= shared_kib * 1024
    assert not any(kernel["atomic"] or kernel["nested_descriptor"] or kernel["recompiled"] for kernel in kernels)
    hopper = [kernel for kernel in kernels if kernel["family"] == "hopper" and kernel["multiplies"]]
    assert len(hopper) == (hopper_products if capability == 90 else 0)
    assert all(kernel["wgmma"] and kernel["tma"] for kernel in hopper)
    # Triton 3.6 gets such a product wrong in a pipelined loop, and only a GPU would show it.
    assert [kernel["name"] for kernel in kernels if kernel["factor_in_registers"]] == []
    if suite == "adapted" and capability < 90:  # 4-bit weights go from their decoding straight to the tensor cores
        assert [kernel["staged"] for kernel in kernels if kernel["decodes"] and kernel["family"] != "fp32"] == [
            False
        ] * 6
