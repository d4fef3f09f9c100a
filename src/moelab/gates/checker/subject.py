"""The gate under test: copies of it, batches for it, and a training step."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moelab.gates.checker.randomness import seeded
from moelab.gates.checker.records import Record, attributes, gradients_of, routes_of, state_of, totals_of
from moelab.gates.properties import takes
from moelab.gates.state import update_gates
from moelab.routing import Routing


@dataclass(frozen=True)
class Batch:
    """`x` [sequences, length, D], with `token_ids` and `mask` [sequences, length]."""

    x: Tensor
    token_ids: Tensor
    mask: Tensor | None = None

    @property
    def real(self) -> Tensor:
        """bool [T], on the CPU."""
        return (torch.ones_like(self.token_ids, dtype=torch.bool) if self.mask is None else self.mask).flatten().cpu()

    def __add__(self, other: "Batch") -> "Batch":
        """The sequences of two batches without padding."""
        return Batch(torch.cat([self.x, other.x]), torch.cat([self.token_ids, other.token_ids]))

    def clone(self) -> Self:
        mask = None if self.mask is None else self.mask.clone()
        return replace(self, x=self.x.clone(), token_ids=self.token_ids.clone(), mask=mask)

    def where(self, keep: Tensor, other: "Batch") -> Self:
        """These tokens where `keep` [sequences, length] holds, and those of `other` elsewhere."""
        x, token_ids = self.x.where(keep[..., None], other.x), self.token_ids.where(keep, other.token_ids)
        return replace(self, x=x, token_ids=token_ids)


def copy_of(gate: nn.Module) -> nn.Module:
    """A deep copy, also of a gate that holds on to a tensor of its last graph."""
    held = (value for _, value in attributes(gate) if isinstance(value, Tensor) and not value.is_leaf)
    return deepcopy(gate, {id(tensor): tensor.detach().clone() for tensor in held})


class Subject:
    """What every probe starts from. Draws come from the CPU's generator, so each device sees the same batches."""

    def __init__(
        self, gate: nn.Module, dim: int, *, vocab_size: int, capacity_factor: float | None, top_k: int | None
    ) -> None:
        self.dim, self.vocab_size, self.capacity_factor, self.top_k = dim, vocab_size, capacity_factor, top_k
        tensors = [*gate.parameters(), *gate.buffers()]
        self.device = tensors[0].device if tensors else torch.device("cpu")
        if self.device.type not in ("cpu", "cuda"):
            raise ValueError(f"the gate must be on the CPU or a CUDA device, got {self.device}")
        self.dtype = next((p.dtype for p in gate.parameters() if p.is_floating_point()), torch.float32)
        self.takes_token_ids = takes(gate, "token_ids")
        self.given, self._perturbed = copy_of(gate), copy_of(gate)
        with seeded(self.device, 0):
            _perturb(self._perturbed)

    def gate(self, training: bool = True) -> nn.Module:
        """A fresh copy, with perturbed parameters."""
        return deepcopy(self._perturbed).train(training)

    def batch(self, sequences: int = 4, length: int = 48, *, skew: float = 0.0) -> Batch:
        """Normal tokens. As `skew` goes from 0 to 1, they all become the same token."""
        x, common = torch.randn(sequences, length, self.dim, device="cpu"), torch.randn(self.dim, device="cpu")
        token_ids = torch.randint(self.vocab_size, (sequences, length), device="cpu")
        token_ids = token_ids.masked_fill(
            torch.rand(sequences, length, device="cpu") < skew, self.draw(self.vocab_size)
        )
        x = skew**0.5 * common + (1 - skew) ** 0.5 * x
        return Batch(x.to(self.device, self.dtype), token_ids.to(self.device))

    def padded(self, batch: Batch) -> Batch:
        """`batch` with sequences twice as long. The first is padded on the right, the others on both sides."""
        sequences, length = batch.token_ids.shape
        starts = torch.arange(sequences, device=self.device)[:, None] * length // sequences
        positions = torch.arange(2 * length, device=self.device)
        mask, padded = (starts <= positions) & (positions < starts + length), self.batch(sequences, 2 * length)
        padded.x[mask], padded.token_ids[mask] = batch.x.flatten(0, 1), batch.token_ids.flatten()
        return replace(padded, mask=mask)

    @staticmethod
    def draw(below: int = 2**31) -> int:
        return int(torch.randint(below, (), device="cpu"))

    def call(self, gate: nn.Module, batch: Batch) -> Routing:
        """The gate on the batch's own tensors, with the generators as they are."""
        routing = gate(batch.x, batch.mask, **({"token_ids": batch.token_ids} if self.takes_token_ids else {}))
        if not isinstance(routing, Routing):
            raise TypeError(f"the gate must return a moelab.Routing, got {type(routing).__name__}")
        return routing

    def route(self, gate: nn.Module, batch: Batch, seed: int = 0) -> Routing:
        with seeded(self.device, seed):
            return self.call(gate, batch.clone())

    def backward(self, gate: nn.Module, batch: Batch, seed: int = 0, *, reentrant: bool | None = None) -> Record:
        """Forward and backward, checkpointed unless `reentrant` is None. It records what concerns the real tokens."""
        real, record = batch.real, Record()

        def loss(x: Tensor, one: Tensor) -> Tensor:
            routing = self.call(gate, replace(batch, x=x).clone())
            if not record:
                record.update(routes_of(routing, real) | totals_of(routing))
            # Like the experts after a gate, `one` needs a gradient and makes recomputation run to the end.
            return (task_loss(routing, real) + routing.aux_loss * int(real.sum())) * one

        x, one = batch.x.clone().requires_grad_(), torch.ones((), device=self.device, requires_grad=True)
        with seeded(self.device, seed):
            (loss(x, one) if reentrant is None else checkpoint(loss, x, one, use_reentrant=reentrant)).backward()
        gradient = (torch.zeros_like(x) if x.grad is None else x.grad).flatten(0, 1).cpu()
        return record | {"the input's gradient": gradient[real]} | gradients_of(gate)

    def finish_step(self, gate: nn.Module) -> Record:
        """Update the gate, and record its state both before and after: a sign update would hide wrong counts."""
        before = state_of(gate)
        with seeded(self.device, 0):
            update_gates(gate)
        gate.zero_grad()
        return before | {f"{name} after update_gates": value for name, value in state_of(gate).items()}

    def trained(self) -> nn.Module:
        """A copy whose state has left its initial values."""
        gate = self.gate()
        for _ in range(2):
            self.backward(gate, self.batch(skew=0.5), self.draw())
            self.finish_step(gate)
        return gate


def task_loss(routing: Routing, real: Tensor) -> Tensor:
    """The weights of the `real` [T] tokens, times a stand-in for each expert's output that padding does not move."""
    places = real.cumsum(0).to(routing.experts.device)[:, None]
    loss = (routing.weights * (places * 1.7 + routing.experts * 2.3).sin()).sum()
    return loss if routing.identity_weight is None else loss + (routing.identity_weight * places[:, 0].cos()).sum()


@torch.no_grad()
def _perturb(gate: nn.Module) -> None:
    """Parameters that start at zero would hide what the gate does once it has trained."""
    for parameter in gate.parameters():
        if parameter.requires_grad and parameter.numel():
            if_zero = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.1
            spread = 0.1 * float(parameter.double().square().mean().sqrt()) or if_zero
            parameter.add_(spread * torch.randn(parameter.shape, device="cpu").to(parameter))
