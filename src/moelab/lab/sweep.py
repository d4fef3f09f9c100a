"""Many runs over paired seeds. Each is saved as it ends, so a killed sweep resumes."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from joblib import Parallel, cpu_count, delayed
from joblib.externals.loky import get_reusable_executor
from tqdm import tqdm

from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.devices import find_device
from moelab.lab.factories import is_preset
from moelab.lab.memory import check_fits
from moelab.lab.provenance import result_key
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
    """Each arm's runs, in the order of `seeds`.

    A run saved in `folder` is reused if its config, corpus, code, versions and device are the same.
    The code includes a gate of the user's own.
    `jobs` runs go at once: by default one for each core, or one on a GPU. `schemes` are those of `train`.
    """
    device, seeds = find_device(device), list(seeds)
    if not arms or not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"a sweep needs arms and distinct seeds, got arms {list(arms)} and seeds {seeds}")
    configs = [replace(config, seed=seed) for config in arms.values() for seed in seeds]
    for config in arms.values():
        check_fits(config, corpus.vocab_size, device)
    own = [config for config in arms.values() if not is_preset(config.gate)]
    for config in own:
        config.build_gate()  # so that a sweep fails before its first run, not at its last
    Path(folder).mkdir(parents=True, exist_ok=True)
    if jobs is None:
        jobs = 1 if device.type == "cuda" else min(cpu_count(), len(configs))
    if own and jobs != 1:
        # Workers outlive a sweep, and with them an earlier working folder and an earlier import of the gate.
        get_reusable_executor(reuse=True).shutdown()
    calls = (delayed(_run)(config, corpus, Path(folder), device, schemes) for config in configs)
    results = Parallel(jobs, return_as="generator")(calls)
    runs = iter(list(tqdm(results, total=len(configs), unit="run", disable=not progress)))
    return {arm: [next(runs) for _ in seeds] for arm in arms}


def _run(config: Config, corpus: Corpus, folder: Path, device: torch.device, schemes: Sequence[str]) -> dict[str, Any]:
    path = folder / f"{run_key(config, corpus, device, schemes)}.json"
    with nullcontext() if path.exists() else sole_writer(path, wait=True):  # another sweep may be making this very run
        if path.exists():
            return load_json("run", path)
        checkpoint = path.with_suffix(".pt")
        options: dict[str, Any] = {"keep_model": False, "progress": False, "schemes": schemes}
        run = save_json("run", train(config, corpus, device=device, checkpoint=checkpoint, **options), path)
        checkpoint.unlink(missing_ok=True)
    return run


def run_key(config: Config, corpus: Corpus, device: torch.device, schemes: Sequence[str] = ()) -> str:
    settings = [config.to_json(), config.gate_code(), corpus.fingerprint, corpus.vocab_size, *schemes]
    return result_key(settings, device, config.backend)
