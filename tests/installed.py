"""What install.sh runs where moelab is installed without extras. Its argument is the checkout."""

import sys
from importlib import metadata
from pathlib import Path

import torch

import moelab
from moelab.kernels.cuda import build


def check_files(checkout):
    assert Path(moelab.__file__).is_relative_to(sys.prefix), f"{moelab.__file__} is not the installed copy"
    csrc = {path.relative_to(checkout / "csrc").as_posix() for path in (checkout / "csrc").rglob("*.cu*")}
    sources = {f"moelab/kernels/cuda/csrc/{name}" for name in csrc}
    files = [path for path in (checkout / "src/moelab").rglob("[!.]*.*") if path.is_file() and path.suffix != ".pyc"]
    modules = {path.relative_to(checkout / "src").as_posix() for path in files}
    installed = {
        str(path)
        for path in metadata.files("moelab")
        if not path.parts[0].endswith(".dist-info") and path.parts[-2:] != ("bin", "moelab")
    }
    assert not (strays := installed - sources - modules), f"installed by accident: {sorted(strays)}"
    assert not (missing := (sources | modules) - installed), f"not installed: {sorted(missing)}"
    assert set(build.sources()) == csrc


def check_training():
    torch.manual_seed(0)
    layer, x = moelab.MoE(16, 32, 8, gate="deepseek_v3", top_k=2), torch.randn(64, 16)
    optimizer, losses = torch.optim.Adam(layer.parameters(), lr=0.01), []
    for _ in range(50):
        y, aux_loss, _ = layer(x)
        loss = (y - x.sin()).square().mean()
        optimizer.zero_grad()
        (loss + aux_loss).backward()
        optimizer.step()
        moelab.update_gates(layer)
        losses.append(loss.item())
    print(f"The layer's loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    assert losses[-1] < losses[0] / 4


if __name__ == "__main__":
    check_files(Path(sys.argv[1]))
    check_training()
