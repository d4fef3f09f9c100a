"""One rank's end of the exchange: checks, outputs and hooks."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from moelab.checks import check_choice, check_count, check_ids, check_tensor
from moelab.kernels.cuda import exchange as extension
from moelab.kernels.reference.exchange import FP8, GROUP, Delivery
from moelab.parallel.low_latency.roll_call import Breaker
from moelab.parallel.low_latency.transports import Call, Collectives, Hook, Kernels

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
SCALES = (None, "float32", "ue8m0")


def bytes_needed(
    max_tokens: int, width: int, num_ranks: int, num_experts: int, dtype: torch.dtype = torch.bfloat16
) -> int:
    """The least size of a buffer for such calls."""
    for name, count in (("max_tokens", max_tokens), ("the width", width), ("num_ranks", num_ranks)):
        check_count(name, count)
    check_experts(num_experts, num_ranks)
    slot = extension.slot_bytes(max_tokens, width, num_ranks, num_experts, dtype.itemsize)
    return extension.flag_bytes(num_ranks) + 2 * slot


def check_experts(num_experts: int, num_ranks: int) -> None:
    check_count("num_experts", num_experts)
    if num_experts % num_ranks:
        raise ValueError(f"{num_ranks} ranks cannot share {num_experts} experts equally")


def check_like(
    name: str, tensor: Tensor, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    """A letter in `shape` stands for any size."""
    check_tensor(name, tensor)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    fits = (isinstance(wanted, str) or wanted == size for wanted, size in zip(shape, tensor.shape, strict=True))
    if tensor.dim() != len(shape) or not all(fits):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the buffer is on {device}")


class Buffer:
    """Made by `join` or `virtual_ranks`. All ranks make the same calls in the same order, each on one stream at a time.

    A call sends, and returns its outputs with a hook that fills them. The next call runs a hook that is still due.
    Bad arguments are refused before anything is sent. After a `PeerError`, every call raises it again.
    """

    def __init__(self, transport: Kernels | Collectives, num_bytes: int, device: torch.device) -> None:
        self.transport, self.num_bytes, self.device = transport, num_bytes, device
        self.rank, self.num_ranks, self._breaker = transport.rank, transport.num_ranks, Breaker()
        self._due: Hook | None = None

    def dispatch(
        self,
        x: Tensor,
        ids: Tensor,
        max_tokens: int,
        num_experts: int,
        *,
        fp8: bool = False,
        round_scale: bool = False,
        scales: str | None = None,
        compact: bool = False,
        totals: Tensor | None = None,
        waited: Tensor | None = None,
    ) -> tuple[Delivery, Hook]:
        """Bring each token to its experts. Expert e is on rank e // L.

        Args:
            x: [T, H] with T ≤ `max_tokens`.
            ids: [T, K]. -1 is an empty slot. An expert that a token names twice gets it once.
            fp8: whether the rows cross in FP8, with a scale for each 128 channels.
            round_scale: round those scales up to powers of two.
            scales: "float32" or "ue8m0" delivers the FP8 rows with such scales. None turns them back to x's dtype.
            compact: deliver R·M·min(K, L) rows with no gaps between the experts. Ranks must then agree on K.
            totals: int32 [L], to which the counts are added.
            waited: int64 [R], to which the nanoseconds of waiting for each rank are added.
        """
        check_like("x", x, ("T", "H"), DTYPES, self.device)
        ids = self._checked_ids(ids, len(x), max_tokens)
        self._check_size(max_tokens, x.shape[1], num_experts, x.dtype)
        check_choice("scales", scales, SCALES)
        if scales and (compact or not fp8):
            raise ValueError(f"scales={scales!r} needs fp8=True and compact=False")
        if scales == "ue8m0" and not round_scale:
            raise ValueError("UE8M0 scales hold only an exponent, so they need round_scale=True")
        num_local, places, width = num_experts // self.num_ranks, self.num_ranks * max_tokens, x.shape[1]
        self._check_counters(totals, num_local, waited)

        empty, table = partial(torch.empty, device=self.device), None
        if scales:
            dtype, channels = (torch.int32, 4 * GROUP) if scales == "ue8m0" else (torch.float32, GROUP)
            table = empty(num_local, -(-width // channels), places, dtype=dtype).mT
        compact_rows = places * min(ids.shape[1], num_local) if compact else None
        delivery = Delivery(
            empty(
                (num_local, places, width) if compact_rows is None else (compact_rows, width),
                dtype=FP8 if scales else x.dtype,
            ),
            table,
            empty(num_local, dtype=torch.int32),
            empty(num_local, places, dtype=torch.int32),
            empty(num_local, self.num_ranks, dtype=torch.int64),
        )
        sizes = int(max_tokens), width, int(num_experts)
        call = Call(
            "dispatch", *sizes, x.dtype, bool(fp8), bool(fp8 and round_scale), compact_rows and int(compact_rows)
        )
        self._receive(self._due)
        receive = self.transport.dispatch(call, x.detach().contiguous(), ids, delivery, totals, waited)
        return delivery, self._defer(receive)

    def combine(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        sources: Tensor,
        ranges: Tensor,
        *,
        out: Tensor | None = None,
        waited: Tensor | None = None,
    ) -> tuple[Tensor, Hook]:
        """y[t] = Σₖ weights[t, k]·(the result of expert ids[t, k] for token t), added in float32 in the order of k.

        Args:
            x: the experts' results, in the layout of the delivery's rows. Their width may differ.
            ids: [T, K] as dispatched, or -1. Any other is an error, which the hook raises or the GPU asserts.
            weights: float32 [T, K]. They and `ids` are read by the hook.
            sources: the delivery's.
            ranges: the delivery's.
            out: contiguous [T, H], to hold y.
            waited: as for `dispatch`.
        """
        check_like("the handle's ranges", ranges, ("L", self.num_ranks), [torch.int64], self.device)
        check_like("the handle's sources", sources, (len(ranges), "R·M"), [torch.int32], self.device)
        if sources.shape[1] % self.num_ranks:
            raise ValueError(
                f"the handle has {sources.shape[1]} rows an expert, so it is not of {self.num_ranks} ranks"
            )
        check_tensor("x", x)
        check_like("x", x, ("N", "H") if x.dim() == 2 else (*sources.shape, "H"), DTYPES, self.device)
        max_tokens, width, num_experts = sources.shape[1] // self.num_ranks, x.shape[-1], ranges.numel()
        self._check_size(max_tokens, width, num_experts, x.dtype)
        ids = self._checked_ids(ids, "T", max_tokens)
        check_like("the weights", weights, ids.shape, [torch.float32], self.device)
        self._check_counters(None, len(ranges), waited)
        if out is None:
            out = x.new_empty(len(ids), width)
        self._check_output("out", out, (len(ids), width), x.dtype)

        call = Call("combine", max_tokens, width, num_experts, x.dtype)
        self._receive(self._due)
        handle, routes = (sources.contiguous(), ranges.contiguous()), (ids, weights.detach().contiguous())
        receive = self.transport.combine(call, x.detach().contiguous(), handle, routes, out.detach(), waited)
        return out, self._defer(receive)

    def check(self) -> None:
        """Finish all calls so far, which makes the host wait, and raise `PeerError` if one of them failed."""
        self._receive(self._due)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._receive(None)

    def _defer(self, receive: Hook) -> Hook:
        """The hook. Wherever it is called, `receive` runs on the send's stream, and may write inference tensors."""
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        mode = torch.inference_mode if torch.is_inference_mode_enabled() else nullcontext

        def due() -> None:
            with mode():
                if stream is None or (current := torch.cuda.current_stream(stream.device)) == stream:
                    return receive()
                with torch.cuda.stream(stream):
                    receive()
                current.wait_stream(stream)

        self._due = due
        return partial(self._receive, due)

    def _receive(self, hook: Hook | None) -> None:
        """Run `hook` if it is due, and raise any failure that is known by now."""
        with self._breaker:
            if hook is not None and hook is self._due:
                self._due = None
                hook()
            self.transport.check()

    def _checked_ids(self, ids: Tensor, num_tokens: int | str, max_tokens: int) -> Tensor:
        check_ids("the ids", ids)
        check_like("the ids", ids, (num_tokens, "K"), [ids.dtype], self.device)
        check_count("max_tokens", max_tokens)
        if len(ids) > max_tokens:
            raise ValueError(f"rank {self.rank} has {len(ids)} tokens, but at most {max_tokens} were allowed for")
        return ids.long().contiguous()

    def _check_size(self, max_tokens: int, width: int, num_experts: int, dtype: torch.dtype) -> None:
        if (needed := bytes_needed(max_tokens, width, self.num_ranks, num_experts, dtype)) > self.num_bytes:
            sizes = f"{max_tokens} tokens of width {width} in {dtype} and {num_experts} experts"
            raise ValueError(f"the buffer is too small: {sizes} need {needed} bytes, and it has {self.num_bytes}")

    def _check_counters(self, totals: Tensor | None, num_local: int, waited: Tensor | None) -> None:
        if totals is not None:
            self._check_output("the experts' statistics", totals, [num_local], torch.int32)
        if waited is not None:
            self._check_output("the waiting statistics", waited, [self.num_ranks], torch.int64)

    def _check_output(self, name: str, tensor: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
        check_like(name, tensor, shape, [dtype], self.device)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {list(tensor.stride())}")
