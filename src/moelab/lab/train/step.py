"""One optimiser step.

At these sizes the host is slower than the GPU, and the GPU spends more on small passes over memory than on products. So
each block and the head are compiled, which fuses those passes, and the whole step is replayed from one CUDA graph.
"""

import math
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moelab import optim
from moelab.lab import devices
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.counts import Routes
from moelab.lab.train import capture
from moelab.lab.train.batches import Batches
from moelab.lab.train.model import LanguageModel, build_model
from moelab.ops.backends import resolve_backend
from moelab.routing import Routing


class Observed(NamedTuple):
    """A step's mean losses and each micro-batch's routes, still on the device and valid until the next step."""

    loss: Tensor
    aux_loss: Tensor
    routes: list[list[Routes]]


def rate_factor(config: Config, step: int) -> float:
    """Every rate over its peak: a linear rise, times a fall to `final_rate` over the last `cool_down` of the steps."""
    rise = min(1.0, (step + 1) / max(config.warm_up * config.steps, 1))
    left = min(1.0, (1 - step / config.steps) / config.cool_down) if config.cool_down else 1.0
    fall = left if config.schedule == "linear" else (1 - math.cos(math.pi * left)) / 2
    return rise * (config.final_rate + (1 - config.final_rate) * fall)


def build_optimizer(config: Config, model: LanguageModel) -> optim.Muon:
    groups = optim.parameter_groups(
        model,
        head=model.head,
        adam_lr=config.learning_rate,
        embedding_lr=config.embedding_rate,
        router_lr=config.router_rate,
    )
    muon = config.optimizer == "muon"
    return optim.Muon(
        groups,
        config.muon_rate if muon else config.learning_rate,
        adam=not muon,
        betas=config.betas,
        weight_decay=config.weight_decay,
        dtype=devices.compute_dtype(model.device),
        backend=config.backend,
    )


def _cast_matrices(optimizer: optim.Muon, dtype: torch.dtype) -> None:
    """Only those that take Muon's step, since AdamW's keeps no remainder."""
    for group in optimizer.param_groups:
        if not group["adam"]:
            for weight in group["params"]:
                weight.data = weight.data.to(dtype)


class Stepper:
    """Takes step number n. Its batch and its noise depend only on the seed and n, so resuming needs no more."""

    rank, size = 0, 1

    def __init__(self, config: Config, corpus: Corpus, device: torch.device) -> None:
        self.config, self.device, self.batches = config, device, Batches(corpus, config)
        self.model = self._build(corpus.vocab_size)
        self.optimizer = build_optimizer(config, self.model)
        if config.half_weights:
            _cast_matrices(self.optimizer, devices.compute_dtype(device))
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        for group in self.optimizer.param_groups:
            group["lr"] = torch.zeros((), device=device)  # a graph reads it anew in each replay
        self.batch = torch.empty(config.batch, config.context + 1, dtype=torch.int64, device=device)
        on_gpu = device.type == "cuda"
        self.generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
        fused = on_gpu and resolve_backend(config.backend, device, devices.compute_dtype(device)) != "reference"
        self.compiled, self.capturable = (fused and self.size == 1 and on for on in (config.compile, config.cuda_graph))
        for module in (*self.model.blocks, self.model.head) if self.compiled else ():
            module.compile(dynamic=False)  # the blocks share their code, so depth adds nothing to the wait
        self.graph: torch.cuda.CUDAGraph | None = None
        self.stream = torch.cuda.Stream(device) if self.capturable else None
        self.taken = 0

    def __call__(self, step: int) -> Observed:
        batch, seed = self.batches(step)
        self.batch.copy_(torch.from_numpy(batch.astype(np.int64)), non_blocking=True)
        self.generator.manual_seed(seed + self.rank)
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"].fill_(peak * rate_factor(self.config, step))
        if self.graph is not None:
            self.graph.replay()
            return self.replayed
        self.taken += 1
        with self._settings():
            return self._advance_and_capture() if self.capturable else self._advance()

    def _advance(self) -> Observed:
        self.optimizer.zero_grad()
        losses, aux_losses, routes = [], [], []
        for windows in self.batch.chunk(self.config.accumulation):
            with devices.autocast(self.device):
                loss, routings = self._loss(windows)
            aux_loss = sum((routing.aux_loss for routing in routings), torch.zeros_like(loss))
            ((loss + aux_loss) / self.config.accumulation).backward()
            losses.append(loss.detach())
            aux_losses.append(aux_loss.detach())
            routes.append([Routes.of(routing) for routing in routings])
        if self.config.clip_norm is not None:
            self._clip(self.config.clip_norm)
        self.optimizer.step()  # and with it the gates' state
        return Observed(torch.stack(losses).mean(), torch.stack(aux_losses).mean(), routes)

    def _advance_and_capture(self) -> Observed:
        """Real steps compile the kernels and make the optimiser's state; the capture then changes nothing."""
        assert self.stream is not None
        compiling = self.compiled and self.taken == 1  # the compiler itself waits for the GPU
        obstacles: list[str] = []
        watch = capture.watched(self.model, obstacles) if self.config.factories() and not compiling else nullcontext()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream), watch:
            observed = self._advance()
        torch.cuda.current_stream().wait_stream(self.stream)
        if obstacles:
            self.capturable, own = (
                False,
                " or ".join(f"{key} {name!r}" for key, name in self.config.factories().items()),
            )
            warnings.warn(f"{own} {obstacles[0]}, so it steps eagerly, without a CUDA graph", stacklevel=1)
        elif not compiling:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=self.stream):
                self.replayed = self._advance()
        return observed

    @contextmanager
    def _settings(self) -> Iterator[None]:
        """torch's global settings, for the time of a step."""
        with ExitStack() as stack:
            if self.device.type == "cuda" and self.config.deterministic:
                stack.enter_context(devices.deterministic())
            if self.compiled:  # after eight kinds of block, a sweep's later arms would silently run uncompiled
                stack.enter_context(torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # the compiler's note to itself
                warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # routers take fp32 on purpose
            yield

    def uncompiled(self) -> Any:
        """For all but the steps, whose other shapes and modes would each be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.compiled else nullcontext()

    # What several processes do differently.

    def _build(self, vocab_size: int) -> LanguageModel:
        return build_model(self.config, vocab_size).to(self.device)

    def _loss(self, windows: Tensor) -> tuple[Tensor, list[Routing]]:
        return self.model.loss(windows)

    def _clip(self, limit: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), limit)

    def is_past(self, moment: float, step: int) -> bool:
        """Whether `time.perf_counter` has reached `moment`, after `step`. All ranks give one answer."""
        return time.perf_counter() >= moment

    def share(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        return [value]

    def whole_batch(self, observed: Observed) -> Observed:
        return observed
