"""Makes the backend of a process group, and ties its life to the interpreter's."""

import atexit
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import _adapter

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
        takes_cuda,
        asked_as,
    )


def load_adapter() -> Any:
    adapter = _adapter.load()
    _prepare_process(os.getpid())
    return adapter


@functools.cache
def _prepare_process(pid: int) -> None:
    adapter = _adapter.load()
    ctrl_c_raises = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    adapter.serve_python(threading.main_thread().ident, ctrl_c_raises)
    atexit.register(id, _Farewell(pid))
    if multiprocessing.parent_process() is not None:
        # A forked worker ends with os._exit, which would look like a crash.
        multiprocessing.util.Finalize(
            None, lambda: adapter.expect_end(_is_success(sys.exception())), exitpriority=0
        )
    _report_as_gloo()
    # torch.compile must find the operator registered, and the function loaded.
    sys.modules["stretto"].all_reduce  # noqa: B018


def _is_success(exception: BaseException | None) -> bool:
    return exception is None or (isinstance(exception, SystemExit) and not exception.code)


class _Farewell:
    """Leaves all groups once every exit handler has run: any of them may still communicate.

    atexit drops the handlers' arguments after calling the last, while Python is still whole.
    """

    def __init__(self, pid: int) -> None:
        self._pid = pid

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
            _adapter.load().leave(not crashed)


@functools.cache
def _report_as_gloo() -> None:
    """ShardedTensor asks for an accelerator unless this private method answers "gloo"."""
    original = ProcessGroup._get_backend_name

    def _get_backend_name(self: ProcessGroup) -> str:
        name = original(self)
        return "gloo" if name == "ucc" and type(self._get_backend(_CPU)) is ours else name

    ours = _adapter.load().Backend
    ProcessGroup._get_backend_name = _get_backend_name  # type: ignore[method-assign]
