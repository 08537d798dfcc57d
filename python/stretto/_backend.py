"""Makes the backend of a process group."""

import functools
import os
import signal
import sys
import threading
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

# The adapter uses _hosts during set-up, when there may be no descriptor left to import it with.
from . import _adapter, _exit, _hosts, _ucx  # noqa: F401

_CPU = torch.device("cpu")


def backend_of(group: ProcessGroup) -> Any | None:
    """The Stretto backend that serves the group's CPU tensors."""
    if _CPU not in group._device_types:
        return None
    backend = group._get_backend(_CPU)
    backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
    return backend if isinstance(backend, _adapter.load().Backend) else None


def create(options: Any, asked_as: str, takes_cuda: bool) -> Any:
    adapter = load_adapter()
    ranks = list(options.global_ranks_in_group)
    world = backend_of(c10d._get_default_group()) if ranks else None
    if world is not None:
        others = [world]
    else:
        others = [b for b in map(backend_of, list(c10d._world.pg_map)) if b is not None and ranks]
    return adapter.make_backend(
        options.store,
        options.group_rank,
        options.group_size,
        options.group_id,
        options.timeout,
        ranks,
        others,
        _ucx.bundled_library(),
        takes_cuda,
        asked_as,
    )


def load_adapter() -> Any:
    adapter = _adapter.load()
    _prepare_process(os.getpid())
    return adapter


@functools.cache
def _prepare_process(pid: int) -> None:
    """Runs once in each process: `pid` makes it run again in a forked child."""
    adapter = _adapter.load()
    ctrl_c_raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    adapter.serve_python(threading.main_thread().ident, ctrl_c_raises)
    _exit.install(adapter)
    _report_as_gloo()
    if torch.__version__ < "2.14":
        _register_as_ucc()
    # torch.compile must find the operator registered, and the function loaded.
    sys.modules["stretto"].all_reduce  # noqa: B018


@functools.cache
def _report_as_gloo() -> None:
    """ShardedTensor asks for an accelerator unless this private method answers "gloo"."""
    original = ProcessGroup._get_backend_name

    def _get_backend_name(self: ProcessGroup) -> str:
        name = original(self)
        return "gloo" if name == "ucc" and type(self._get_backend(_CPU)) is ours else name

    ours = _adapter.load().Backend
    ProcessGroup._get_backend_name = _get_backend_name  # type: ignore[method-assign]


@functools.cache
def _register_as_ucc() -> None:
    """PyTorch 2.11 files every plugin under the type CUSTOM, whatever type it has asked for. The
    group then fails to find its default backend."""
    original = ProcessGroup._register_backend
    ours = _adapter.load().Backend

    def _register_backend(
        self: ProcessGroup, device: torch.device, backend_type: Any, backend: Any = None
    ) -> None:
        if type(backend) is ours:
            backend_type = ProcessGroup.BackendType.UCC
            if self.name() == "custom":
                self._set_default_backend(backend_type)
        original(self, device, backend_type, backend)

    ProcessGroup._register_backend = _register_backend  # type: ignore[method-assign]
