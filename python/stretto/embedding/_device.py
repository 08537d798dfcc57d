"""Moves one module's ids, outputs and gradients between the host and a GPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _adapter


@dataclass(frozen=True)
class OutputFormat:
    """Where a module's outputs go, and their dtype. The tables stay float32, and on the CPU."""

    device: torch.device | None = None  # It is None unless the module has been moved to a GPU.
    dtype: torch.dtype = torch.float32

    @staticmethod
    def of(tensor: Tensor) -> "OutputFormat":
        is_on_host = tensor.is_cpu or tensor.is_meta
        return OutputFormat(None if is_on_host else tensor.device, tensor.dtype)

    def after(self, convert: Callable[[Tensor], Tensor]) -> "OutputFormat":
        """`to`, `cuda` and `half` show a module only what they do to a tensor."""
        return self.of(convert(torch.empty(0, device=self.device or "cpu", dtype=self.dtype)))


def _pinned_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


@dataclass
class Reserved:
    """Memory on the device, whose earlier users have all finished at the event."""

    tensors: list[Tensor]
    event: torch.Event


class DeviceCopies:
    """The copies go through pinned memory, on a stream of their own.

    That stream waits only for what the host has already issued, and never for the host or for a
    peer. So it cannot hold up a call of NCCL's for long, even if all streams share one queue.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.Stream(device)

    def _current(self) -> torch.Stream:
        return torch.accelerator.current_stream(self._device)

    def start_download(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], object]:
        """Returns the copies, and for `_core.Bags` the event after which they are complete.

        The event owns both sides, so the allocator cannot give their memory away before then.
        """
        copies = [_pinned_like(tensor) for tensor in tensors]
        self._stream.wait_stream(self._current())
        with self._stream:
            for copy, tensor in zip(copies, tensors, strict=True):
                copy.copy_(tensor.detach(), non_blocking=True)
            return copies, _adapter.load().event_that_owns(self._device, [*tensors, *copies])

    def download(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """It blocks until the current stream has produced the tensors."""
        copies, _ = self.start_download(tensors)
        self._stream.synchronize()
        return copies

    def reserve(self, shapes: Sequence[tuple[int, int]]) -> Reserved:
        """An upload into this memory need not wait for what is put on the current stream later."""
        tensors = [torch.empty(shape, dtype=torch.float32, device=self._device) for shape in shapes]
        return Reserved(tensors, self._current().record_event())

    def upload(self, tensors: Sequence[Tensor], reserved: Reserved) -> list[Tensor]:
        """The current stream waits for the copies. PyTorch keeps pinned memory until its copy has
        ended."""
        self._stream.wait_event(reserved.event)
        with self._stream:
            for target, tensor in zip(reserved.tensors, tensors, strict=True):
                target.copy_(_pinned_like(tensor).copy_(tensor), non_blocking=True)
        self._current().wait_stream(self._stream)
        return reserved.tensors


class CopiesByDevice(dict[torch.device, DeviceCopies]):
    def __missing__(self, device: torch.device) -> DeviceCopies:
        return self.setdefault(device, DeviceCopies(device))
