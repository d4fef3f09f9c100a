"""The commands. Each only reads its arguments and prints; the work is in `moelab.lab`."""

import dataclasses
import json
import os
import re
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import moelab
from moelab import gates
from moelab.checks import check_count
from moelab.kernels.extension import build
from moelab.lab import metrics
from moelab.lab.bench import SHAPES, benchmark, cases, layer_rows, routing_cases, routing_rows, warm_up
from moelab.lab.bench.recorded import find_load
from moelab.lab.bench.roster import SPELLINGS
from moelab.lab.config import Config, find_profile
from moelab.lab.corpus import cache_dir, load_corpus
from moelab.lab.devices import compute_dtype, find_device
from moelab.lab.factories import build_gate, gate_name, try_gate
from moelab.lab.provenance import describe
from moelab.lab.sweep import run_key, sweep
from moelab.lab.train import train as run_training
from moelab.ops.backends import extension_obstacle, triton_obstacle
from moelab.storage import save_json

app = typer.Typer(
    help="A Mixture-of-Experts laboratory.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

Profile = Annotated[str, typer.Option(help="auto, smoke, cpu or gpu: sets the sizes and the device.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N, in place of the profile's.")]
Names = Annotated[list[str] | None, typer.Argument(help="Parts of notebooks' names, such as 02. Default: all.")]
Notebooks = Annotated[Path, typer.Option(help="Folder of the notebooks.")]
Figures = Annotated[Path, typer.Option(help="Folder of the results.")]


def _pairs(help: str, *flags: str) -> Any:
    return typer.Option(*flags, help=f"{help} May be repeated.", metavar="NAME=VALUE")


_GATES = f"module:factory, path.py:factory, or one of {', '.join(gates.names())}."
Corpus = Annotated[str | None, typer.Option(help="A text, JSON Lines or Parquet file, or a folder.")]
TextField = Annotated[str, typer.Option(help="The corpus's key or column that holds the text.")]
VocabSize = Annotated[int | None, typer.Option(help="256 is raw bytes. Default: the profile's.")]
Options = Annotated[list[str] | None, _pairs("An option of the gate, such as capacity_factor=1.25.")]
Settings = Annotated[list[str] | None, _pairs("Any field of the config, such as num_experts=32.", "--set")]


def _parse(pairs: list[str] | None) -> dict[str, Any]:
    """Values are JSON, inf, Python's True, False and None, or else text."""
    words, parsed = {"inf": float("inf"), "True": True, "False": False, "None": None}, {}
    for pair in pairs or []:
        name, equals, text = pair.partition("=")
        if not equals:
            raise ValueError(f"expected NAME=VALUE, got {pair!r}")
        try:
            value = json.loads(text)
        except ValueError:
            value = words.get(text, text)
        parsed[name.replace("-", "_")] = value
    return parsed


def _configure(
    config: Config, device: torch.device, settings: list[str] | None, options: list[str] | None, **flags: Any
) -> Config:
    fields = _parse(settings) | {name: value for name, value in flags.items() if value is not None}
    known = [field.name for field in dataclasses.fields(Config)]
    if unknown := [name for name in fields if name not in known]:
        raise ValueError(f"the config has no field {unknown[0]!r}; it has {', '.join(known)}")
    own = _parse(options)
    if "top_k" in own:  # for this gate alone, where --set would reach a baseline too
        fields["top_k"] = own.pop("top_k")
    if own:
        fields["gate_options"] = {**fields.get("gate_options", {}), **own}
    config = dataclasses.replace(config, **fields)
    # Before the corpus, which may take a while.
    x = torch.randn(config.batch // config.accumulation, config.context, config.dim, device=device)
    try_gate(gate_name(config.gate), config.build_gate().to(device), x)
    return config


def _show(facts: dict[str, Any]) -> None:
    for name, value in facts.items():
        print(f"{name:<19}{f'{value:.4f}' if isinstance(value, float) else value}")


@app.command()
def info() -> None:
    """Show versions, the device, and the back end that runs on it."""
    device = find_device("cuda" if torch.cuda.is_available() else "cpu")
    obstacles = {
        "fused kernels": triton_obstacle(device, compute_dtype(device)),
        "CUDA extension": extension_obstacle(device),
    }
    _show(describe(device) | {name: f"unavailable: {why}" if why else "available" for name, why in obstacles.items()})
    _show({"profile": find_profile().name, "gates": ", ".join(gates.names()), "cache": cache_dir()})


@app.command()
def ext(
    archs: Annotated[
        list[str] | None, typer.Argument(help="Such as 80 or 90a. Default: this machine's cards'.")
    ] = None,
) -> None:
    """Build the CUDA extension now, and not at its first use."""
    if not archs and not build.visible_archs():
        raise ValueError("found no NVIDIA GPU of sm_80 or newer; name the architectures to build for, such as 90a")
    print(build.build(archs) if archs else build.load())


@app.command()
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
    chosen, size = find_profile(profile), int(os.environ.get("WORLD_SIZE", 1) if "LOCAL_RANK" in os.environ else 1)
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
        run = run_training(config, text, device=target, checkpoint=folder / "checkpoint.pt", expert_ranks=sharing)
    if size > 1 and int(os.environ["RANK"]) > 0:
        return
    save_json("run", run, folder / "run.json")
    held_out = run["held_out"]
    _show({"held-out loss": held_out["loss"], "causal loss": held_out["causal_loss"], **metrics.of_record(held_out)})
    _show({"device": run["environment"]["device"], "backend": run["environment"]["backend"], "saved in": folder})


def _own_device(name: str, processes: int) -> AbstractContextManager[torch.device]:
    if processes == 1:
        return nullcontext(find_device(name))
    from moelab.lab.team import joined

    return joined(name)


@app.command("check-gate")
def check(
    gate: Annotated[str, typer.Argument(help=_GATES)],
    dim: int = 32,
    num_experts: int = 16,
    top_k: Annotated[int | None, typer.Option(help="Default: the gate's own.")] = None,
    option: Options = None,
    device: Annotated[str, typer.Option(help="cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Test that a gate is sound. The exit status is 1 if it is not."""
    options = _parse(option)
    if misplaced := [name for name in ("gate", "dim", "num_experts", "top_k") if name in options]:
        raise ValueError(f"{misplaced[0]} is an argument of this command, not an --option of the gate")
    check_count("dim", dim)
    check_count("num_experts", num_experts)
    target = find_device(device)
    torch.manual_seed(0)
    report = moelab.check_gate(build_gate(gate, dim, num_experts, top_k, **options).to(target), dim=dim)
    print(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command()
def compare(
    gate: Annotated[str, typer.Option(help=_GATES)],
    option: Options = None,
    baseline: Annotated[str, typer.Option(help="The gate to compare it with.")] = "topk",
    baseline_option: Annotated[list[str] | None, _pairs("An option of the baseline.")] = None,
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

    check_count("seeds", seeds)
    if clashes := [name for name in _parse(settings) if name in ("gate", "seed", "dense")]:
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
    runs = sweep(comparison.arms(own, other), range(seeds), text, out / "cache", device=target, jobs=jobs)
    save_json("sweep", {"runs": runs}, out / "sweep.json")
    print(f"{gate} against {baseline}: {own.steps} steps at the {chosen.name} profile on {text.name}, saved in {out}")
    print(comparison.Comparison(runs), alarm, sep="\n", end="")


@app.command()
def bench(
    shape: Annotated[list[str] | None, typer.Option(help=f"{', '.join(SHAPES)}. May be repeated.")] = None,
    tokens: Annotated[list[int] | None, typer.Option(help="Batch size. May be repeated.")] = None,
    routing: Annotated[bool, typer.Option("--routing", help="Time the steps from logits to a plan instead.")] = False,
    profile: Profile = "auto",
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="JSON file for every measurement.", dir_okay=False)] = None,
    contender: Annotated[
        list[str] | None, typer.Option(help=f"{', '.join(SPELLINGS)}. May be repeated. moelab always runs.")
    ] = None,
    load: Annotated[
        list[str] | None, typer.Option(help="balanced, skewed, or the folder of a trained run. May be repeated.")
    ] = None,
    corpus: Annotated[str | None, typer.Option(help="The corpus that such a run was trained on.")] = None,
    text_field: TextField = "text",
    cache: Annotated[
        Path | None, typer.Option(help="Folder of finished cases, from which a killed run resumes.", file_okay=False)
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(help="Processes that compile beforehand. Default: as many as fit.")
    ] = None,
) -> None:
    """Check and time fused_moe beside torch's own ways of computing it, and the peers that are installed."""
    from moelab.lab.study import standings, tables

    chosen = find_profile(profile)
    if routing and (
        given := [name for name, value in (("shape", shape), ("contender", contender), ("load", load)) if value]
    ):
        raise ValueError(f"--routing times DeepSeek-V3's gate alone, so it takes no --{given[0]}")
    if jobs is not None:
        check_count("jobs", jobs)
    target = find_device(device or chosen.device)
    if routing:
        record = benchmark(routing_cases(chosen.name, tokens), routing_rows, device=target, folder=cache)
    else:
        loads = [find_load(text, target, corpus, text_field) for text in load or ["balanced"]]
        todo = cases(chosen.name, shape, tokens, contenders=contender, loads=loads)
        record = benchmark(todo, layer_rows, device=target, folder=cache, prepare=partial(warm_up, jobs=jobs))
    if out:
        save_json("benchmark", record, out)
    print(
        "Milliseconds at the {} profile on {device}, {dtype}, {backend} back end".format(
            chosen.name, **record["environment"]
        )
    )
    table = tables.routing_times(record) / 1e3 if routing else tables.timings(record)
    print(table.to_string(float_format="{:.3f}".format, na_rep="-"))
    if not routing and len(ratios := standings.over_baseline(record)):
        print("\nTime over the baseline", ratios.to_string(float_format="{:.3f}".format, na_rep="-"), sep="\n")
    for line in (*tables.peers_found(record), *tables.skipped(record)):
        print(line)


@app.command()
def reproduce(
    names: Names = None,
    profile: Profile = "auto",
    parameter: Annotated[list[str] | None, _pairs("A notebook's parameter.", "--parameter", "-p")] = None,
    notebooks: Notebooks = Path("notebooks"),
    figures: Figures = Path("figures"),
) -> None:
    """Run the notebooks, reusing finished runs, and write FIGURES/PROFILE/."""
    from moelab.lab.study.notebooks import find_notebooks, run_all

    run_all(find_notebooks(notebooks, names or []), find_profile(profile).name, figures, _parse(parameter))


@app.command()
def publish(names: Names = None, notebooks: Notebooks = Path("notebooks"), figures: Figures = Path("figures")) -> None:
    """Copy a finished gpu run to FIGURES/published/ and into the notebooks' outputs."""
    from moelab.lab.study.notebooks import find_notebooks, publish

    publish(find_notebooks(notebooks, names or []), figures)
