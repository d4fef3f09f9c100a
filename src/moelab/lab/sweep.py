"""Many runs over paired seeds. Each is saved as it ends, so a killed sweep resumes."""

import gc
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import torch
from joblib import Parallel, cpu_count, delayed, effective_n_jobs
from joblib.externals.loky import get_reusable_executor

from moelab.gates.presets import registry
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.devices import find_device
from moelab.lab.factories import gate_name, is_preset
from moelab.lab.fingerprint import KNOWN, Source
from moelab.lab.identity import own_code
from moelab.lab.memory import check_fits
from moelab.lab.numerics import switched, switches
from moelab.lab.progress import counted
from moelab.lab.provenance import TRAINER, result_key
from moelab.lab.train import train
from moelab.storage import load_json, save_json, sole_writer

Runs = dict[str, list[dict[str, Any]]]


def sweep(
    arms: Mapping[str, Config],
    seeds: Iterable[int],
    corpus: Corpus,
    folder: str | Path,
    *,
    device: str | torch.device = "cpu",
    jobs: int | None = None,
    progress: bool = True,
    schemes: Sequence[str] = (),
) -> Runs:
    """Each arm's runs, in the order of `seeds`. A run saved in `folder` is reused if it has the same `run_key`.

    `jobs` runs go at once: by default one for each core, or one on a GPU. `schemes` are those of `train`.
    """
    device, seeds, folder = find_device(device), list(seeds), Path(folder)
    check_seeds(arms, seeds)
    # Seed by seed, so that runs which start together compile different arms, and the later seeds find that done.
    asked = [replace(config, seed=seed) for seed in seeds for config in arms.values()]
    configs = list(map(_without_defaults, asked))
    for config in arms.values():
        check_fits(config, corpus.vocab_size, device)
    jobs, settings = share_out(device, jobs)
    with switched(settings):  # a key builds the user's gate, so a sweep fails before its first run, not at its last
        keys = [run_key(config, corpus, device, schemes) for config in configs]
    work = [
        0 if key in keys[:place] or (folder / f"{key}.json").exists() else config.steps * config.batch * config.context
        for place, (key, config) in enumerate(zip(keys, configs, strict=True))
    ]
    folder.mkdir(parents=True, exist_ok=True)
    if jobs != 1 and any(config.factories() for config in arms.values()):
        # Workers outlive a sweep, and with them an earlier working folder and an earlier import of the gate.
        get_reusable_executor(reuse=True).shutdown()
    named = zip([*arms] * len(seeds), configs, strict=True)
    calls = (job(_run, arm, config, corpus, folder, device, schemes, settings, KNOWN) for arm, config in named)
    found = zip(side_by_side(calls, jobs, work, progress), asked, strict=True)
    runs = [run | {"config": config.to_json()} for run, config in found]
    return {arm: runs[place :: len(arms)] for place, arm in enumerate(arms)}


def check_seeds(arms: Mapping[str, Config], seeds: Sequence[int]) -> None:
    if not arms or not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"a sweep needs arms and distinct seeds, got arms {list(arms)} and seeds {seeds}")


def side_by_side(calls: Iterable[Any], jobs: int, work: Sequence[int], progress: bool) -> list[Any]:
    """The results of `calls`, each a `job` with its amount of `work`."""
    with warnings.catch_warnings():
        # joblib suspects a leak in a worker that reads a saved run and then starts CUDA. It only replaces it.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs were given")
        results = Parallel(min(jobs, len(work)), return_as="generator", batch_size=1)(calls)
        return list(counted(results, work, "runs", progress))


def _without_defaults(config: Config) -> Config:
    """The same run, however many of its preset's defaults it spells out."""
    if not is_preset(config.gate):
        return config
    defaults = registry.defaults(gate_name(config.gate))
    options = {name: value for name, value in config.gate_options.items() if value != defaults[name]}
    return replace(config, top_k=None if config.top_k == defaults["top_k"] else config.top_k, gate_options=options)


def share_out(device: torch.device, jobs: int | None) -> tuple[int, dict[str, Any]]:
    """How many runs go at once, and torch's switches in each. Neither depends on how many runs there are."""
    if jobs is None:
        jobs = 1 if device.type == "cuda" else cpu_count()
    jobs = effective_n_jobs(jobs)
    threads = {"threads": max(cpu_count() // jobs, 1)} if device.type == "cpu" and jobs > 1 else {}
    return jobs, switches(device) | threads


def job(function: Callable[..., Any], *arguments: Any) -> Any:
    """A call for `Parallel`, in which the compiler can trace code from a notebook or a script.

    That code is pickled with one copy of its globals, which is still named "__main__". Unless the copy loses the name,
    the compiler looks in the worker's own `__main__`. An empty function with those globals leads the worker to it.
    """
    return delayed(_unnamed)(FunctionType((lambda: None).__code__, vars(sys.modules["__main__"])), function, *arguments)


def _unnamed(lead: FunctionType, function: Callable[..., Any], *arguments: Any) -> Any:
    if lead.__globals__ is not vars(sys.modules["__main__"]):
        lead.__globals__.pop("__name__", None)
    return function(*arguments)


def _run(
    arm: str,
    config: Config,
    corpus: Corpus,
    folder: Path,
    device: torch.device,
    schemes: Sequence[str],
    settings: Mapping[str, Any],
    known: Mapping[CodeType, Source],
) -> dict[str, Any]:
    KNOWN.update(known)
    with switched(settings):
        path = folder / f"{run_key(config, corpus, device, schemes)}.json"  # a worker may have read newer files
        with nullcontext() if path.exists() else sole_writer(path, wait=True):  # another sweep may be making this run
            if path.exists():
                return load_json("run", path)
            checkpoint = path.with_suffix(".pt")
            options: dict[str, Any] = {"keep_model": False, "progress": False, "schemes": schemes}
            try:
                run = save_json("run", train(config, corpus, device=device, checkpoint=checkpoint, **options), path)
            except FloatingPointError as error:
                raise FloatingPointError(f"in the arm {arm!r} with seed {config.seed}, {error}") from error
            checkpoint.unlink(missing_ok=True)
            if device.type == "cuda":  # an idle worker leaves the card to the others
                gc.collect()
                torch.cuda.empty_cache()
    return run


def run_key(
    config: Config, corpus: Corpus, device: torch.device, schemes: Sequence[str] = (), modules: Sequence[str] = TRAINER
) -> str:
    """A digest of all that can change the run's result. docs/reference/training.md lists it."""
    settings = [config.to_json(), own_code(config), corpus.fingerprint, corpus.vocab_size, *schemes]
    if config.single_domain:  # the same tokens may fall into other domains
        domains = corpus.windows_by_domain("train", config.context).values()
        settings += [hashlib.sha256(rows.tobytes()).hexdigest() for rows in domains]
    return result_key(settings, device, config.backend, modules)
