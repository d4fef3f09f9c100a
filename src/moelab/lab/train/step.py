"""One optimiser step, replayed from a CUDA graph where that is possible."""

import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moelab.lab.config import Config
from moelab.lab.counts import Routes
from moelab.lab.devices import autocast, compute_dtype
from moelab.lab.factories import gate_name, is_preset
from moelab.lab.train import capture
from moelab.lab.train.batches import Windows, draw
from moelab.lab.train.model import LanguageModel
from moelab.ops.backends import resolve_backend
from moelab.routing import Routing

WARM_UP, FINAL_RATE, WEIGHT_DECAY, CLIP_NORM = 0.05, 0.1, 0.1, 1.0


class Observed(NamedTuple):
    """A step's mean losses and each micro-batch's routes, still on the device and valid until the next step."""

    loss: Tensor
    aux_loss: Tensor
    routes: list[list[Routes]]


def learning_rate(config: Config, step: int) -> float:
    """A linear rise, under a cosine that falls to `FINAL_RATE` of the peak."""
    rise = min(1.0, (step + 1) / (WARM_UP * config.steps))
    fall = (1 + math.cos(math.pi * step / config.steps)) / 2
    return config.learning_rate * rise * (FINAL_RATE + (1 - FINAL_RATE) * fall)


class Stepper:
    """Takes step number n. Its batch and its noise depend only on the seed and n, so resuming needs no more."""

    rank = 0

    def __init__(self, config: Config, model: LanguageModel, windows: Windows, device: torch.device) -> None:
        self.config, self.model, self.windows, self.device = config, model, windows, device
        on_gpu = device.type == "cuda"
        decayed: list[Tensor] = [parameter for parameter in model.parameters() if parameter.dim() > 1]
        others: list[Tensor] = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
        self.parameters = decayed + others  # a checkpoint numbers them in this order
        self.optimizer = torch.optim.AdamW(
            self._groups(decayed, weight_decay=WEIGHT_DECAY) + self._groups(others, weight_decay=0.0),
            lr=torch.tensor(config.learning_rate, device=device),
            betas=(0.9, 0.95),
            fused=True,
            capturable=on_gpu,
        )
        self.batch = torch.empty(config.batch, config.context + 1, dtype=torch.int64, device=device)
        self.generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        fused = on_gpu and resolve_backend(config.backend, device, compute_dtype(device)) != "reference"
        self.capturable = fused and config.cuda_graph
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: int) -> Observed:
        random = np.random.default_rng([self.config.seed, step])
        batch = draw(self.windows, self.config, random)
        self.batch.copy_(torch.from_numpy(batch.astype(np.int64)), non_blocking=True)
        self.generator.manual_seed(int(random.integers(2**63)) + self.rank)
        for group in self.optimizer.param_groups:
            group["lr"].fill_(learning_rate(self.config, step))
        if self.graph is not None:
            self.graph.replay()
            return self.replayed
        return self._advance_and_capture() if self.capturable else self._advance()

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        return [value]

    def whole_batch(self, observed: Observed) -> Observed:
        return observed

    def whole_model(self) -> LanguageModel:
        return self.model

    def state(self) -> dict[str, Any]:
        """The arguments of `load`, as one process has them."""
        moments = self.optimizer.state
        numbered = {number: moments[key] for number, key in enumerate(self.parameters) if key in moments}
        return {"model": self.model.state_dict(), "optimizer": numbered}

    def load(self, model: Mapping[str, Tensor], optimizer: Mapping[int, Mapping[str, Tensor]]) -> None:
        self.model.load_state_dict(model)
        stepped = (parameter for group in self.optimizer.param_groups for parameter in group["params"])
        places = {parameter: place for place, parameter in enumerate(stepped)}
        moments = {places[self.parameters[number]]: entries for number, entries in optimizer.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def _groups(self, parameters: list[Tensor], **options: Any) -> list[dict[str, Any]]:
        return [{"params": parameters, **options}]

    def _micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def _loss(self, windows: Tensor) -> tuple[Tensor, list[Routing]]:
        return self.model.loss(windows)

    def _clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)

    def _advance(self) -> Observed:
        self.optimizer.zero_grad()
        losses, aux_losses, routes = [], [], []
        for number, windows in enumerate(self.batch.chunk(self.config.accumulation), 1):
            with self._micro_batch(last=number == self.config.accumulation), autocast(self.device):
                loss, routings = self._loss(windows)
            aux_loss = sum((routing.aux_loss for routing in routings), torch.zeros_like(loss))
            ((loss + aux_loss) / self.config.accumulation).backward()
            losses.append(loss.detach())
            aux_losses.append(aux_loss.detach())
            routes.append([Routes.of(routing) for routing in routings])
        self._clip()
        self.optimizer.step()
        return Observed(torch.stack(losses).mean(), torch.stack(aux_losses).mean(), routes)

    def _advance_and_capture(self) -> Observed:
        """A real step compiles the kernels and makes the optimiser's state; the capture then changes nothing."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        obstacles: list[str] = []
        watch = nullcontext() if is_preset(self.config.gate) else capture.watched(self.model, obstacles)
        with torch.cuda.stream(stream), watch:
            observed = self._advance()
        torch.cuda.current_stream().wait_stream(stream)
        if obstacles:
            name, self.capturable = gate_name(self.config.gate), False
            warnings.warn(f"gate {name!r} {obstacles[0]}, so it steps eagerly, without a CUDA graph", stacklevel=1)
            return observed
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=stream):
            self.replayed = self._advance()
        return observed
