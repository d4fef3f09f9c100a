"""Who can take part in the layer's benchmark, and in which passes."""

from collections.abc import Iterable
from typing import NamedTuple

from moelab.kernels.schemes import SCHEMES

OWN, COMPILED, CEILING, FLOOR = "moelab", "grouped_mm compiled", "bmm ceiling", "weight-bytes floor"


class Entrant(NamedTuple):
    trains: bool = True
    scheme: str | None = None
    peer: str | None = None  # its adapter in `peers`
    large_only: bool = False


ROSTER = {
    OWN: Entrant(),
    "loop": Entrant(),
    "grouped_mm": Entrant(),
    COMPILED: Entrant(),
    "SonicMoE": Entrant(peer="sonicmoe", large_only=True),
    "triton_kernels": Entrant(trains=False, peer="triton_kernels"),
    "vLLM": Entrant(trains=False, peer="vllm"),
    "lmdeploy": Entrant(trains=False, peer="lmdeploy"),
    "Liger": Entrant(peer="liger"),
    **{f"{OWN} {scheme}": Entrant(trains=False, scheme=scheme) for scheme in SCHEMES},
    **{f"lmdeploy {scheme}": Entrant(trains=False, scheme=scheme, peer="lmdeploy") for scheme in ("int8", "fp8")},
    CEILING: Entrant(),
}
SPELLINGS = {name.lower().replace(" ", "-"): name for name in ROSTER}


def counterpart(scheme: str | None) -> str:
    """moelab in `scheme`."""
    return f"{OWN} {scheme}" if scheme else OWN


def line_up(names: Iterable[str]) -> tuple[str, ...]:
    """`names` and those that they are measured against: moelab, and for a peer the ceiling or moelab in its scheme."""
    chosen = {OWN}
    for given in names:
        if (name := SPELLINGS.get(given.lower().replace(" ", "-"))) is None:
            raise ValueError(f"unknown contender {given!r}; choose from {', '.join(SPELLINGS)}")
        entrant = ROSTER[name]
        chosen |= {name, counterpart(entrant.scheme)} | ({CEILING} if entrant.peer and not entrant.scheme else set())
    return tuple(name for name in ROSTER if name in chosen)
