"""From the names under which transformers saves weights to the model's own. It renames, splits and joins some."""

from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.core_model_loading import dot_natural_key as in_order

State = dict[str, Tensor]


def own_names(model: Any, saved: Mapping[str, Tensor]) -> tuple[State, State]:
    """`saved` as `model.state_dict()` has it, and the pieces that make no whole weight: another shard has the rest."""
    own = model.state_dict()
    if saved.keys() <= own.keys():
        return dict(saved), {}
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, left = State(), State()
    groups: dict[str, dict[str, str]] = {}
    for key in sorted(saved, key=in_order):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name in own and pattern is not None:
            groups.setdefault(name, {})[key] = pattern
        else:
            found[name if name in own else key] = saved[key]
    for name, patterns in groups.items():
        converter: Any = deepcopy(by_pattern[next(iter(patterns.values()))])
        made = {}
        for key, pattern in patterns.items():
            converter.add_tensor(name, key, pattern, saved[key])
        with suppress(KeyError, RuntimeError, ValueError):
            made = converter.convert(name, model=model, config=model.config)
        made = {key: value[0] if isinstance(value, list) else value for key, value in made.items()}
        if made and all(key in own and value.shape == own[key].shape for key, value in made.items()):
            found |= made
        else:
            left |= {key: saved[key] for key in patterns}
    return found, left
