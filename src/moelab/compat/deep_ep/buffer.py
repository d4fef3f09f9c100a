"""DeepEP's arguments, translated for `moelab.parallel.low_latency`."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from moelab.checks import check_count, check_number
from moelab.compat.deep_ep.config import Config
from moelab.compat.deep_ep.utils import EventHandle, EventOverlap
from moelab.parallel import low_latency
from moelab.parallel.low_latency.buffer import check_like
from moelab.parallel.low_latency.joining import TIMEOUT
from moelab.parallel.low_latency.normal import Journey, NormalMode
from moelab.parallel.low_latency.post import GroupPost
from moelab.parallel.low_latency.roll_call import RollCall

Rows = Tensor | tuple[Tensor, Tensor]  # FP8 values come with their scales
Handle = tuple[Tensor, Tensor, int, int, int]  # sources, ranges, M, H and E
Hook = Callable[[], None]
_NODE = 8  # ranks, as DeepEP assumes


class Buffer:
    """All ranks of `group` make it together. Every call runs on the current stream, and its hook on the same.

    The arguments about queue pairs and NVLink, and `num_nvl_bytes`, have no effect. Three are not DeepEP's:

    Args:
        device: of the tensors; by default the current GPU, or the CPU if there is none.
        transport: of the low-latency mode: "kernels", "collectives", or "auto" for the kernels wherever they can serve.
        timeout: the most seconds that any wait for another rank may take.
    """

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        device: torch.device | str | None = None,
        transport: str = "auto",
        timeout: float = TIMEOUT,
    ) -> None:
        if enable_shrink:
            _no_shrinking()
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a process group, and an MPI comm cannot stand in for it; got {group!r}")
        check_count("num_rdma_bytes", num_rdma_bytes, minimum=0)
        check_number("timeout", timeout, positive=True)
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        self.device = torch.empty(0, device=device).device

        roll_call = RollCall(group, timeout)
        roll_call.meet(f"Buffer(num_rdma_bytes={num_rdma_bytes}, low_latency_mode={bool(low_latency_mode)})")
        self._normal_mode: NormalMode | None = NormalMode(GroupPost(group, roll_call), self.device)
        self._buffer: low_latency.Buffer | None = None
        self._next_results: Tensor | None = None
        if low_latency_mode:  # The other half is DeepEP's area for sending, which we need only for zero copy.
            self._buffer = low_latency.join(
                group, num_rdma_bytes // 2, self.device, transport=transport, timeout=timeout
            )

    def destroy(self) -> None:
        self._normal_mode = self._buffer = self._next_results = None

    @property
    def transport(self) -> str:
        """That of the low-latency mode. Not in DeepEP."""
        return self._low_latency.transport.name

    def check(self) -> None:
        """Wait for the low-latency calls so far, and raise `PeerError` if a rank was missed. Not in DeepEP."""
        self._low_latency.check()

    @staticmethod
    def is_sm90_compiled() -> bool:
        """DeepEP's callers ask this to learn whether FP8 and the low-latency mode are there."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_local_buffer_tensor(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError("get_local_buffer_tensor is not supported: the memory's layout is not DeepEP's")

    def get_comm_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self.device)

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """The tokens for each rank and, beyond 8 ranks, each node; the routes to each expert; and bool [T, R]."""
        _wait_for(previous_event)
        per_expert, in_rank = self._normal.layout(topk_idx, num_experts)
        per_node = None
        if self.group_size > _NODE and self.group_size % _NODE == 0:
            per_node = in_rank.unflatten(1, (-1, _NODE)).any(2).sum(0, dtype=torch.int32)
        return in_rank.sum(0, dtype=torch.int32), per_node, per_expert, in_rank, _event(async_finish)

    def dispatch(
        self,
        x: Rows,
        handle: Journey | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Journey | None, EventOverlap]:
        """The received rows, local ids and weights, each local expert's aligned count, and the handle.

        With an earlier call's `handle`, only the rows are returned.
        """
        _wait_for(previous_event)
        check_count("expert_alignment", expert_alignment)
        if isinstance(x, tuple) and len(x) != 2:
            raise ValueError(f"x must be a tensor, or FP8 values and their scales, got {len(x)} parts")
        parts = x if isinstance(x, tuple) else [x]
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise ValueError("with a handle, topk_idx and topk_weights must be None")
            return _rows(self._normal.follow(parts, _journey(handle))), None, None, None, None, _event(async_finish)
        if is_token_in_rank is None or num_tokens_per_expert is None:
            raise ValueError("give a handle, or is_token_in_rank and num_tokens_per_expert from get_dispatch_layout")
        rows, ids, weights, counts, handle = self._normal.dispatch(
            parts, is_token_in_rank, num_tokens_per_expert, topk_idx, topk_weights, num_worst_tokens
        )
        aligned = [] if num_worst_tokens else [count + -count % expert_alignment for count in counts]
        return _rows(rows), ids, weights, aligned, handle, _event(async_finish)

    def combine(
        self,
        x: Tensor,
        handle: Journey,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Each token's sum of rows and biases, without weighting; and the sum of its `topk_weights`."""
        _wait_for(previous_event)
        biases = [each for each in (bias if isinstance(bias, tuple) else [bias]) if each is not None]
        return *self._normal.combine(x, _journey(handle), topk_weights, biases), _event(async_finish)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """DeepEP's figure, or more for rows so narrow that our padding outgrows it."""
        ours = low_latency.bytes_needed(num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts)
        token, result = 16 + 2 * hidden, 2 * hidden + hidden // 128 * 4
        areas = max(token, num_experts * result) + num_experts * max(token, result)
        half = num_max_dispatch_tokens_per_rank * areas + -(-4 * num_experts // 128) * 128
        return max((2 * half // 128 + 1) * 128, 2 * ours)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Only checks the sizes. The flags count rounds and the normal mode leaves them alone, so nothing is dirty."""
        self._check_size(num_max_dispatch_tokens_per_rank, hidden, num_experts)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """From bfloat16 `x` [T, H]: the rows [L, R·M, H], with scales if FP8; their counts [L]; and the handle."""
        _check_finish(async_finish, return_recv_hook)
        check_like("x", x, ("T", "H"), [torch.bfloat16], self.device)
        self._check_size(num_max_dispatch_tokens_per_rank, x.shape[1], num_experts)
        got, hook = self._low_latency.dispatch(
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            fp8=use_fp8,
            round_scale=round_scale,
            scales=("ue8m0" if use_ue8m0 else "float32") if use_fp8 else None,
            totals=cumulative_local_expert_recv_stats,
            waited=dispatch_wait_recv_cost_stats,
        )
        handle = got.sources, got.ranges, num_max_dispatch_tokens_per_rank, x.shape[1], num_experts
        rows = got.rows if got.scales is None else (got.rows, got.scales)
        return rows, got.counts, handle, *_finish(hook, async_finish, return_recv_hook)

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """From the experts' results `x` [L, R·M, H], each token's weighted sum [T, H].

        With `zero_copy` the results are those in `get_next_low_latency_combine_buffer(handle)`, whatever `x` holds.
        """
        if use_logfmt:
            raise NotImplementedError("use_logfmt=True is not supported: results travel in bfloat16")
        _check_finish(async_finish, return_recv_hook)
        shape = self._shape_of(handle)
        if zero_copy:
            if self._next_results is None or self._next_results.shape != shape:
                raise ValueError("zero_copy=True needs the results in get_next_low_latency_combine_buffer(handle)")
            x = self._next_results
        check_like("x", x, shape, [torch.bfloat16], self.device)
        y, hook = self._low_latency.combine(
            x, topk_idx, topk_weights, *handle[:2], out=out, waited=combine_wait_recv_cost_stats
        )
        return y, *_finish(hook, async_finish, return_recv_hook)

    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """bfloat16 [L, R·M, H] for the experts to fill. A combine has read it by the time that it has sent."""
        shape = self._shape_of(handle)
        if self._next_results is None or self._next_results.shape != shape:
            with torch.inference_mode(False):  # it outlives the caller's mode
                self._next_results = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return self._next_results

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        _no_shrinking()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        _no_shrinking()

    def low_latency_clean_mask_buffer(self) -> None:
        _no_shrinking()

    @property
    def _normal(self) -> NormalMode:
        if self._normal_mode is None:
            raise RuntimeError("the buffer has been destroyed")
        return self._normal_mode

    @property
    def _low_latency(self) -> low_latency.Buffer:
        if self._buffer is None:
            reason = "has been destroyed" if self._normal_mode is None else "was made without low_latency_mode=True"
            raise RuntimeError(f"the buffer {reason}")
        return self._buffer

    def _check_size(self, max_tokens: int, hidden: int, num_experts: int) -> None:
        needed = self.get_low_latency_rdma_size_hint(max_tokens, hidden, self._low_latency.num_ranks, num_experts)
        if needed > self.num_rdma_bytes:
            sizes = f"{max_tokens} tokens of width {hidden} and {num_experts} experts"
            raise ValueError(
                f"the buffer is too small: {sizes} need num_rdma_bytes={needed}, got {self.num_rdma_bytes}"
            )

    def _shape_of(self, handle: Handle) -> tuple[int, int, int]:
        if not isinstance(handle, tuple | list) or len(handle) != 5:
            raise TypeError(f"handle must be the 5-tuple from low_latency_dispatch, got {type(handle).__name__}")
        _, _, max_tokens, hidden, num_experts = handle
        self._check_size(max_tokens, hidden, num_experts)
        return num_experts // self.group_size, self.group_size * max_tokens, hidden


def _no_shrinking() -> NoReturn:
    raise NotImplementedError("enable_shrink and its masks are not supported: a missing rank raises PeerError")


def _rows(parts: list[Tensor]) -> Rows:
    return parts[0] if len(parts) == 1 else (parts[0], parts[1])


def _journey(handle: object) -> Journey:
    if not isinstance(handle, Journey):
        raise TypeError(f"handle must be the one from dispatch, got {type(handle).__name__}")
    return handle


def _wait_for(event: EventOverlap | None) -> None:
    if event is not None:
        event.current_stream_wait()


def _event(async_finish: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if async_finish else None)


def _check_finish(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook exclude each other")


def _finish(hook: Hook, async_finish: bool, return_recv_hook: bool) -> tuple[EventOverlap, Hook | None]:
    if not return_recv_hook:
        hook()
    return _event(async_finish), hook if return_recv_hook else None
