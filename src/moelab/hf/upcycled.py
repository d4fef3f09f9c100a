"""An `MoE` in an MLP's place. The block gives and takes only tokens, so the mask and the loss go round it."""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moelab.gates.properties import takes
from moelab.hf.aux_loss import has_loss, with_aux_loss
from moelab.hf.batches import cache_among, shown_batch
from moelab.layers.moe import MoE
from moelab.traces.hooks import recomputing

_KEYWORD = "moelab_call"
_NO_LABELS = (
    "this upcycled model is training without labels, so it has no loss to add its gates' balance loss to. Trainer "
    "removes the labels if it has a label_smoothing_factor or a compute_loss_func. Unless you already do, add "
    "outputs.aux_loss to your own loss: with Trainer, in a compute_loss_func, which can smooth the labels too"
)


class Call:
    """One call of the model. Gradient checkpointing keeps it, as a keyword argument of the blocks.

    Attributes:
        mask, token_ids, position_ids: [B, L], where the call gave them.
        losses: of the layers that have run. None once the call has returned, so a recomputation adds nothing.
    """

    def __init__(self) -> None:
        self.mask: Tensor | None = None
        self.token_ids: Tensor | None = None
        self.position_ids: Tensor | None = None
        self.losses: list[Tensor] | None = []
        self.wants_gradients = torch.is_grad_enabled()


class _Thread(threading.local):
    """Each thread calls the model on its own batch.

    Attributes:
        running: the call that is running, if any.
        heard: by an MLP's name, the call that its block was last given, until the MLP takes it.
    """

    def __init__(self) -> None:
        self.running: Call | None = None
        self.heard: dict[str, Call] = {}


class Calls:
    """What a model and its upcycled MLPs share."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.here = model, _Thread()

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.model, self.here = state["model"], _Thread()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Calls":
        """A copy of the model has its own. A copy of a part, as in PEFT's `modules_to_save`, stays with the model."""
        memo[id(self)] = Calls(memo[id(self.model)]) if id(self.model) in memo else self
        return memo[id(self)]

    def overhear(self, name: str, sibling: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        if _KEYWORD in kwargs:
            self.here.heard[name] = kwargs[_KEYWORD]
        return args, {key: value for key, value in kwargs.items() if key != _KEYWORD}


class Forward:
    """Takes the place of `model.forward`, which PEFT calls without hooks. The `decoder` is the model around the blocks.

    accelerate must take it for a method, or its mixed precision would tie every copy to this model. To undo
    that, it follows `__wrapped__` to the end and binds what it finds there, which must be the method's function.
    """

    def __init__(self, model: Any, calls: Calls, *, decoder: bool) -> None:
        self.model, self.calls, self.decoder, self.warned = model, calls, decoder, False
        self.inner, self.__name__ = model.forward, "forward"
        self.names = list(self.__signature__.parameters)

    def install(self) -> None:
        attributes = vars(self.model)
        attributes.pop("forward", None)  # so that it is unpickled after this object
        attributes.update(_moelab_forward=self, forward=self)
        if "_original_forward" in attributes:  # what accelerate goes back to
            attributes["_original_forward"] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """accelerate's method is unpickled as `getattr(model, "forward")`, which must not find the class's."""
        vars(self).update(state)
        self.install()

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.inner)

    @property
    def __func__(self) -> Callable[..., Any]:
        def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            return model._moelab_forward(*args, **kwargs)

        vars(forward)["__signature__"] = inspect.signature(type(self.model).forward)
        return forward

    __wrapped__ = __func__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        outer = self.calls.here.running
        self.calls.here.running = call = outer or Call()
        try:
            if self.decoder:
                call.mask, call.token_ids, call.position_ids = _tokens(arguments)
                if call.wants_gradients and self.names[-1] == "kwargs":
                    kwargs[_KEYWORD] = call
            output, losses = self.inner(*args, **kwargs), call.losses
        finally:
            if outer is None:
                self.calls.here.running = call.losses = None
        if outer is not None or not losses:
            return output
        aux_loss = torch.stack([loss.to(losses[-1].device) for loss in losses]).sum()
        if self.model.training and aux_loss.requires_grad and not self.warned and not has_loss(output, arguments):
            self.warned = True
            warnings.warn(_NO_LABELS, stacklevel=2)
        return with_aux_loss(self.model, output, aux_loss, arguments)


def _takes_keywords(module: nn.Module) -> bool:
    return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(module.forward).parameters.values())


def _tokens(arguments: Mapping[str, Any]) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    cache = cache_among(arguments.values())
    past = 0 if cache is None or arguments.get("attention_mask") is None else int(cache.get_seq_length())
    if (batch := shown_batch(arguments, past, positions=False)) is None:
        return None, None, None
    positions: Any = arguments.get("position_ids")
    if isinstance(positions, Tensor) and positions.dim() == 3:  # a model that sees images has the text's first
        positions = positions[0]
    fits = isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[1] == batch.shape[1] > 1
    return batch.mask, batch.tokens, positions.long().expand(batch.shape) if fits else None


class UpcycledMLP(nn.Module):
    """`moe`, and then the dropout that the dense MLP had. The `recipe` that made it is saved with the model."""

    recipe: Any = None
    _packs = False

    def __init__(self, moe: MoE, dropout: float, calls: Calls, name: str) -> None:
        super().__init__()
        self.moe, self.dropout = moe, nn.Dropout(dropout) if dropout else nn.Identity()
        self._calls, self._name, self._hashes = calls, name, takes(moe.gate, "token_ids")
        self._packs = takes(moe.gate, "position_ids")

    def install(self, block: nn.Module) -> None:
        """A block passes its keywords on to its attention. A recomputation may skip the block's own hooks."""
        block.mlp = self
        for sibling in filter(_takes_keywords, block.children()):
            sibling.register_forward_pre_hook(partial(self._calls.overhear, self._name), with_kwargs=True)

    def forward(self, hidden_states: Tensor) -> Tensor:
        heard = self._calls.here.heard.pop(self._name, None)
        x, call = hidden_states, self._calls.here.running or heard
        if call is None and recomputing():
            raise NotImplementedError(
                "this model passes no keyword arguments on to its attention, so gradient checkpointing would repeat "
                "an upcycled layer without its mask; turn it off"
            )
        call = call or Call()
        # Unlike a model's own `no_grad`, an autograd function turns off forward mode too.
        if call.wants_gradients and self.training and not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()):
            raise NotImplementedError(
                "reentrant checkpointing would cut the gates' losses from their gradients; "
                "enable it with use_reentrant=False"
            )
        token_ids = _beside(x, call.token_ids) if self._hashes else None
        positions = _beside(x, call.position_ids) if self._packs else None
        y, aux_loss, _ = self.moe(x, _beside(x, call.mask), token_ids=token_ids, position_ids=positions)
        if call.losses is not None:
            call.losses.append(aux_loss)
        return self.dropout(y)


def _beside(x: Tensor, by_token: Tensor | None) -> Tensor | None:
    return None if by_token is None else by_token.to(x.device).reshape(x.shape[:-1])
