"""Reading back what `save_pretrained` wrote of an upcycled model."""

import json
from os import PathLike
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME


def load_weights(model: PreTrainedModel, folder: str | PathLike[str]) -> PreTrainedModel:
    """Fill `model` from a `folder` that `save_pretrained` or Trainer wrote, in place, and return it.

    `model` must have been upcycled with the same arguments as the saved one. Unless the folder holds every weight and
    buffer of it, in its shape, and nothing else, this raises and changes nothing.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers.PreTrainedModel, got {type(model).__name__}")
    files, state = _files(Path(folder)), model.state_dict(keep_vars=True)
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"the model must be in memory, but {empty[0]} is on the meta device")
    # Tied weights are saved under just one of their names, and some families save under older names.
    owners = {id(tensor): name for name, tensor in state.items()}
    saved_as = revert_weight_conversion(model, dict(state)) | state
    names = {key: owners[id(tensor)] for key, tensor in saved_as.items() if id(tensor) in owners}
    shapes: dict[str, list[int]] = {}
    for file in files:
        with safe_open(file, "pt") as saved:
            shapes |= {key: saved.get_slice(key).get_shape() for key in saved.keys()}  # noqa: SIM118
    faults = [f"it lacks {name}" for name in sorted(set(owners.values()) - {names.get(key) for key in shapes})]
    for key, shape in shapes.items():
        if key not in names:
            faults.append(f"the model has no {key}")
        elif shape != (wanted := list(state[names[key]].shape)):
            faults.append(f"its {key} is {shape} and not {wanted}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(
            f"{folder} does not fit this model, which must be upcycled as the saved one was: "
            f"{'; '.join(faults[:3])}{more}"
        )
    for file in files:
        model.load_state_dict({names[key]: tensor for key, tensor in load_file(file).items()}, strict=False)
    return model


def _files(folder: Path) -> list[Path]:
    if (whole := folder / SAFE_WEIGHTS_NAME).is_file():
        return [whole]
    if not (index := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        raise FileNotFoundError(f"{folder} holds neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
