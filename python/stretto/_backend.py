"""Makes the backend of a process group."""

import functools
import os
import signal
import sys
import threading
from typing import Any

from torch.distributed import distributed_c10d as c10d

# The adapter uses _hosts during set-up, when there may be no descriptor left to import it with.
from . import _adapter, _backend_type, _exit, _flight_recorder, _hosts, _ucx  # noqa: F401
from ._groups import backend_of


def create(options: Any, asked_as: str, takes_cuda: bool) -> Any:
    adapter = load_adapter()
    # Only a group with global ranks is a part of the default group. One without is a world of its
    # own, which frameworks also make to join two jobs.
    ranks = list(options.global_ranks_in_group)
    world = backend_of(c10d._get_default_group()) if ranks else None
    others = list(c10d._world.pg_map) if ranks and world is None else []
    _flight_recorder.prepare_for_group(asked_as)
    return adapter.make_backend(
        options.store,
        options.group_rank,
        options.group_size,
        options.group_id,
        options.timeout,
        ranks,
        world,
        [backend for backend in map(backend_of, others) if backend is not None],
        adapter.Traits(asked_as, _ucx.bundled_library(), takes_cuda=takes_cuda),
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
    _backend_type.install()
    # torch.compile must find the operator registered, and the function loaded.
    sys.modules["stretto"].all_reduce  # noqa: B018
