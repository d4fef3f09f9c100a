"""The commands that train several models on paired seeds."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

import moelab
from moelab.checks import check_count
from moelab.cli.common import Device, Profile, pairs, parse, parse_lists
from moelab.cli.runs import FIELDS, GATES, CorpusFlags, Options, Settings, configure, with_corpus_flags
from moelab.lab import profiles
from moelab.lab import race as racing
from moelab.lab.config import Config
from moelab.lab.devices import find_device
from moelab.lab.profiles import find_profile
from moelab.lab.sweep import Runs
from moelab.lab.sweep import sweep as run_sweep
from moelab.storage import atomic, save_json, sole_writer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DENSE, _PICTURE = "dense", "figure.png"
Seeds = Annotated[int, typer.Option(help="How many paired seeds, counted from 0.")]
Out = Annotated[Path, typer.Option(help="Folder of the runs, the table and the figure.", file_okay=False)]


@with_corpus_flags
def compare(
    text: CorpusFlags,
    gate: Annotated[str, typer.Option(help=GATES)],
    option: Options = None,
    baseline: Annotated[
        list[str] | None, typer.Option(help="A gate to compare it with, or dense. May be repeated. Default: topk.")
    ] = None,
    baseline_option: Annotated[
        list[str] | None, pairs("An option of each baseline's gate, or as BASELINE.NAME=VALUE of one.")
    ] = None,
    seeds: Seeds = 3,
    steps: int | None = None,
    settings: Settings = None,
    profile: Profile = "auto",
    device: Device = None,
    out: Out = Path("runs", "compare"),
) -> None:
    """Check a gate, then train it and its baselines on paired seeds. The same command again resumes."""
    from moelab.lab.study import comparison

    check_count("seeds", seeds, maximum=10_000)
    fields, names, chosen = parse(settings), baseline or ["topk"], find_profile(profile)
    _refuse_clashes("compare", fields, ("gate", "seed", "dense"))
    target = find_device(device or chosen.device)
    own = configure(chosen.config, target, fields, parse(option), gate=gate, steps=steps)
    others = {
        name: replace(own, dense=True)
        if name == DENSE
        else configure(chosen.config, target, fields, options, gate=name, steps=steps)
        for name, options in _options_by_baseline(names, baseline_option or []).items()
    }
    arms = comparison.arms(own, *others.values()) if len(others) == 1 else {comparison.GATE: own, **others}
    alarm = _checked(own, target)
    with _trained(arms, seeds, text, chosen, target, out) as (runs, origin):
        title, compared = f"{gate} against {', '.join(names)}: {own.steps} steps {origin}", comparison.Comparison(runs)
        print(title, compared, sep="\n")
        _save(compared.figure(title), out)
    print(alarm, end="")


def _checked(config: Config, device: torch.device) -> str:
    """Print the check of its gate, and return any alarm, to repeat below the results."""
    report, gate = moelab.check_gate(config.build_gate().to(device), dim=config.dim), config.gate
    alarm = "" if report.ok else f"\n*** {gate} FAILED ITS CHECK: see the table above before trusting any result ***\n"
    print(report, alarm, sep="\n", flush=True)
    return alarm


def _options_by_baseline(names: list[str], given: list[str]) -> dict[str, dict[str, Any]]:
    if len(set(names)) < len(names):
        raise ValueError(f"each baseline may stand once, got {', '.join(names)}; moelab sweep varies a gate's options")
    gates, options = [name for name in names if name != DENSE], {name: dict[str, Any]() for name in names}
    scoped = [(pair.partition("=")[0].rpartition(".")[0], pair) for pair in given]
    for owner, pair in sorted(scoped, key=lambda each: bool(each[0])):  # a baseline's own option wins
        if not (owners := [name for name in gates if owner in ("", name)]):
            raise ValueError(f"no baseline takes {pair}; those with a gate are: {', '.join(gates) or 'none'}")
        for name in owners:
            options[name] |= parse([pair.removeprefix(f"{owner}.")])
    return options


@with_corpus_flags
def sweep(
    text: CorpusFlags,
    grid: Annotated[
        list[str],
        typer.Option(
            help="A field of the config or an option of the gate, and its values. gate may be dense. May be repeated.",
            metavar="NAME=VALUE,VALUE",
        ),
    ],
    gate: Annotated[str | None, typer.Option(help=GATES)] = None,
    option: Options = None,
    seeds: Seeds = 3,
    steps: int | None = None,
    settings: Settings = None,
    profile: Profile = "auto",
    device: Device = None,
    out: Out = Path("runs", "sweep"),
) -> None:
    """Train every combination of some settings on paired seeds, and draw them. The same command again resumes."""
    from moelab.lab.study import comparison
    from moelab.lab.study import grid as grids

    check_count("seeds", seeds, maximum=10_000)
    flags = {name: value for name, value in (("gate", gate), ("steps", steps)) if value is not None}
    axes, fields, options, chosen = parse_lists(grid), parse(settings) | flags, parse(option), find_profile(profile)
    _refuse_clashes("sweep", [*fields, *axes], ["seed"])
    _refuse_clashes("--grid", [*fields, *options], axes)
    target, arms = find_device(device or chosen.device), {}
    for name, point in grids.points(axes).items():
        own_fields = fields | {key: value for key, value in point.items() if key in FIELDS}
        if own_fields.get("gate") == DENSE:
            own_fields |= {"gate": chosen.config.gate, "dense": True}
        own_options = options | {key: value for key, value in point.items() if key not in FIELDS}
        arms[name] = configure(chosen.config, target, own_fields, own_options)
    with _trained(arms, seeds, text, chosen, target, out) as (runs, origin):
        compared = comparison.Comparison(runs)
        print(f"A grid over {', '.join(axes)} {origin}", compared, sep="\n")
        _save(grids.figure(axes, compared.results), out)


@with_corpus_flags
def race(
    text: CorpusFlags,
    gate: Annotated[str | None, typer.Option(help=f"The challenger's: {GATES}")] = None,
    option: Options = None,
    settings: Settings = None,
    seconds: Annotated[float | None, typer.Option(help="One budget, in place of the profile's.")] = None,
    trials: Annotated[int | None, typer.Option(help="The changes that each side tries at each budget.")] = None,
    seeds: Seeds = 3,
    profile: Profile = "auto",
    device: Device = None,
    out: Out = Path("runs", "race"),
) -> None:
    """Find the best dense model and MoE for a budget of seconds, and time how much sooner the MoE reaches its loss.

    --gate, --option and --set change a copy of the MoE champion, which races too. The same command again resumes, and
    another challenger reuses the champions' runs.
    """
    from moelab.lab.study.finish import Finish
    from moelab.lab.study.plots.race import loss_by_seconds

    check_count("seeds", seeds, maximum=racing.TUNING_SEED)
    fields, options, chosen = parse(settings), parse(option), find_profile(profile)
    _refuse_clashes("race", fields, (*racing.FIXED, "gate", "seed", "context", "eval_windows"))
    target, (source, start, own) = find_device(device or chosen.device), profiles.RACES[chosen.name]
    budgets = own if seconds is None else [(seconds, own[0][1])]
    budgets = budgets if trials is None else [(each, trials) for each, _ in budgets]

    def challenger(champion: Config) -> Config:
        config = champion if gate is None else racing.with_gate(champion, gate)
        return configure(config, target, {"gate_options": config.gate_options} | fields, options)

    enters = bool(gate or fields or options)
    alarm = _checked(challenger(start), target) if enters else ""
    track = racing.Race(text.load(chosen._replace(corpus=source)), target, out / "cache")
    with sole_writer(out / "race.json"):
        record = track.run(start, budgets, range(seeds), challenger=challenger if enters else None)
        (out / _PICTURE).unlink(missing_ok=True)
        finish = Finish(save_json("benchmark", record, out / "race.json")["rows"])
        with atomic(out / "results.csv") as scratch:
            finish.by_seed.to_csv(scratch)
        print(f"\nAt the {chosen.name} profile on {record['corpus']}, {record['environment']['device']}\n{finish}")
        _save(loss_by_seconds(finish), out)
    print(alarm, end="")


def _refuse_clashes(owner: str, given: Iterable[str], owned: Iterable[str]) -> None:
    if clashes := set(given) & set(owned):
        raise ValueError(f"{owner} sets {min(clashes)} itself, so no other flag can")


@contextmanager
def _trained(
    arms: Mapping[str, Config],
    seeds: int,
    text: CorpusFlags,
    profile: profiles.Profile,
    device: torch.device,
    out: Path,
) -> Iterator[tuple[Runs, str]]:
    """The runs and the words that say where they ran, while no other process may write to `out`."""
    from moelab.lab.study import tables

    corpus, jobs = text.load(profile), 1 if profile.name == "smoke" else None
    with sole_writer(out / "sweep.json"):
        runs = run_sweep(arms, range(seeds), corpus, out / "cache", device=device, jobs=jobs)
        (out / _PICTURE).unlink(missing_ok=True)  # or a failure to draw would leave it beside other runs
        save_json("sweep", {"runs": runs}, out / "sweep.json")
        with atomic(out / "results.csv") as scratch:
            tables.results(runs).to_csv(scratch)
        yield runs, f"at the {profile.name} profile on {corpus.name}"


def _save(figure: "Figure", out: Path) -> None:
    from moelab.lab.study.plots.style import save

    save(figure, out / _PICTURE)
    print(f"The runs, results.csv and {_PICTURE} are in {out}")
