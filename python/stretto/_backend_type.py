"""Patches to how a process group registers its backends, by type and by device.

PyTorch has no backend type for Stretto, which borrows UCC's.
"""

import functools
from typing import Any

import torch
from torch.distributed import ProcessGroup

from . import _devices, _releases
from ._groups import backend_of, is_strettos, unwrapped

_UCC = ProcessGroup.BackendType.UCC


@functools.cache
def install() -> None:
    _report_as_gloo()
    _keep_backends_apart()
    _answer_for_bound_device()
    _forward_device_tensors()
    _releases.never_split_other_backends_from_ours()


def _report_as_gloo() -> None:
    """ShardedTensor asks for an accelerator unless this private method answers "gloo"."""
    original = ProcessGroup._get_backend_name

    def _get_backend_name(self: ProcessGroup) -> str:
        name = original(self)
        return "gloo" if name == "ucc" and backend_of(self) is not None else name

    ProcessGroup._get_backend_name = _get_backend_name  # type: ignore[method-assign]


def _wants_type_ucc(backend: Any) -> bool:
    return is_strettos(backend) or type(unwrapped(backend)).__name__ == "ProcessGroupUCC"


def _keep_backends_apart() -> None:
    """Gives the second backend of the type UCC in a group the type CUSTOM instead.

    A group keeps one backend of each type, and would silently drop the second, as in
    "cpu:gloo,cuda:stretto" or "cpu:stretto,cuda:ucc".
    """
    original = ProcessGroup._register_backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        if is_strettos(backend):
            backend_type = _releases.type_of_plugin(self, backend_type, _UCC)
        if backend is not None and backend_type == _UCC:
            others = map(self._get_backend, self._device_types)
            if any(other is not backend and _wants_type_ucc(other) for other in others):
                backend_type = ProcessGroup.BackendType.CUSTOM
        original(self, device, backend_type, backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]


def _answer_for_bound_device() -> None:
    """Registers Stretto for the group's bound device too, unless another backend serves that.

    A new group inherits the world's `device_id`, and PyTorch then asks for the group's backend on
    that device. Gloo is registered for it in the same way.
    """
    original = ProcessGroup._register_backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        original(self, device, backend_type, backend)
        bound = self.bound_device_id
        if bound and is_strettos(backend) and torch.device(bound.type) not in self._device_types:
            original(self, bound, backend_type, backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]


def _forward_device_tensors() -> None:
    """Registers a forwarder for the GPU, where PyTorch would register the CPU's backend again."""
    original = ProcessGroup._register_backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        if is_strettos(backend):
            backend = _devices.make_forwarder(self, unwrapped(backend), device) or backend
        original(self, device, backend_type, backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]
