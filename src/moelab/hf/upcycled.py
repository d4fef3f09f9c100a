"""An `MoE` in an MLP's place. The block gives and takes only tokens, so the mask and the loss go round it."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from moelab.gates.properties import takes_token_ids
from moelab.hf.batches import cache_among, shown_batch
from moelab.layers.moe import MoE
from moelab.traces.hooks import recomputing

_KEYWORD = "moelab_call"
_IGNORED = -100  # the label that transformers' losses skip


class Call:
    """One call of the model. Gradient checkpointing keeps it, as a keyword argument of the blocks.

    Attributes:
        mask, token_ids: [B, L], where the call gave them.
        losses: of the layers that have run. None once the call has returned, so a recomputation adds nothing.
    """

    def __init__(self) -> None:
        self.mask: Tensor | None = None
        self.token_ids: Tensor | None = None
        self.losses: list[Tensor] | None = []
        self.wants_gradients = torch.is_grad_enabled()


class Calls:
    """What a model and its upcycled MLPs share: the call that is running, if any."""

    def __init__(self) -> None:
        self.running: Call | None = None

    def follow(self, model: Any, *, decoder: bool) -> None:
        """Wrap `model.forward`, since PEFT calls it without hooks. The `decoder` is the model around the blocks."""
        names = list(inspect.signature(model.forward).parameters)
        forward = partial(self._run, model, model.forward, names, decoder)
        model.forward = update_wrapper(forward, model.forward)

    def _run(
        self, model: Any, forward: Callable[..., Any], names: list[str], decoder: bool, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = dict(zip(names, args, strict=False)) | kwargs
        outer = self.running
        self.running = call = outer or Call()
        try:
            if decoder:
                call.mask, call.token_ids = _tokens(arguments)
                if call.wants_gradients and names[-1] == "kwargs":
                    kwargs[_KEYWORD] = call
            output, losses = forward(*args, **kwargs), call.losses
        finally:
            if outer is None:
                self.running = call.losses = None
        if outer is not None or not losses:
            return output
        aux_loss = torch.stack([loss.to(losses[-1].device) for loss in losses]).sum()
        return _with_aux_loss(output, aux_loss, arguments if model.training else {})


def _takes_keywords(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


def _tokens(arguments: Mapping[str, Any]) -> tuple[Tensor | None, Tensor | None]:
    cache = cache_among(arguments.values())
    past = 0 if cache is None or arguments.get("attention_mask") is None else int(cache.get_seq_length())
    batch = shown_batch(arguments, past)
    return (None, None) if batch is None else (batch.mask, batch.tokens)


def _with_aux_loss(output: Any, aux_loss: Tensor, arguments: Mapping[str, Any]) -> Any:
    """`output` with the attribute `aux_loss`, which is also added to the loss if `arguments` hold labels."""
    if not isinstance(output, tuple):
        output.aux_loss = aux_loss  # not a key: Trainer would take that for logits
    if (labels := arguments.get("labels")) is None:
        return output
    loss = output[0]
    term = aux_loss.to(loss.device)
    # Trainer sums the micro-batches' losses, each weighted by its share of the step's labels.
    if (total := arguments.get("num_items_in_batch")) is not None:
        predicted = labels[..., 1:] if (shifted := arguments.get("shift_labels")) is None else shifted
        term = term * (predicted != _IGNORED).sum().to(loss.device) / torch.as_tensor(total, device=loss.device)
    if isinstance(output, tuple):
        return loss + term, *output[1:]
    output["loss"] = loss + term
    return output


class UpcycledMLP(nn.Module):
    """`moe`, and then the dropout that the dense MLP had."""

    def __init__(self, moe: MoE, dropout: float, calls: Calls) -> None:
        super().__init__()
        self.moe, self.dropout = moe, nn.Dropout(dropout) if dropout else nn.Identity()
        self._calls, self._hashes = calls, takes_token_ids(moe.gate)
        self._heard: Call | None = None

    def install(self, block: nn.Module) -> None:
        """A block passes its keywords on to its attention. A recomputation may skip the block's own hooks."""
        block.mlp = self
        for sibling in filter(_takes_keywords, block.children()):
            sibling.register_forward_pre_hook(self._overhear, with_kwargs=True)

    def _overhear(self, sibling: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._heard = kwargs.get(_KEYWORD, self._heard)
        return args, {name: value for name, value in kwargs.items() if name != _KEYWORD}

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, call, self._heard = hidden_states, self._calls.running or self._heard, None
        if call is None and recomputing():
            raise NotImplementedError(
                "this model passes no keyword arguments on to its attention, so gradient checkpointing would repeat "
                "an upcycled layer without its mask; turn it off"
            )
        call = call or Call()
        if call.wants_gradients and self.training and not torch.is_grad_enabled():
            raise NotImplementedError(
                "reentrant checkpointing would cut the gates' losses from their gradients; "
                "enable it with use_reentrant=False"
            )
        token_ids = _beside(x, call.token_ids) if self._hashes else None
        y, aux_loss, _ = self.moe(x, _beside(x, call.mask), token_ids=token_ids)
        if call.losses is not None:
            call.losses.append(aux_loss)
        return self.dropout(y)


def _beside(x: Tensor, by_token: Tensor | None) -> Tensor | None:
    return None if by_token is None else by_token.to(x.device).reshape(x.shape[:-1])
