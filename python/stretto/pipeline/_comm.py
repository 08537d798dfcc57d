"""Carries a stage's tensors to another rank's CPU, through any process group.

A payload travels as one frame of bytes that describes itself, so shapes may change at any time. To
be posted early, a receive must know its size. So both ends use the size that this tag needed last
time: a smaller frame is padded, and the rest of a larger one follows in a second message.
"""

import json
import statistics
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PREFIX = struct.Struct("<QQ")  # The lengths of the frame and of its description.
_ALIGNMENT = 64
_MIN_FRAME_BYTES = 256
_FIRST_TAG = 1 << 22  # It is far above the user's own tags, and within MPI's limit.


@dataclass
class Payload:
    """What one stage hands to another for one microbatch: activations, or their gradients."""

    # `tensors` is None for a microbatch without samples.
    tensors: list[Tensor | None] | None = None
    needs_gradient: list[bool] = field(default_factory=list)
    samples: int = 0  # The number of samples in the whole batch.
    factor: float | None = None  # What the step's gradients are multiplied by, once it is known.


# The peer, the tag, the frame, and the work that fills it.
Receive = tuple[int, int, Tensor, dist.Work]


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _new_frame(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


def _tensor_in(frame: Tensor, at: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """A tensor in the frame's memory.

    It is not a view, so it has a version counter of its own, and a stage may change it in place.
    """
    tensor = torch.empty(0, dtype=dtype, device=frame.device)
    tensor.set_(frame.untyped_storage(), at // dtype.itemsize, shape)  # type: ignore[call-overload]
    return tensor


def tensors_in(payload: Payload | None) -> list[Tensor]:
    if payload is None or payload.tensors is None:
        return []
    return [tensor for tensor in payload.tensors if tensor is not None]


def _describe(payload: Payload | None) -> bytes:
    """The payload's metadata as JSON. A "null" tells the peer that the step has failed."""
    if payload is None:
        return json.dumps(None).encode()
    layouts = None
    if payload.tensors is not None:
        layouts = [
            None if t is None else (str(t.dtype).removeprefix("torch."), t.shape)
            for t in payload.tensors
        ]
    return json.dumps([layouts, payload.needs_gradient, payload.samples, payload.factor]).encode()


def time_ping_pong(group: dist.ProcessGroup, sender: int, receiver: int, message: Tensor) -> float:
    """The seconds that the message takes one way."""
    first: Any
    second: Any
    if group.rank() == sender:
        peer, first, second = receiver, group.send, group.recv
    else:
        peer, first, second = sender, group.recv, group.send
    seconds = []
    for _ in range(7):
        start = time.perf_counter()
        first([message], peer, _FIRST_TAG - 1).wait()
        second([message], peer, _FIRST_TAG - 1).wait()
        message[0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / 2


class StageComm:
    """The executor's transfers. `channel` is a process group, or one of its backends."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel
        self._sizes: dict[tuple[int, int], int] = {}  # The size of the last frame, by peer and tag.

    def time_transfer(self, sender: int, receiver: int) -> float:
        """The one-way time, in seconds, of the largest frame between these two ranks."""
        sizes = [size for (peer, _), size in self._sizes.items() if peer in (sender, receiver)]
        frame = _new_frame(max(sizes, default=_MIN_FRAME_BYTES)).zero_()
        return time_ping_pong(self._channel, sender, receiver, frame)

    def max_over_ranks(self, numbers: list[int]) -> list[int]:
        """To learn whether all ranks have the same x, pass both x and -x. That gives the highest x
        and the negated lowest in one all-reduce."""
        values = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX
        options.asyncOp = True
        self._channel.allreduce([values], options).wait()
        return values.tolist()

    def take_error(self) -> Exception | None:
        """Returns and clears the error, if any, that a transfer has found in a stage's outputs."""
        return None

    def start_send(self, peer: int, tag: int, payload: Payload | None) -> Any:
        return self._send_frame(peer, tag, payload, tensors_in(payload))

    def finish_send(self, works: Any) -> None:
        for work in works:
            work.wait()

    def start_receive(self, peer: int, tag: int) -> Receive:
        frame = _new_frame(self._sizes.get((peer, tag), _MIN_FRAME_BYTES))
        return peer, tag, frame, self._channel.recv([frame], peer, _FIRST_TAG + 2 * tag)

    def finish_receive(self, receive: Receive) -> Payload | None:
        return self._read_frame(receive, _tensor_in)

    def _send_frame(
        self, peer: int, tag: int, payload: Payload | None, tensors: list[Tensor]
    ) -> list[dist.Work]:
        """Sends a frame with the description of the payload, followed by the data of `tensors`."""
        description = _describe(payload)
        at = _aligned(_PREFIX.size + len(description))
        size = at + sum(_aligned(tensor.nbytes) for tensor in tensors)
        expected = self._sizes.get((peer, tag), _MIN_FRAME_BYTES)
        self._sizes[peer, tag] = max(size, _MIN_FRAME_BYTES)

        frame = _new_frame(max(size, expected))
        head = (_PREFIX.pack(size, len(description)) + description).ljust(at)
        frame[:at] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        for tensor in tensors:
            _tensor_in(frame, at, tensor.dtype, list(tensor.shape)).copy_(tensor)
            at += _aligned(tensor.nbytes)
        if size < expected:
            frame[size:] = 0
        parts = [frame] if size <= expected else [frame[:expected], frame[expected:]]
        first_tag = _FIRST_TAG + 2 * tag
        return [self._channel.send([part], peer, first_tag + i) for i, part in enumerate(parts)]

    def _read_frame(
        self, receive: Receive, make_tensor: Callable[[Tensor, int, torch.dtype, list[int]], Tensor]
    ) -> Payload | None:
        """Waits for a frame and decodes it.

        `make_tensor` gets the frame, and the byte offset, dtype and shape of each tensor.
        """
        peer, tag, frame, work = receive
        work.wait()
        size, length = frame[: _PREFIX.size].view(torch.int64).tolist()
        self._sizes[peer, tag] = max(size, _MIN_FRAME_BYTES)
        if size > len(frame):
            first, frame = frame, _new_frame(size)
            frame[: len(first)] = first
            self._channel.recv([frame[len(first) :]], peer, _FIRST_TAG + 2 * tag + 1).wait()
        metadata: Any = json.loads(bytes(frame[_PREFIX.size : _PREFIX.size + length].tolist()))
        if metadata is None:
            return None
        layouts, *rest = metadata
        tensors: list[Tensor | None] = []
        at = _aligned(_PREFIX.size + length)
        for layout in layouts or ():
            if layout is None:
                tensors.append(None)
                continue
            tensor = make_tensor(frame, at, getattr(torch, layout[0]), layout[1])
            tensors.append(tensor)
            at += _aligned(tensor.nbytes)
        return Payload(None if layouts is None else tensors, *rest)
