"""The command that checks a gate."""

from typing import Annotated

import torch
import typer

import moelab
from moelab.checks import check_count
from moelab.cli.common import parse
from moelab.cli.runs import GATES, Options
from moelab.lab.devices import find_device
from moelab.lab.factories import build_gate
from moelab.lab.memory import require_memory


def check(
    gate: Annotated[str, typer.Argument(help=GATES)],
    dim: int = 32,
    num_experts: int = 16,
    top_k: Annotated[int | None, typer.Option(help="Default: the gate's own.")] = None,
    option: Options = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Test that a gate is sound. The exit status is 1 if it is not."""
    options = parse(option)
    if misplaced := [name for name in ("gate", "dim", "num_experts", "top_k") if name in options]:
        raise ValueError(f"{misplaced[0]} is an argument of this command, not an --option of the gate")
    check_count("dim", dim)
    check_count("num_experts", num_experts)
    target = find_device(device)
    # The checker keeps several copies of the router, and routes some hundreds of tokens.
    needed = 16 * dim * num_experts + 4096 * (dim + num_experts)
    require_memory(f"checking a gate with {dim=} and {num_experts=}", needed, target)
    torch.manual_seed(0)
    report = moelab.check_gate(build_gate(gate, dim, num_experts, top_k, **options).to(target), dim=dim)
    print(report)
    raise typer.Exit(0 if report.ok else 1)
