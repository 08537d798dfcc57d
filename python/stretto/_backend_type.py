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
    _adjust_registration()
    _releases.never_split_other_backends_from_ours()


def _report_as_gloo() -> None:
    """ShardedTensor asks for an accelerator unless this private method answers "gloo"."""
    original = ProcessGroup._get_backend_name

    def _get_backend_name(self: ProcessGroup) -> str:
        name = original(self)
        return "gloo" if name == "ucc" and backend_of(self) is not None else name

    ProcessGroup._get_backend_name = _get_backend_name  # type: ignore[method-assign]


def _adjust_registration() -> None:
    original = ProcessGroup._register_backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        if is_strettos(backend):
            # For a GPU, PyTorch would register the CPU's backend again.
            backend = _devices.make_forwarder(self, unwrapped(backend), device) or backend
        original(self, device, _choose_type(self, backend_type, backend), backend)
        # A new group inherits the world's `device_id`, and PyTorch then asks for the group's
        # backend on that device. So Stretto serves it, as Gloo does, unless another backend does.
        bound = self.bound_device_id
        if bound and is_strettos(backend) and torch.device(bound.type) not in self._device_types:
            original(self, bound, _choose_type(self, backend_type, backend), backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]


def _choose_type(group: ProcessGroup, backend_type: Any, backend: Any) -> Any:
    """The type to register a backend under. It is CUSTOM for a group's second of the type UCC.

    A group keeps one backend of each type, and would silently drop the second, as in
    "cpu:gloo,cuda:stretto" or "cpu:stretto,cuda:ucc". On older releases of PyTorch this also sets
    the group's default backend; see `type_of_plugin`.
    """
    if is_strettos(backend):
        backend_type = _releases.type_of_plugin(group, backend_type, _UCC)
    if backend is not None and backend_type == _UCC:
        others = map(group._get_backend, group._device_types)
        if any(other is not backend and _wants_type_ucc(other) for other in others):
            return ProcessGroup.BackendType.CUSTOM
    return backend_type


def _wants_type_ucc(backend: Any) -> bool:
    return is_strettos(backend) or type(unwrapped(backend)).__name__ == "ProcessGroupUCC"
