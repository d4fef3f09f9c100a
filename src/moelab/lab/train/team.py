"""Training on several processes, which share out the batch and the experts."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from moelab import parallel
from moelab.checks import check_count
from moelab.lab.config import Config
from moelab.lab.counts import Routes
from moelab.lab.devices import find_device
from moelab.lab.train.batches import Windows
from moelab.lab.train.model import LanguageModel, next_token_loss
from moelab.lab.train.step import CLIP_NORM, Observed, Stepper
from moelab.parallel.exchange import gather_objects
from moelab.parallel.experts import part_like
from moelab.routing import Routing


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

    def __init__(
        self, config: Config, model: LanguageModel, windows: Windows, device: torch.device, expert_ranks: int
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("expert_ranks needs several processes, but torch.distributed is not initialised")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        check_count("expert_ranks", expert_ranks)
        if self.size % expert_ranks:
            raise ValueError(f"expert_ranks={expert_ranks} does not divide the {self.size} processes")
        if (sequences := config.batch // config.accumulation) < self.size:
            raise ValueError(f"a micro-batch of {sequences} sequences is too small for {self.size} processes")
        self.whole = copy.deepcopy(model).cpu()
        if not config.dense:
            parallel.shard_experts(model, init_device_mesh(device.type, (self.size // expert_ranks, expert_ranks)))
        self.replicated = DistributedDataParallel(model)
        super().__init__(config, model, windows, device)
        self.capturable = False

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

    def whole_model(self) -> LanguageModel:
        self.whole.load_state_dict(_gathered(self.model.state_dict()))
        return self.whole.to(self.device)

    def state(self) -> dict[str, Any]:
        state = super().state()
        moments = {number: _gathered(entries) for number, entries in state["optimizer"].items()}
        return {"model": _gathered(state["model"]), "optimizer": moments}

    def load(self, model: Mapping[str, Tensor], optimizer: Mapping[int, Mapping[str, Tensor]]) -> None:
        def shared_out(value: Tensor, parameter: Tensor) -> Tensor:
            return part_like(value, parameter) if isinstance(parameter, DTensor) and value.dim() else value

        moments = {
            number: {name: shared_out(value, self.parameters[number]) for name, value in entries.items()}
            for number, entries in optimizer.items()
        }
        super().load(model, moments)

    def _groups(self, parameters: list[Tensor], **options: Any) -> list[dict[str, Any]]:
        return parallel.parameter_groups(parameters, **options)

    def _micro_batch(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self.replicated.no_sync()

    def _loss(self, windows: Tensor) -> tuple[Tensor, list[Routing]]:
        own = windows.tensor_split(self.size)[self.rank]
        logits, routings = self.replicated(own[:, :-1])
        return next_token_loss(logits, own) * (len(own) * self.size / len(windows)), routings

    def _clip(self) -> None:
        parallel.clip_grad_norm_(self.model.parameters(), CLIP_NORM)


def _joined(*ranks: list[Any]) -> Routes:
    chosen, served, demand, skipped = zip(*ranks, strict=True)
    optional = [None if parts[0] is None else torch.cat(parts) for parts in (chosen, skipped)]
    return Routes(optional[0], torch.cat(served), torch.stack(demand).sum(0), optional[1])


def _gathered(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Not `full_tensor`, whose collective gloo lacks for CUDA tensors."""
    whole = dict(state)
    for name, shard in state.items():
        if isinstance(shard, DTensor):
            whole[name] = shard.to_local().new_empty(shard.shape)
            parts = list(whole[name].chunk(shard.device_mesh.size()))
            dist.all_gather(parts, shard.to_local(), shard.device_mesh.get_group())
    return whole
