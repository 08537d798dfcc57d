"""Carries a stage's tensors to another rank, through any process group.

A payload travels as one frame of bytes that describes itself, so shapes may change at any time. To
be posted early, a receive must know its size. So both ends use the size that this tag needed last
time: a smaller frame is padded, and the rest of a larger one follows in a second message.
"""

import json
import math
import statistics
import struct
import time
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_PREFIX = struct.Struct("<QQ")  # The lengths of the frame and of its description.
_ALIGNMENT = 64
_MIN_FRAME_BYTES = 256
_FIRST_TAG = 1 << 22  # This is clear of the user's own tags, and within MPI's limit.


@dataclass
class Payload:
    # `tensors` is None for a microbatch without samples.
    tensors: list[Tensor | None] | None = None
    needs_gradient: list[bool] = field(default_factory=list)
    samples: int = 0  # The number of samples in the whole batch.
    factor: float | None = None  # What the step's gradients are multiplied by, once it is known.


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _tensor_in(frame: Tensor, at: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    """A tensor in the frame's memory. It is not a view, so that it has a version counter of its
    own and may be changed in place."""
    tensor = torch.empty(0, dtype=dtype, device=frame.device)
    tensor.set_(frame.untyped_storage(), at // dtype.itemsize, shape)  # type: ignore[call-overload]
    return tensor


class StageComm:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        self._group = group
        self._device = device
        self._sizes: dict[tuple[int, int], int] = {}  # The size of the last frame, by peer and tag.

    def time_transfer(self, sender: int, receiver: int) -> float:
        """Seconds for the largest frame that these two ranks have exchanged, by ping-pong."""
        leads = self._group.rank() == sender
        peer = receiver if leads else sender
        sizes = [size for (other, _), size in self._sizes.items() if other == peer]
        frame = self._empty(max(sizes, default=_MIN_FRAME_BYTES)).zero_()
        send, recv = self._group.send, self._group.recv
        seconds = []
        for _ in range(7):
            start = time.perf_counter()
            for call in (send, recv) if leads else (recv, send):
                call([frame], peer, _FIRST_TAG - 1).wait()
            frame[0].item()  # Waits for the device.
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) / 2

    def _empty(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self._device)

    def start_send(self, peer: int, tag: int, payload: Payload | None) -> list[dist.Work]:
        tensors: list[Tensor | None] = []
        metadata = None  # A frame without metadata tells the peer that the step has failed.
        if payload is not None:
            layouts = None
            if payload.tensors is not None:
                tensors = payload.tensors
                layouts = [
                    None if t is None else (str(t.dtype).removeprefix("torch."), t.shape)
                    for t in tensors
                ]
            metadata = [layouts, payload.needs_gradient, payload.samples, payload.factor]
        description = json.dumps(metadata).encode()
        at = _aligned(_PREFIX.size + len(description))
        size = at + sum(_aligned(t.nbytes) for t in tensors if t is not None)
        expected = self._sizes.get((peer, tag), _MIN_FRAME_BYTES)
        self._sizes[peer, tag] = max(size, _MIN_FRAME_BYTES)

        frame = self._empty(max(size, expected))
        head = (_PREFIX.pack(size, len(description)) + description).ljust(at)
        frame[:at] = torch.frombuffer(bytearray(head), dtype=torch.uint8)
        for tensor in tensors:
            if tensor is not None:
                _tensor_in(frame, at, tensor.dtype, list(tensor.shape)).copy_(tensor)
                at += _aligned(tensor.nbytes)
        if size < expected:
            frame[size:] = 0
        parts = [frame] if size <= expected else [frame[:expected], frame[expected:]]
        return [self._group.send([p], peer, _FIRST_TAG + 2 * tag + i) for i, p in enumerate(parts)]

    def finish_send(self, works: list[dist.Work]) -> None:
        for work in works:
            work.wait()

    def start_receive(self, peer: int, tag: int) -> tuple[int, int, Tensor, dist.Work]:
        frame = self._empty(self._sizes.get((peer, tag), _MIN_FRAME_BYTES))
        return peer, tag, frame, self._group.recv([frame], peer, _FIRST_TAG + 2 * tag)

    def finish_receive(self, transfer: tuple[int, int, Tensor, dist.Work]) -> Payload | None:
        peer, tag, frame, work = transfer
        work.wait()
        size, length = frame[: _PREFIX.size].view(torch.int64).tolist()
        self._sizes[peer, tag] = max(size, _MIN_FRAME_BYTES)
        if size > len(frame):
            first, frame = frame, self._empty(size)
            frame[: len(first)] = first
            self._group.recv([frame[len(first) :]], peer, _FIRST_TAG + 2 * tag + 1).wait()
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
            dtype, shape = getattr(torch, layout[0]), layout[1]
            tensors.append(_tensor_in(frame, at, dtype, shape))
            at += _aligned(math.prod(shape) * dtype.itemsize)
        return Payload(None if layouts is None else tensors, *rest)
