"""Refusing a job that cannot fit, before anything is built. The estimates are low, so none that fits is refused."""

import psutil
import torch

from moelab.checks import check_count
from moelab.kernels.activations import find_activation
from moelab.lab.config import Config
from moelab.lab.devices import compute_dtype

_BLOCK_OBJECTS = 2**15  # bytes of Python objects in a block, however narrow


def require_memory(what: str, needed: int, device: torch.device) -> None:
    on_gpu = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    if needed > total:
        raise ValueError(f"{what} needs at least {needed // 2**30:,} GiB, but {device} has {total / 2**30:.0f} GiB")


def step_bytes(config: Config, vocab_size: int, device: torch.device, ranks: int = 1) -> tuple[int, int]:
    """What a step takes on one of `ranks` processes, and the whole model's parameters."""
    dim, layers, pre = config.dim, config.layers, find_activation(config.activation).parts * config.hidden_dim
    routed = layers + config.sparse_layers * (config.num_experts - 1)  # a dense block is one expert or more
    widths = routed * config.expert_sizes[0] + layers * config.shared_experts * dim
    parameters = layers * 4 * dim * dim + widths * (pre + config.hidden_dim)
    parameters += 2 * vocab_size * dim
    tokens = config.batch // config.accumulation * config.context // ranks
    kept = layers * (8 * dim + pre) * compute_dtype(device).itemsize + 8 * routed + 4 * vocab_size  # for each token
    # A weight and its moments stand beside first the activations, and then the gradients.
    state, grad = (12, 4) if config.optimizer != "muon" else (6, 2) if config.half_weights else (8, 4)
    step = state * parameters // ranks + max(tokens * kept, grad * parameters // ranks)
    return step + 8 * config.batch * config.context, parameters


def check_fits(config: Config, vocab_size: int, device: torch.device, ranks: int = 1) -> None:
    """Whether one of `ranks` processes can build the model and take a step."""
    check_count("hidden_dim", config.hidden_dim)
    check_count("shared_experts", config.shared_experts, minimum=0)
    step, parameters = step_bytes(config, vocab_size, device, ranks)
    sizes = ("layers", "dim", "hidden_dim", "num_experts", "batch", "context")
    what = f"training with {', '.join(f'{name}={getattr(config, name)}' for name in sizes)}"
    require_memory(what, step, device)
    built = parameters // (1 if ranks == 1 else config.layers)  # on the host, where a team makes a block at a time
    require_memory(what, 4 * built + config.layers * _BLOCK_OBJECTS, torch.device("cpu"))
