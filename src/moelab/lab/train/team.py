"""Training on several processes, none of which holds the whole model.

The ranks form a mesh of replicas × expert ranks. The experts are shared out along its second dimension. FSDP2 shards
them along its first, and everything else over all ranks. Each rank takes its part of the batch of one process.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from moelab import parallel
from moelab.checks import check_count
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.counts import Routes
from moelab.lab.devices import find_device
from moelab.lab.train.model import LanguageModel, build_model, initial_parts
from moelab.lab.train.step import Observed, Stepper
from moelab.parallel.exchange import gather_objects
from moelab.parallel.experts import part_like
from moelab.routing import Routing

_MOST_UNASKED = 32  # steps, in case they slow down


@contextmanager
def joined(name: str) -> Iterator[torch.device]:
    """Join the processes that torchrun started, and yield this one's device. Ranks that share a GPU use gloo."""
    device, backend = find_device(name), "gloo"
    if name == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        backend = "gloo" if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count() else "cpu:gloo,cuda:nccl"
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(backend)
    yield device
    dist.barrier()  # a rank that left early would cut its peers' connections
    dist.destroy_process_group()


class TeamStepper(Stepper):
    """Takes the step that one process would, on all ranks. Each `expert_ranks` neighbours share out the experts."""

    def __init__(self, config: Config, corpus: Corpus, device: torch.device, expert_ranks: int) -> None:
        if not dist.is_initialized():
            raise RuntimeError("expert_ranks needs several processes, but torch.distributed is not initialised")
        self.rank, self.size, self.expert_ranks = dist.get_rank(), dist.get_world_size(), expert_ranks
        check_count("expert_ranks", expert_ranks)
        if self.size % expert_ranks:
            raise ValueError(f"expert_ranks={expert_ranks} does not divide the {self.size} processes")
        if config.half_weights:
            raise ValueError("half_weights needs one process, since FSDP2 takes one dtype for all of a block")
        if (sequences := config.batch // config.accumulation) < self.size:
            raise ValueError(f"a micro-batch of {sequences} sequences is too small for {self.size} processes")
        self._last_question, self._next_question = (0.0, 0), 0.0
        super().__init__(config, corpus, device)

    def _build(self, vocab_size: int) -> LanguageModel:
        with torch.device("meta"):
            model = build_model(self.config, vocab_size)
        if self.config.dense:
            everyone = init_device_mesh(self.device.type, (self.size,))
            for unit in (*model.blocks, model):
                fsdp.fully_shard(unit, mesh=everyone)
        else:
            shape = self.size // self.expert_ranks, self.expert_ranks
            mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("dp", "ep"))
            parallel.fully_shard(parallel.shard_experts(model, mesh), model.blocks)
        fsdp.register_fsdp_forward_method(model, "loss")
        self._fill(model.to_empty(device=self.device), vocab_size)
        return model

    @torch.no_grad()
    def _fill(self, model: LanguageModel, vocab_size: int) -> None:
        """With the values that one process starts from."""
        own = dict(chain(model.named_parameters(), model.named_buffers()))
        for prefix, part in initial_parts(self.config, vocab_size):
            for name, whole in chain(part.named_parameters(prefix), part.named_buffers(prefix)):
                own[name].copy_(part_like(whole, shard) if isinstance(shard := own[name], DTensor) else whole)

    def _loss(self, windows: Tensor) -> tuple[Tensor, list[Routing]]:
        own = windows.tensor_split(self.size)[self.rank]
        loss, routings = self.model.loss(own)
        return loss * (len(own) * self.size / len(windows)), routings

    def _clip(self, limit: float) -> None:
        parallel.clip_grad_norm_(self.model.parameters(), limit)

    def is_past(self, moment: float, step: int) -> bool:
        """By the first rank's clock. Asking makes all ranks wait, so they then let half the time that is left go by."""
        if step < self._next_question:
            return False
        now, (asked_at, asked_step) = time.perf_counter(), self._last_question
        steps_left = self.share((moment - now) / (now - asked_at) * (step - asked_step))[0]
        self._last_question, self._next_question = (now, step), step + min(steps_left / 2, _MOST_UNASKED)
        return steps_left <= 0

    def share(self, value: Any) -> list[Any]:
        return gather_objects(value, None)

    def whole_batch(self, observed: Observed) -> Observed:
        losses = torch.stack([observed.loss, observed.aux_loss]) / self.size
        dist.all_reduce(losses)
        own = [
            [[part if part is None else part.cpu() for part in layer] for layer in batch] for batch in observed.routes
        ]
        routes = [
            [_joined(*layer) for layer in zip(*batch, strict=True)] for batch in zip(*self.share(own), strict=True)
        ]
        return Observed(losses[0], losses[1], routes)


def _joined(*ranks: list[Any]) -> Routes:
    chosen, served, demand, skipped = zip(*ranks, strict=True)
    optional = [None if parts[0] is None else torch.cat(parts) for parts in (chosen, skipped)]
    return Routes(optional[0], torch.cat(served), torch.stack(demand).sum(0), optional[1])
