"""`deep_ep.utils`: events. On a CPU, all is done when a call returns, and there is nothing to wait for."""

from typing import Self

import torch
from torch import Tensor


class EventHandle:
    """The point that the current stream has reached."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait()


class EventOverlap:
    """An event, or None, and tensors to keep alive. As a context, it makes the current stream wait on leaving."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: tuple[Tensor, ...] | None = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.current_stream_wait()
