"""An MoE against a dense model, on the clock.

Each side climbs from one start to its champion: it tries one change at a time, and keeps those that lower the
validation loss. Then, on fresh seeds and the test split, the dense champion runs for the budget, and the MoE for
shorter or longer times until two neighbours lie on both sides of that loss. Each of those is a whole run with its own
schedule, since a run that is cut short has not cooled down.
"""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from moelab.checks import check_count, check_number
from moelab.gates.properties import has_keyword
from moelab.lab import designs
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.designs import Change
from moelab.lab.devices import find_device
from moelab.lab.factories import Factory, find_factory, is_preset
from moelab.lab.memory import check_fits
from moelab.lab.provenance import describe
from moelab.lab.sweep import sweep
from moelab.ops.backends import fp8_obstacle

DENSE, MOE, CHALLENGER, START = "dense", "MoE", "challenger", "the start"
CHANGES = {DENSE: designs.DENSE, MOE: designs.SPARSE}
TUNING_SEED = 100
# No token comes twice, and nobody pays for repeatable sums.
_RULES: dict[str, Any] = {"replacement": False, "single_domain": False, "deterministic": False}
FIXED = (*_RULES, "steps", "eval_split")
_FEWEST_STEPS = 4  # of which two may compile
_RUNGS = 4  # the MoE runs for up to so many factors of √2 less or more than the budget
# The steps that measure a model's pace, and the share by which a run may miss its time before it is made once more.
# A GPU runs ahead of the host only between the points of a run's history, and a CPU's clock is noisy.
_PACING = {"cuda": (160, 0.03), "cpu": (12, 0.15)}
Row = dict[str, Any]


