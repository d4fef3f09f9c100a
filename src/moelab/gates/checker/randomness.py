"""Seeding the generators that a gate may draw from, and putting them back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def _generators(device: torch.device) -> list[torch.Generator]:
    """Not `torch.manual_seed`, which would also reseed every other GPU."""
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def random_state(device: torch.device) -> object:
    return random.getstate(), [generator.get_state().tolist() for generator in _generators(device)]


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    python, states = random.getstate(), [(generator, generator.get_state()) for generator in _generators(device)]
    try:
        random.seed(seed)
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        random.setstate(python)
        for generator, state in states:
            generator.set_state(state)
