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
class Channel:
    group: Any
    ranks: list[int]
    stream: Any
    mail_group: Any  # Sends match their receives whatever their streams.


def _newest(*names: str) -> Any:
    return next(getattr(dist, name) for name in names if hasattr(dist, name))


class Replayed:
    """Every piece repeats a short pattern that depends on the call, its giver and its taker."""

    def __init__(self, errand: _core.Errand, channel: Channel, device: torch.device) -> None:
        self.errand, self.seconds = errand, 0.0
        self._channel, self._device = channel, device
        self._dtype = _BITS.get(errand.dtype) or getattr(torch, errand.dtype)
        # new_group sorts its ranks, so places are those of the replay's group.
        order = sorted(range(len(channel.ranks)), key=channel.ranks.__getitem__)
        given, taken = errand.given, errand.taken
        self._given, self._taken = [given[i] for i in order], [taken[i] for i in order]
        self._root, self._own = order.index(errand.root), channel.group.rank()
        self._deals = errand.operation in ("reduce_scatter", "scatter", "all_to_all")
        self._collects = errand.operation in ("gather", "all_gather", "all_to_all")
        counts = self._given if self._deals else [max(self._given)]
        self._input = torch.cat([self._piece(self._own, to, n) for to, n in enumerate(counts)])
        wanted = sum(self._taken) if self._collects else max(self._taken)
        in_place = not (self._deals or self._collects) and len(self._input) > 0
        self._output = self._input if in_place else self._tiled(torch.tensor([7]), wanted)
        self.bytes = max(self._input.nbytes, self._output.nbytes)
        self._start, self._work = self._function(), None

    def _pattern(self, giver: int, taker: int) -> Tensor:
        offset = self.errand.meeting + 3 * giver + 5 * taker * self._deals
        values = (torch.arange(_PERIOD) + offset) % _PERIOD
        return values.clamp(max=1) if self.errand.reduction == "product" else values % 3

    def _tiled(self, pattern: Tensor, count: int) -> Tensor:
        pattern = pattern.to(self._device, self._dtype)
        return pattern.repeat(math.ceil(count / len(pattern)))[:count]

    def _piece(self, giver: int, taker: int, count: int) -> Tensor:
        return self._tiled(self._pattern(giver, taker), count)

    def _function(self) -> Callable[..., Any]:
        operation, group, root = self.errand.operation, self._channel.group, self._root
        x, y, given, taken = self._input, self._output, self._given, self._taken
        shaped = y.view(self.errand.shape) if math.prod(self.errand.shape or [-1]) == len(y) else y
        op = getattr(dist.ReduceOp, self.errand.reduction.removeprefix("premul_").upper())
        call = functools.partial
        if operation in ("send", "recv"):
            start = dist.isend if operation == "send" else dist.irecv
            peer = {"group_dst" if operation == "send" else "group_src": root}
            post = call(start, shaped, group=self._channel.mail_group, tag=self.errand.tag, **peer)
            return lambda async_op: post()
        is_root, even = root == self._own, len({*given, *taken}) == 1
        inputs = [*x.split(given)] if self._deals else None
        outputs = [*y.split(taken)] if self._collects else None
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
            "all_to_all": call(dist.all_to_all_single, y, x, taken, given),
        }
        if operation == "all_gather" and not even and dist.get_backend() != "stretto":
            return call(dist.all_to_all_single, y, x.repeat(len(given)), taken, given, group=group)
        return call(functions[operation], group=group)

    def take(self, step: str) -> None:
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
        if self._collects:
            return torch.cat([self._piece(r, self._own, n) for r, n in enumerate(self._taken)])
        if "reduce" not in self.errand.operation:
            return self._piece(self._root, self._own, len(self._output))
        patterns = [self._pattern(giver, self._own) for giver in range(len(self._taken))]
        if self._dtype == torch.bool:
            patterns = [pattern.clamp(max=1) for pattern in patterns]
        total = functools.reduce(_FOLDS.get(self.errand.reduction, torch.add), patterns)
        total = total / len(patterns) if self.errand.reduction == "avg" else total
        return self._tiled(total, len(self._output))

    def verify(self) -> None:
        if not any(self._taken):
            return
        actual, expected = self._output, self._expected()
        if torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)):
            return
        rounds = "reduce" in self.errand.operation and self._dtype.is_floating_point
        tolerance = len(self._taken) * torch.finfo(self._dtype).eps if rounds else 0
        if not (rounds and torch.allclose(actual, expected, rtol=tolerance, atol=0)):
            raise RuntimeError(
                f"call {self.errand.number}, {self.errand.operation}, gave a wrong result"
            )
