"""The transfers and the timing of stages on a GPU. Neither makes the host wait for the device."""

import contextlib
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _backend, _core
from ._comm import Payload, Receive, StageComm, tensors_in, time_ping_pong

_host_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def same_random_numbers_after(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """After the block, the generators of the CPU and the device are as they were before it."""
    if device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


def _bytes_of(tensor: Tensor) -> Tensor:
    """A view as bytes, because NCCL does not know every dtype."""
    return tensor.view(-1).view(torch.uint8)


@dataclass
class _Send:
    works: list[dist.Work]
    versions: list[tuple[Tensor, int]]  # The stage's tensors, and their versions at the send.


class DeviceStageComm(StageComm):
    """Sends each tensor zero-copy on the device, after a frame on the CPU that describes it.

    The receiver's host waits only for that frame, which arrives when the sender's host has issued
    the send. It then knows the shapes, posts the receives, and makes its stream wait for them.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """All ranks of the group must construct it together."""
        if group not in _host_backends:
            _host_backends[group] = _backend.host_backend(group, "pipeline")
            # NCCL makes a group's communicator in its first call, in which all ranks must take
            # part. So that call must not be a batch of sends between some of them.
            dist.all_reduce(torch.zeros(1, device=device), group=group)
        super().__init__(_host_backends[group])
        self._group = group
        self._device = device
        self._largest: dict[int, int] = {}  # The bytes of the largest payload, by peer.
        self._error: Exception | None = None

    def time_transfer(self, sender: int, receiver: int) -> float:
        size = max(self._largest.get(sender, 1), self._largest.get(receiver, 1))
        message = torch.zeros(size, dtype=torch.uint8, device=self._device)
        return time_ping_pong(self._group, sender, receiver, message)

    def take_error(self) -> Exception | None:
        error, self._error = self._error, None
        return error

    def start_send(self, peer: int, tag: int, payload: Payload | None) -> _Send:
        send = _Send(self._send_frame(peer, tag, payload, []), [])
        for tensor in self._to_transfer(peer, payload):
            plain = tensor.to(self._device).resolve_conj().resolve_neg().contiguous()
            send.works.append(self._group.send([_bytes_of(plain)], peer, 0))
            if not plain.is_inference():
                send.versions.append((plain, plain._version))
        return send

    def finish_send(self, send: _Send) -> None:
        super().finish_send(send.works)
        if any(tensor._version != version for tensor, version in send.versions):
            self._error = RuntimeError(
                "a stage has changed one of its outputs in place while that was being sent; "
                "return a clone of a tensor that the stage keeps"
            )

    def finish_receive(self, receive: Receive) -> Payload | None:
        def allocate(_frame: Tensor, _at: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=self._device)

        peer, payload = receive[0], self._read_frame(receive, allocate)
        tensors = self._to_transfer(peer, payload)
        for work in [self._group.recv([_bytes_of(tensor)], peer, 0) for tensor in tensors]:
            work.wait()
        return payload

    def _to_transfer(self, peer: int, payload: Payload | None) -> list[Tensor]:
        tensors = [tensor for tensor in tensors_in(payload) if tensor.numel() > 0]
        size = sum(tensor.nbytes for tensor in tensors)
        self._largest[peer] = max(size, self._largest.get(peer, 1))
        return tensors


class DeviceTimer:
    """Times a step's actions with events, since the host sees only how long their launches take."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._actions: list[tuple[int, str, torch.Event, torch.Event]] = []

    def _now(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    @contextlib.contextmanager
    def timing(self, stage: int, kind: str) -> Iterator[None]:
        start = self._now()
        yield
        self._actions.append((stage, kind, start, self._now()))

    def report_to(self, executor: _core.Executor) -> None:
        """Gives the executor the times. The device must have finished the step."""
        for stage, kind, start, end in self._actions:
            executor.note_time(stage, kind, start.elapsed_time(end) / 1000)
