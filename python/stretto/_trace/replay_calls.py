"""One call of a replay: its tensors, its torch.distributed function, and its expected result."""

import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core

_PERIOD = 13
_BITS = {"bits8": torch.uint8, "bits16": torch.int16, "bits32": torch.int32}
_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@dataclass
class ReplayChannel:
    group: Any
    ranks: list[int]
    stream: Any
    p2p_group: Any  # A send matches its receive on any stream, so all streams share this group.


def _newest(*names: str) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


class ReplayCall:
    """One rank's part in one call.

    Each segment of its input repeats a short pattern that depends on the call, the sender and the
    receiver, so every rank can compute its expected output.
    """

    def __init__(
        self, replay_op: _core.ReplayOp, channel: ReplayChannel, device: torch.device
    ) -> None:
        self.replay_op, self.seconds = replay_op, 0.0
        self._channel, self._device = channel, device
        self._dtype = _BITS.get(replay_op.dtype) or getattr(torch, replay_op.dtype)
        # new_group sorts its ranks, so the counts and the root are put in that order too.
        order = sorted(range(len(channel.ranks)), key=channel.ranks.__getitem__)
        send_counts, recv_counts = replay_op.send_counts, replay_op.recv_counts
        self._send_counts = [send_counts[i] for i in order]
        self._recv_counts = [recv_counts[i] for i in order]
        self._root, self._own = order.index(replay_op.root), channel.group.rank()
        self._input_is_per_peer = replay_op.operation in ("reduce_scatter", "scatter", "all_to_all")
        self._output_is_per_peer = replay_op.operation in ("gather", "all_gather", "all_to_all")
        counts = self._send_counts if self._input_is_per_peer else [max(self._send_counts)]
        self._input = torch.cat([self._segment(self._own, to, n) for to, n in enumerate(counts)])
        wanted = sum(self._recv_counts) if self._output_is_per_peer else max(self._recv_counts)
        in_place = (
            not (self._input_is_per_peer or self._output_is_per_peer) and len(self._input) > 0
        )
        self._output = self._input if in_place else self._tiled(torch.tensor([7]), wanted)
        self.bytes = max(self._input.nbytes, self._output.nbytes)
        self._start, self._work = self._function(), None

    def _pattern(self, sender: int, receiver: int) -> Tensor:
        offset = self.replay_op.match_id + sender
        if self._input_is_per_peer:
            offset += 5 * receiver
        values = (torch.arange(_PERIOD) + offset) % _PERIOD
        # The values are small, so that a reduction over many ranks stays within any dtype.
        if self.replay_op.reduction == "product":
            return values.clamp(max=1)
        return (values + values // (_PERIOD - 1)) % 3  # No two neighbours are equal.

    def _tiled(self, pattern: Tensor, count: int) -> Tensor:
        pattern = pattern.to(self._device, self._dtype)
        return pattern.repeat(math.ceil(count / len(pattern)))[:count]

    def _segment(self, sender: int, receiver: int, count: int) -> Tensor:
        return self._tiled(self._pattern(sender, receiver), count)

    def _function(self) -> Callable[..., Any]:
        operation, group, root = self.replay_op.operation, self._channel.group, self._root
        x, y = self._input, self._output
        send_counts, recv_counts = self._send_counts, self._recv_counts
        shape = self.replay_op.shape
        shaped = y.view(shape) if shape and math.prod(shape) == len(y) else y
        op = getattr(dist.ReduceOp, self.replay_op.reduction.removeprefix("premul_").upper())
        call = functools.partial
        if operation in ("send", "recv"):
            start = dist.isend if operation == "send" else dist.irecv
            peer = {"group_dst" if operation == "send" else "group_src": root}
            post = call(
                start, shaped, group=self._channel.p2p_group, tag=self.replay_op.tag, **peer
            )
            return lambda async_op: post()
        is_root, even = root == self._own, len({*send_counts, *recv_counts}) == 1
        inputs = [*x.split(send_counts)] if self._input_is_per_peer else None
        outputs = [*y.split(recv_counts)] if self._output_is_per_peer else None
        all_gather = _newest("all_gather_single", "all_gather_into_tensor")
        reduce_scatter = _newest("reduce_scatter_single", "reduce_scatter_tensor")
        functions: dict[str, Any] = {
            "barrier": dist.barrier,
            "all_reduce": call(dist.all_reduce, shaped, op),
            "reduce": call(dist.reduce, shaped, op=op, group_dst=root),
            "broadcast": call(dist.broadcast, shaped, group_src=root),
            "gather": call(dist.gather, x, outputs if is_root else None, group_dst=root),
            "scatter": call(dist.scatter, y, inputs if is_root else None, group_src=root),
            "all_gather": call(all_gather, y, x) if even else call(dist.all_gather, outputs, x),
            "reduce_scatter": call(reduce_scatter, y, x, op)
            if even
            else call(dist.reduce_scatter, y, inputs, op),
            "all_to_all": call(dist.all_to_all_single, y, x, recv_counts, send_counts),
        }
        if operation == "all_gather" and not even and dist.get_backend() != "stretto":
            return call(
                dist.all_to_all_single,
                y,
                x.repeat(len(send_counts)),
                recv_counts,
                send_counts,
                group=group,
            )
        return call(functions[operation], group=group)

    def run_step(self, step: str) -> None:
        start = time.perf_counter()
        if step != "wait":
            with self._channel.stream:
                self._work = self._start(async_op=step == "issue")
        if step != "issue" and self._work is not None:
            self._work.wait()
        if step != "issue" and self._device.type == "cuda":
            torch.cuda.current_stream().synchronize()
        self.seconds += time.perf_counter() - start

    def _expected(self) -> Tensor:
        if self._output_is_per_peer:
            return torch.cat(
                [self._segment(r, self._own, n) for r, n in enumerate(self._recv_counts)]
            )
        if "reduce" not in self.replay_op.operation:
            return self._segment(self._root, self._own, len(self._output))
        patterns = [self._pattern(sender, self._own) for sender in range(len(self._recv_counts))]
        if self._dtype == torch.bool:
            patterns = [pattern.clamp(max=1) for pattern in patterns]
        total = functools.reduce(_FOLDS.get(self.replay_op.reduction, torch.add), patterns)
        if self.replay_op.reduction == "avg":
            total = total / len(patterns)
        return self._tiled(total, len(self._output))

    def verify(self) -> None:
        if not any(self._recv_counts):
            return
        actual, expected = self._output, self._expected()
        if torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)):
            return
        rounds = "reduce" in self.replay_op.operation and self._dtype.is_floating_point
        tolerance = len(self._recv_counts) * torch.finfo(self._dtype).eps if rounds else 0
        if not (rounds and torch.allclose(actual, expected, rtol=tolerance, atol=0)):
            raise RuntimeError(
                f"call {self.replay_op.number}, {self.replay_op.operation}, gave a wrong result"
            )
