"""One notebook's folder: its measurements, figures and claims."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from joblib import cpu_count
from matplotlib.figure import Figure

from moelab.lab.bench.loads import Load
from moelab.lab.bench.recorded import short_run_load
from moelab.lab.bench.records import BROKEN, Measure, Prepare, benchmark
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.devices import find_device
from moelab.lab.identity import own_code
from moelab.lab.memory import step_bytes
from moelab.lab.profiles import find_profile
from moelab.lab.provenance import code_of, describe
from moelab.lab.study import tables
from moelab.lab.study.claims import CLAIMS, FAILED, HOLDS, NOT_JUDGED, PUBLISHED, PUBLISHED_PROFILE, ClaimsFailed
from moelab.lab.study.plots import legibility, style
from moelab.lab.study.stats import interval, verdict
from moelab.lab.sweep import Runs, sweep
from moelab.storage import load_json, save_json

SEPARATE = "separate"
# A run compiles and evaluates its model on the host, and meanwhile others can have the card.
_MOST_ON_A_CARD = 6
# Its uncompiled evaluation takes more memory than a step, and its process has a CUDA context.
_TIMES_A_STEP, _BYTES_BESIDE = 2, 6 * 2**30


class Study:
    """Keeps a notebook's results in `figures`/`profile`/`name`.

    With `measure` off, it reads the measurements saved there and needs no GPU. Only then may
    `profile` be "published": reproducing means computing again.
    """

    def __init__(self, name: str, profile: str, figures: str | Path, *, measure: bool = True) -> None:
        if profile == PUBLISHED and measure:
            raise ValueError('the profile "published" can only be redrawn: set measure = False')
        self.profile = find_profile(PUBLISHED_PROFILE if profile == PUBLISHED else profile)
        self.folder = Path(figures) / (PUBLISHED if profile == PUBLISHED else self.profile.name) / name
        self.measure = measure
        # Notebooks share their runs, but not at smoke: there they go side by side, and would race for a checkpoint.
        self.cache = self.folder.parent / "cache" / (name if self.profile.name == "smoke" else "")
        self._environment: dict[str, Any] = {}
        self._modules: set[str] = set()  # all that measured for this notebook
        self._outdated: list[str] = []  # the arms that the saved runs are not of
        self._claims: dict[str, dict[str, Any]] = {}
        self._broken: list[str] = []  # the benchmarks' cases that raised
        self._pictures: list[str] = []
        self._notes: dict[str, str] = {}
        if measure:
            (self.folder / CLAIMS).unlink(missing_ok=True)  # it marks a finished run

    def jobs(self, configs: Iterable[Config]) -> int | None:
        """How many runs of `configs` go at once. None is one for each core."""
        if self.profile.device == "cpu":
            return 1 if self.profile.name == "smoke" else None
        card = find_device(self.profile.device)
        step = max((step_bytes(config, self.profile.vocab_size, card)[0] for config in configs), default=0)
        fitting = torch.cuda.get_device_properties(card).total_memory // (_TIMES_A_STEP * step + _BYTES_BESIDE)
        return max(1, min(fitting, cpu_count(), _MOST_ON_A_CARD))

    def config(self, overrides: Mapping[str, Any], varied: Sequence[str] = (), start: Config | None = None) -> Config:
        """The profile's config, or `start`, with `overrides`, which must leave alone what the notebook varies."""
        if clashes := [name for name in (*overrides, *overrides.get("gate_options", ())) if name in (*varied, "seed")]:
            raise ValueError(f"this notebook sets {clashes[0]} itself, so overrides cannot")
        return replace(start or self.profile.config, **overrides)

    def sweep(
        self,
        arms: Mapping[str, Config],
        seeds: Iterable[int],
        source: str | None = None,
        text_field: str = "text",
        *,
        schemes: Sequence[str] = (),
        name: str = "sweep",
        timed: bool = False,
    ) -> Runs:
        """Each arm's runs, saved under `name`. `timed` runs have a GPU to themselves, and reuse none that shared it."""
        path, seeds = self.folder / f"{name}.json", list(seeds)
        if self.measure:
            corpus = self.corpus(source, text_field)
            device, cache = self.profile.device, self.cache / "timed" if timed else self.cache
            jobs = 1 if timed and device == "cuda" else self.jobs(arms.values())
            runs = sweep(arms, seeds, corpus, cache, device=device, jobs=jobs, schemes=schemes)
            save_json("sweep", {"runs": runs}, path)
        runs = self._load("sweep", path)["runs"]
        first = next(iter(runs.values()))[0]
        self._measured_in(first["environment"])
        if self.folder.parent.name == PUBLISHED:  # which takes no parameters, so no saved file names what this builds
            self._outdated += [arm for arm in {**arms, **runs} if not _are_runs_of(runs.get(arm), arms.get(arm), seeds)]
        print(f"{sum(map(len, runs.values()))} runs on {first['corpus']['name']}.", _origin(first["environment"]))
        origins = {arm: _origin(own[0]["environment"]) for arm, own in runs.items()}
        for origin in [*dict.fromkeys(origins.values())][1:]:
            print(note := f"Runs of {', '.join(arm for arm in runs if origins[arm] == origin)}: {origin}")
            self._notes[note] = note
        if (epochs := max(run.get("epochs", 0) for own in runs.values() for run in own)) > 1:
            print(f"A run reads this text up to {epochs:.1f} times, so the models with more parameters may overfit it.")
        return runs

    def benchmark(
        self,
        cases: Sequence[Any],
        rows: Measure,
        name: str = "benchmark",
        *,
        prepare: Prepare | None = None,
        device: str | None = None,
    ) -> dict[str, Any]:
        """The record, saved under `name`. A GPU's time is dear, so there a case that raises fails only `finish`."""
        device = device or self.profile.device
        options: dict[str, Any] = {"folder": self.cache, "prepare": prepare, "keep_going": device != "cpu"}
        record = self.record(name, lambda: benchmark(cases, rows, device=device, **options))
        self._broken += [f"in {name}, {why}" for row in record["rows"] if BROKEN in (why := row.get("skipped", ""))]
        for line in (*tables.peers_found(record), *tables.skipped(record)):
            print(line)
        return record

    def record(self, name: str, measure: Callable[[], Mapping[str, Any]]) -> dict[str, Any]:
        """The `environment` and `rows` that `measure` returns, saved under `name`."""
        path = self.folder / f"{name}.json"
        if self.measure:
            save_json("benchmark", measure(), path)
        record = self._load("benchmark", path)
        self._measured_in(record["environment"])
        print(_origin(record["environment"]))
        return record

    def separate_runs(self) -> dict[str, dict[str, Any]]:
        """The records that `moelab bench --out` saved in this notebook's subfolder `separate`, by file name."""
        runs = {}
        for path in sorted((self.folder / SEPARATE).glob("*.json")):
            runs[path.name] = record = load_json("benchmark", path)
            if not all("pass" in row or "skipped" in row for row in record["rows"]):
                raise ValueError(f"{path} is not a record of the layer's benchmark")
            other_code = record["environment"]["code"] != self._environment.get("code")
            origin = (
                f"{path.name}: {_origin(record['environment'])}{' It ran other code than this notebook.' * other_code}"
            )
            self._notes[path.name] = f"It also shows a separate run, {origin}"
            print(origin, *tables.peers_found(record), *tables.skipped(record), sep="\n")
        return runs

    def recorded_loads(
        self, shapes: Iterable[str], tokens: int, source: str | None = None, text_field: str = "text"
    ) -> list[Load]:
        """For each of `shapes`, the routing of a briefly trained model. There are none when redrawing."""
        if not self.measure:
            return []
        self._modules.add(short_run_load.__module__)
        size, device = self.profile.size, find_device(self.profile.device)
        return [short_run_load(size, shape, tokens, source, text_field, self.cache, device) for shape in shapes]

    def corpus(self, source: str | None, text_field: str) -> Corpus:
        return self.profile.load_corpus(source, text_field=text_field)

    def _measured_in(self, environment: dict[str, Any]) -> None:
        self._environment = environment
        self._modules.update(environment.get("modules", ()))

    def _load(self, kind: str, path: Path) -> dict[str, Any]:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist, so there is nothing to redraw; set measure = True")
        return load_json(kind, path)

    def save(self, name: str, figure: Figure) -> Figure:
        """Save `figure` as the picture `name`, and warn of what makes it hard to read. At smoke, a fault raises."""
        shown_dpi, figure.dpi = figure.dpi, style.DPI  # the checks measure the texts as they were drawn
        style.save(figure, self.folder / f"{name}.png")
        faults = legibility.faults(figure)
        if faults and self.profile.name == "smoke":  # a real run is worth more than its figure
            raise ValueError(f"in the picture {name!r}, {faults[0]}")
        for problem in (*faults, *legibility.overlaps(figure)):
            warnings.warn(f"in the picture {name!r}, {problem}", stacklevel=2)
        figure.dpi = shown_dpi
        self._pictures.append(name)
        plt.close(figure)  # the cell shows the returned figure, once
        return figure

    def require(self, claim: str, holds: bool, evidence: str, *, paper: str = "", picture: str = "") -> None:
        """A mechanism: `finish` fails unless it holds."""
        self.report(claim, HOLDS if holds else FAILED, evidence, paper=paper, picture=picture)

    def compare(
        self,
        claim: str,
        lower: pd.Series,
        higher: pd.Series | float,
        *,
        tie: float = 0.0,
        ours: bool = False,
        paper: str = "",
        picture: str = "",
    ) -> None:
        """A quality claim, that `lower` is below `higher`, judged by their differences seed by seed.

        Means that differ by less than the share `tie` are a tie. A claim that is `ours`, and not a paper's own, is
        "met" or "missed".
        """
        difference = interval(lower - higher)
        evidence = f"{lower.name} {lower.mean():.3f} against {np.mean(higher):.3f}, a difference of {difference}"
        words = ("met", "missed") if ours else ("reproduced", "did not reproduce")
        outcome = "a tie" if abs(difference.mean) < tie * np.mean(higher) else verdict(difference, *words)
        self.report(claim, outcome, f"{evidence} over {len(lower)} seeds", paper=paper, picture=picture)

    def report(self, claim: str, outcome: str, evidence: str, *, paper: str = "", picture: str = "") -> None:
        """Record an outcome. A smoke run is too short to have one.

        `paper` is the published figure with its source, or our own target. `picture` is a name given to `save`.
        """
        outcome = NOT_JUDGED if self.profile.name == "smoke" else outcome
        shown = {"paper": paper, "picture": picture}
        self._claims[claim] = {"claim": claim, "verdict": outcome, "evidence": evidence, **shown}

    def finish(self) -> None:
        """Print and save the claims, and raise if a mechanism failed or a case of a benchmark broke off."""
        claims = list(self._claims.values())
        for claim in claims:
            if claim["picture"] and claim["picture"] not in self._pictures:
                raise ValueError("the picture {picture!r} of the claim {claim!r} was never saved".format(**claim))
        for claim in claims:
            print("{claim}\n    {verdict}: {evidence}".format(**claim))
        content = {**self._measurement(), "notes": list(self._notes.values()), "claims": claims}
        save_json("claims", content, self.folder / CLAIMS)
        if failed := [claim["claim"] for claim in claims if claim["verdict"] == FAILED] + self._broken:
            raise ClaimsFailed(f"claims failed: {'; '.join(failed)}")

    def _measurement(self) -> dict[str, Any]:
        """What made the data. Redrawing keeps it, so that an old run never passes for a new one."""
        outdated = {"outdated": self._outdated} if self._outdated else {}
        if not self.measure and (self.folder / CLAIMS).exists():
            saved = load_json("claims", self.folder / CLAIMS)
            return {key: value for key, value in saved.items() if key != "outdated"} | outdated
        if self.measure:
            self._environment = (self._environment or describe(find_device(self.profile.device))) | code_of(
                self._modules
            )
        return {"profile": self.profile.name, "environment": self._environment, **outdated}


def _are_runs_of(runs: Sequence[Mapping[str, Any]] | None, config: Config | None, seeds: Sequence[int]) -> bool:
    """Whether a notebook's cells still ask for the `runs` that it saved. Only the code of a user's part is compared."""
    if runs is None or config is None:
        return False
    for key, code in own_code(config).items():
        saved, colon, _ = (runs[0].get(key) or "").partition(":")  # the first release's digest has no parts
        if colon and not (code or "").startswith(saved):
            return False
    asked = [replace(config, seed=seed).to_json() for seed in seeds]
    return asked == [Config.from_json(run["config"]).to_json() for run in runs]


def _origin(environment: Mapping[str, Any]) -> str:
    return "{device}, {dtype}, {backend} back end, torch {torch}, commit {commit}.".format(**environment)
