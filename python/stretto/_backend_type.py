"""PyTorch has no backend type for Stretto, which borrows UCC's. These patches make up for that."""

import functools
from typing import Any

import torch
from torch.distributed import ProcessGroup

from . import _releases
from ._groups import backend_of, is_strettos, unwrapped

_UCC = ProcessGroup.BackendType.UCC


@functools.cache
def install() -> None:
    _report_as_gloo()
    _keep_backends_apart()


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
    """A group keeps one backend of each type, and would silently drop the second of the type UCC,
    as in "cpu:gloo,cuda:stretto" or "cpu:stretto,cuda:ucc". So that one becomes CUSTOM."""
    original = ProcessGroup._register_backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        if is_strettos(backend) and not _releases.HAS_BACKEND_REGISTRY:
            # These releases file every plugin under CUSTOM, and guess the group's default type.
            backend_type = _UCC
            if self.name() in ("custom", "undefined", "gloo"):
                self._set_default_backend(_UCC)
        if backend is not None and backend_type == _UCC:
            others = map(self._get_backend, self._device_types)
            if any(other is not backend and _wants_type_ucc(other) for other in others):
                backend_type = ProcessGroup.BackendType.CUSTOM
        original(self, device, backend_type, backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]