class Race:
    """Trains one model at a time, and keeps a row for each (docs/reference/formats.md). Runs in `folder` are reused."""

    def __init__(self, corpus: Corpus, device: str | torch.device, folder: Path, *, progress: bool = True) -> None:
        self.corpus, self.device, self.folder, self.progress = corpus, find_device(device), folder, progress
        self.rows: list[Row] = []
        # By `Config.dense`, the first whole run's step over its short run's: a card warms up, and a load evens out.
        self._drifts: dict[bool, float] = {}
        self._paces: dict[str, float] = {}  # by short run, the seconds a step by which its latest whole run was planned

    def run(
        self,
        start: Config,
        budgets: Sequence[Sequence[Any]],
        seeds: Sequence[int],
        changes: Mapping[str, Mapping[str, Change]] = CHANGES,
        challenger: Change | None = None,
    ) -> dict[str, Any]:
        """The whole race as a record. Each budget's search starts from the last one's champions, grown to suit it.

        `challenger` makes a third side of the MoE champion, which enters each final untuned.
        """
        if not budgets or not seeds or len({*seeds, TUNING_SEED}) <= len(seeds):
            raise ValueError(f"a race needs budgets, and distinct seeds but {TUNING_SEED}; got {budgets} and {seeds}")
        for seconds, trials in budgets:
            check_number("a budget's seconds", seconds, positive=True)
            check_count("a budget's trials", trials, minimum=0)
        start = replace(start, top_k=start.top_k or 2, **_RULES)
        best = {DENSE: replace(start, dense=True), MOE: start}
        for (shorter, _), (seconds, trials) in pairwise([(0, 0), *sorted(dict(map(tuple, budgets)).items())]):
            if shorter:
                best = {side: designs.grown(config, seconds / shorter) for side, config in best.items()}
                changes = {side: designs.sizes_first(own) for side, own in changes.items()}
            best = {side: self._search(side, best[side], changes[side], seconds, trials) for side in best}
            rivals = {MOE: best[MOE]} | ({CHALLENGER: replace(challenger(best[MOE]), **_RULES)} if challenger else {})
            for seed in seeds:
                self._final(best[DENSE], rivals, seconds, seed)
        environment = describe(self.device, start.backend, [__name__])
        return {"environment": environment, "corpus": self.corpus.name, "rows": self.rows}

    def _search(self, side: str, best: Config, changes: Mapping[str, Change], budget: float, trials: int) -> Config:
        """Goes round the changes, and ends early if none of the champion is left to try."""
        best = replace(best, seed=TUNING_SEED, eval_split="validation")
        lowest, tried = self._note(side, budget, START, self._timed(best, _aim(side, budget)), gain=0.0)["loss"], [best]
        settled = False
        while not settled:
            settled = True
            for name, change in changes.items():
                if len(tried) <= trials and (config := self._changed(best, change)) and config not in tried:
                    tried.append(config)
                    if (gain := self._trial(side, budget, name, config, lowest)) > 0:
                        best, lowest, settled = config, lowest - gain, False
        return best

    def _trial(self, side: str, budget: float, change: str, config: Config, lowest: float) -> float:
        """How far its loss is below `lowest`."""
        try:
            row = self._timed(config, _aim(side, budget))
        except (FloatingPointError, torch.OutOfMemoryError) as error:
            self._note(side, budget, change, {"config": config.to_json(), "failed": type(error).__name__})
            return 0.0
        return self._note(side, budget, change, row, gain=lowest - row["loss"])["gain"]

    def _changed(self, config: Config, change: Change) -> Config | None:
        """None if there is no such model, or the device cannot train it."""
        try:
            check_fits(changed := change(config), self.corpus.vocab_size, self.device)
        except ValueError:
            return None
        return None if changed.precision and fp8_obstacle(self.device) else changed

    def _final(self, dense: Config, rivals: Mapping[str, Config], budget: float, seed: int) -> None:
        def loss(side: str, config: Config, rung: int) -> float:
            row = self._timed(replace(config, seed=seed, eval_split="test"), _aim(side, budget, rung), curve=True)
            return self._note(side, budget, None, row)["loss"]

        target = loss(DENSE, dense, 0)
        for side, config in rivals.items():
            reached = loss(side, config, 0) <= target
            for rung in range(-1, -_RUNGS, -1) if reached else range(1, _RUNGS + 2):
                if (loss(side, config, rung) <= target) != reached:
                    break

    def _timed(self, config: Config, seconds: float, *, curve: bool = False) -> Row:
        """A run of about `seconds`, or of all the text if that is shorter."""
        most = len(self.corpus.windows("train", config.context)) // config.batch
        if most < _FEWEST_STEPS:
            raise ValueError(f"a race sees no token twice, but {self.corpus.name} holds only {most} batches; add text")
        (pacing, slack), steps = _PACING[self.device.type], 0
        short = self._short(replace(config, steps=min(pacing, most)))
        pace = statistics.median(short["step_ms"][len(short["step_ms"]) // 2 :]) / 1e3
        step = self._paces.get(model := str(short["config"]), pace * self._drifts.get(config.dense, 1))
        for _ in range(2):
            fitting = min(max(round(seconds / step), _FEWEST_STEPS), most)
            if abs(steps - fitting) > slack * fitting:
                run, self._paces[model] = self._train(replace(config, steps=(steps := fitting))), step
                step = statistics.mean(run["step_ms"]) / 1e3
        self._drifts.setdefault(config.dense, step / pace)
        row = {name: run[name] for name in ("config", "parameters", "epochs")} | run["speed"]
        row["setup_seconds"] = max(short["setup_seconds"], run["setup_seconds"])
        row |= {"seconds": steps * step, "tokens": steps * config.batch * config.context, "all_text": steps == most}
        row |= {"curve": [[each["step"] * step, each["loss"]] for each in run["history"]]} if curve else {}
        return row | {"loss": run["held_out"]["causal_loss"]}

    def _short(self, config: Config) -> dict[str, Any]:
        """The run that measures a model's pace and compiles it. All seeds and rates share it."""
        rates = {name: getattr(Config, name) for name in ("muon_rate", "learning_rate", "embedding_rate")}
        return self._train(replace(config, seed=0, eval_windows=1, eval_split="validation", **rates))

    def _train(self, config: Config) -> dict[str, Any]:
        options: dict[str, Any] = {"device": self.device, "jobs": 1, "progress": False}
        return sweep({"race": config}, [config.seed], self.corpus, self.folder, **options)["race"][0]

    def _note(self, side: str, budget: float, change: str | None, row: Row, **more: Any) -> Row:
        seed = row["config"]["seed"]
        self.rows.append(row := {"side": side, "budget": budget, "change": change, "seed": seed, **row, **more})
        if self.progress:
            outcome = row.get("failed") or "loss {loss:.3f} in {seconds:.1f} s".format(**row)
            print(f"{budget:g} s, {side}, {change or f'the final on seed {seed}'}: {outcome}", flush=True)
        return row


def _aim(side: str, budget: float, rung: int = 0) -> float:
    """The seconds for which a side is tuned, times `rung` factors of √2. A rival means to arrive one factor early."""
    return budget * 2 ** ((rung - (side != DENSE)) / 2)


def with_gate(config: Config, gate: str | Factory) -> Config:
    """`config` with another gate, which keeps its `top_k` if it takes one."""
    takes = is_preset(gate) or has_keyword(find_factory(gate), "top_k")
    return replace(config, gate=gate, gate_options={}, top_k=config.top_k if takes else None)
