"""The sizes at which the notebooks and commands run. The trainer does not import them, so they are in no run's key."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from moelab.lab.config import Config
from moelab.lab.corpus import HUGE, LARGE, SMALL, Corpus, load_corpus
from moelab.ops.backends import resolve_backend


class Profile(NamedTuple):
    name: str
    device: str
    corpus: str
    vocab_size: int
    config: Config

    @property
    def size(self) -> str:
        """That of the benchmarks, which are the same at every profile of a GPU."""
        return "gpu" if self.device == "cuda" else self.name

    def load_corpus(self, source: str | None = None, **options: Any) -> Corpus:
        """`load_corpus`, with the profile's text and vocabulary unless others are given."""
        return load_corpus(self.corpus if source is None else source, **{"vocab_size": self.vocab_size, **options})


_SMOKE = Config(dim=16, hidden_dim=16, context=16, batch=4, steps=4, eval_windows=4, compile=False)
_CPU = Config(hidden_dim=32, num_experts=16, learning_rate=0.02)
_PAPER = Config(
    dim=256, layers=4, heads=4, hidden_dim=384, num_experts=16, context=256, batch=128, steps=1500, eval_windows=4096
)
PROFILES = {
    "smoke": Profile("smoke", "cpu", SMALL, 256, _SMOKE),
    "cpu": Profile("cpu", "cpu", SMALL, 512, _CPU),
    "gpu": Profile("gpu", "cuda", LARGE, 8192, replace(_PAPER, batch=64, steps=400, eval_windows=1024)),
    "paper": Profile("paper", "cuda", LARGE, 8192, _PAPER),
}


class RaceSize(NamedTuple):
    """The text, the model from which both sides start, and each budget's seconds with each side's trials at it."""

    corpus: str
    start: Config
    budgets: list[tuple[float, int]]


_RACER = replace(_PAPER, activation="relu2", top_k=4, num_experts=64, dense_layers=(0, 2), half_weights=True)
RACES = {
    "smoke": RaceSize(SMALL, _SMOKE, [(1e-4, 2)]),
    "cpu": RaceSize(SMALL, _CPU, [(2, 8)]),
    "gpu": RaceSize(LARGE, replace(_RACER, dim=384, heads=6, num_experts=32, eval_windows=1024), [(10, 8)]),
    "paper": RaceSize(HUGE, replace(_RACER, dim=512, heads=8, hidden_dim=512, batch=256), [(30, 4), (120, 4)]),
}


def find_profile(name: str = "auto") -> Profile:
    """By default `gpu` where the Triton kernels can run, and else `cpu`."""
    if name == "auto":
        fused = (
            torch.cuda.is_available() and resolve_backend("auto", torch.device("cuda"), torch.bfloat16) != "reference"
        )
        name = "gpu" if fused else "cpu"
    if name not in PROFILES:
        raise ValueError(f"unknown profile {name!r}; choose from auto, {', '.join(PROFILES)}")
    return PROFILES[name]
