"""The commands that train models and check gates."""

import dataclasses
import os
import re
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import moelab
from moelab import gates
from moelab.checks import check_count
from moelab.cli.common import Device, Profile, TextField, pairs, parse, show
from moelab.lab import metrics
from moelab.lab.config import Config, find_profile
from moelab.lab.corpus import load_corpus
from moelab.lab.devices import find_device
from moelab.lab.factories import build_gate, gate_name, try_gate
from moelab.lab.identity import identity, require_same_run
from moelab.lab.memory import check_fits, require_memory
from moelab.lab.sweep import run_key, sweep
from moelab.lab.train import train as run_training
from moelab.storage import load_json, save_json, sole_writer

_GATES = f"module:factory, path.py:factory, or one of {', '.join(gates.names())}."
Corpus = Annotated[str | None, typer.Option(help="A text, JSON Lines or Parquet file, or a folder.")]
VocabSize = Annotated[int | None, typer.Option(help="256 is raw bytes. Default: the profile's.")]
Options = Annotated[list[str] | None, pairs("An option of the gate, such as capacity_factor=1.25.")]
Settings = Annotated[list[str] | None, pairs("Any field of the config, such as num_experts=32.", "--set")]


def _configure(
    config: Config, device: torch.device, settings: list[str] | None, options: list[str] | None, **flags: Any
) -> Config:
    fields = parse(settings) | {name: value for name, value in flags.items() if value is not None}
    known = [field.name for field in dataclasses.fields(Config)]
    if unknown := [name for name in fields if name not in known]:
        raise ValueError(f"the config has no field {unknown[0]!r}; it has {', '.join(known)}")
    own = parse(options)
    if "top_k" in own:  # for this gate alone, where --set would reach a baseline too
        fields["top_k"] = own.pop("top_k")
    if own:
        fields["gate_options"] = {**fields.get("gate_options", {}), **own}
    config = dataclasses.replace(config, **fields)
    # Before the corpus, which may take a while.
    check_fits(config, 256, device, _processes())
    x = torch.randn(config.batch // config.accumulation, config.context, config.dim, device=device)
    try_gate(gate_name(config.gate), config.build_gate().to(device), x)
    return config


def train(
    corpus: Corpus = None,
    text_field: TextField = "text",
    vocab_size: VocabSize = None,
    gate: Annotated[str | None, typer.Option(help=_GATES)] = None,
    option: Options = None,
    steps: int | None = None,
    seed: int | None = None,
    settings: Settings = None,
    profile: Profile = "auto",
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Folder of the run. Default: one under runs/.")] = None,
    expert_ranks: Annotated[
        int | None, typer.Option(help="Under torchrun, how many processes share out the experts. Default: all.")
    ] = None,
) -> None:
    """Train a small language model, under torchrun on several processes. The same command again resumes it."""
    chosen, size = find_profile(profile), _processes()
    if size == 1 and expert_ranks not in (None, 1):
        raise ValueError(f"--expert-ranks {expert_ranks} needs that many processes; start them with torchrun")
    with _own_device(device or chosen.device, size) as target:
        config = _configure(chosen.config, target, settings, option, gate=gate, steps=steps, seed=seed)
        text = load_corpus(
            corpus, vocab_size=chosen.vocab_size if vocab_size is None else vocab_size, text_field=text_field
        )
        name = re.split(r"\W", gate_name(config.gate))[-1]
        folder = out or Path("runs", f"{name}-{run_key(config, text, target)[:8]}")
        sharing = None if size == 1 else size if expert_ranks is None else expert_ranks
        first, saved = size == 1 or int(os.environ["RANK"]) == 0, folder / "run.json"
        with sole_writer(saved) if first else nullcontext():
            if saved.exists() and not (folder / "checkpoint.pt").exists():
                require_same_run(saved, load_json("run", saved), identity(config, text))
            run = run_training(config, text, device=target, checkpoint=folder / "checkpoint.pt", expert_ranks=sharing)
            if not first:
                return
            save_json("run", run, saved)
    held_out = run["held_out"]
    show({"held-out loss": held_out["loss"], "causal loss": held_out["causal_loss"], **metrics.of_record(held_out)})
    show({"device": run["environment"]["device"], "backend": run["environment"]["backend"], "saved in": folder})


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1) if "LOCAL_RANK" in os.environ else 1)


def _own_device(name: str, processes: int) -> AbstractContextManager[torch.device]:
    if processes == 1:
        return nullcontext(find_device(name))
    from moelab.lab.train.team import joined

    return joined(name)


def check(
    gate: Annotated[str, typer.Argument(help=_GATES)],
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


def compare(
    gate: Annotated[str, typer.Option(help=_GATES)],
    option: Options = None,
    baseline: Annotated[str, typer.Option(help="The gate to compare it with.")] = "topk",
    baseline_option: Annotated[list[str] | None, pairs("An option of the baseline.")] = None,
    seeds: Annotated[int, typer.Option(help="How many paired seeds, counted from 0.")] = 3,
    steps: int | None = None,
    settings: Settings = None,
    corpus: Corpus = None,
    text_field: TextField = "text",
    vocab_size: VocabSize = None,
    profile: Profile = "auto",
    device: Device = None,
    out: Annotated[Path, typer.Option(help="Folder of the runs.", file_okay=False)] = Path("runs", "compare"),
) -> None:
    """Check a gate, then train it and a baseline on paired seeds. The same command again resumes."""
    from moelab.lab.study import comparison

    check_count("seeds", seeds, maximum=10_000)
    if clashes := [name for name in parse(settings) if name in ("gate", "seed", "dense")]:
        raise ValueError(f"compare sets {clashes[0]} itself, so --set cannot")
    chosen = find_profile(profile)
    target = find_device(device or chosen.device)
    own = _configure(chosen.config, target, settings, option, gate=gate, steps=steps)
    other = _configure(chosen.config, target, settings, baseline_option, gate=baseline, steps=steps)
    report = moelab.check_gate(own.build_gate().to(target), dim=own.dim)
    alarm = "" if report.ok else f"\n*** {gate} FAILED ITS CHECK: see the table above before trusting any result ***\n"
    print(report, alarm, sep="\n", flush=True)
    text = load_corpus(
        corpus, vocab_size=chosen.vocab_size if vocab_size is None else vocab_size, text_field=text_field
    )
    jobs = 1 if chosen.name == "smoke" else None
    with sole_writer(out / "sweep.json"):
        runs = sweep(comparison.arms(own, other), range(seeds), text, out / "cache", device=target, jobs=jobs)
        save_json("sweep", {"runs": runs}, out / "sweep.json")
    print(f"{gate} against {baseline}: {own.steps} steps at the {chosen.name} profile on {text.name}, saved in {out}")
    print(comparison.Comparison(runs), alarm, sep="\n", end="")
