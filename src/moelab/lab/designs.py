"""The changes that a race's search tries, in order. Each takes a config to a neighbour, and may raise `ValueError`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from moelab.gates.presets import registry
from moelab.lab.config import Config
from moelab.lab.factories import gate_name

Change = Callable[[Config], Config]
_SIZES = sorted(odd * 2**power for odd in (1, 3) for power in range(24))  # which keep whole tiles
_RATES = [float(f"{digits}e{power}") for power in range(-9, 3) for digits in (1, 1.5, 2, 3, 4, 6)]


def _next(value: float, way: int, ladder: Sequence[float] = _SIZES) -> Any:
    """The nearest rung above or below `value`, or else 0. Unlike a factor, it leads back to the very same value."""
    return next((each for each in ladder[::way] if way * each > way * value), 0)


def _doubled(size: int, way: int) -> int:
    return 2 * size if way > 0 else size // 2


def _width(config: Config, way: int) -> Config:
    """The heads keep their width, and the feed-forward layers their proportions."""
    dim = config.dim // config.heads * (heads := _next(config.heads, way))
    latent = config.latent_dim and config.latent_dim * dim // config.dim
    return replace(config, dim=dim, heads=heads, hidden_dim=_next(config.hidden_dim, way), latent_dim=latent)


def _depth(config: Config, way: int) -> Config:
    """If some blocks are dense, every other one is."""
    layers = _next(config.layers, way)
    return replace(config, layers=layers, dense_layers=tuple(range(0, layers, 2)) if config.dense_layers else ())


def _shape(config: Config, way: int) -> Config:
    """Depth for width, which a step in either alone may be too large to find."""
    return _depth(_width(config, -way), way)


def _wide_in_fp8(config: Config) -> Config:
    """Or back. FP8 pays only in a wide model, so each half of this change may lose alone."""
    return _shape(_precision(config), 1 if config.precision else -1)


def _precision(config: Config) -> Config:
    return replace(config, precision=None if config.precision else "fp8")


def _size(name: str, step: Callable[[int, int], int], config: Config, way: int) -> Config:
    sizes: dict[str, Any] = {name: step(getattr(config, name), way)}
    return replace(config, **sizes)


def _rates(names: tuple[str, ...], config: Config, way: int) -> Config:
    rates: dict[str, Any] = {name: (rate := getattr(config, name)) and _next(rate, way, _RATES) for name in names}
    return replace(config, **rates)


def _granularity(config: Config, way: int) -> Config:
    sizes: dict[str, Any] = {name: _doubled(getattr(config, name), way) for name in ("num_experts", "top_k")}
    return replace(config, hidden_dim=_doubled(config.hidden_dim, -way), **sizes)


def _activation(config: Config) -> Config:
    """At about equal FLOPs."""
    activation, way = ("swiglu", -1) if config.activation == "relu2" else ("relu2", 1)
    return replace(config, activation=activation, hidden_dim=_next(config.hidden_dim, way))


def _latent(config: Config) -> Config:
    """Half the width buys twice the experts."""
    latent, way = (None, -1) if config.latent_dim else (config.dim // 2, 1)
    return replace(config, latent_dim=latent, num_experts=_doubled(config.num_experts, way))


def _weights(config: Config, way: int) -> Config:
    """The gate's `scale`, which acts like a rate of the experts' own."""
    if not registry.takes_option(name := gate_name(config.gate), "scale"):
        raise ValueError(f"the gate {name} has no scale")
    default, options = registry.defaults(name)["scale"], dict(config.gate_options)
    scale = options.pop("scale", default) * 2.0**way
    return replace(config, gate_options=options if scale == default else options | {"scale": scale})


def _gate(name: str, **options: Any) -> dict[str, Change]:
    def change(config: Config) -> Config:
        kept = {key: value for key, value in config.gate_options.items() if key == "scale"}
        return replace(config, gate=name, gate_options=kept | options)

    return {f"the gate {name}": change}


def _both_ways(up: str, down: str, change: Callable[..., Config]) -> dict[str, Change]:
    return {up: partial(change, way=1), down: partial(change, way=-1)}


def _alternating(config: Config) -> Config:
    return replace(config, dense_layers=() if config.dense_layers else tuple(range(0, config.layers, 2)))


def _in_order(changes: Mapping[str, Change], *first: str) -> dict[str, Change]:
    """A short search should meet the likeliest gains."""
    return {name: changes[name] for name in first if name in changes} | {**changes}


def grown(config: Config, factor: float) -> Config:
    """For `factor` times as long: about its root times the FLOPs a token, as Hoffmann et al. (2022) found best."""
    for _ in range(round(math.log(factor, 4))):
        config = _width(config, 1)
    return config


def sizes_first(changes: Mapping[str, Change]) -> dict[str, Change]:
    """For a model that has `grown`, whose other settings are tuned."""
    return _in_order(
        changes,
        *("deeper", "twice the batch", "twice the experts", "every other block dense, or none", "deeper and narrower"),
        *("wider in FP8, or back", "lower Muon rate", "FP8, or not"),
    )


_ANY: dict[str, Change] = {
    **_both_ways("wider", "narrower", _width),
    **_both_ways("twice the batch", "half the batch", partial(_size, "batch", _doubled)),
    **_both_ways("deeper", "shallower", _depth),
    **_both_ways("deeper and narrower", "shallower and wider", _shape),
    **_both_ways("higher Muon rate", "lower Muon rate", partial(_rates, ("muon_rate",))),
    "the other activation": _activation,
    **_both_ways("wider feed-forward", "narrower feed-forward", partial(_size, "hidden_dim", _next)),
    **_both_ways("higher Adam rates", "lower Adam rates", partial(_rates, ("learning_rate", "embedding_rate"))),
    "FP8, or not": _precision,
    "wider in FP8, or back": _wide_in_fp8,
}
_ROUTED: dict[str, Change] = {
    **_both_ways("twice the experts", "half the experts", partial(_size, "num_experts", _doubled)),
    **_both_ways("finer experts", "coarser experts", _granularity),
    "a shared expert, or none": lambda config: replace(config, shared_experts=int(not config.shared_experts)),
    "every other block dense, or none": _alternating,
    "latent experts, or not": _latent,
    **_both_ways("larger gate weights", "smaller gate weights", _weights),
    **_gate("quantile"),
    **_gate("smebu", bias_rate=0.01),
    **_gate("simbal", balance_weight=0.01),
    **_gate("expert_threshold", capacity_factor=2.0),
    **_gate("default_outputs"),
}
DENSE = _in_order(
    _ANY,
    *("higher Adam rates", "lower Muon rate", "wider feed-forward", "FP8, or not", "deeper", "wider"),
    *("lower Adam rates", "higher Muon rate", "narrower feed-forward"),
)
SPARSE = _in_order(
    _ANY | _ROUTED,
    *("narrower", "half the experts", "the gate quantile", "higher Adam rates", "higher Muon rate", "deeper"),
    *("smaller gate weights", "finer experts", "twice the experts", "every other block dense, or none"),
)
