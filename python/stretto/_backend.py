"""Makes the backend of a process group."""

import functools
import os
import signal
import sys
from typing import Any

from torch.distributed import distributed_c10d as c10d

from . import _adapter, _backend_type, _flight_recorder, _process, _ucx
from ._groups import backend_of


def create(options: Any, asked_as: str, takes_cuda: bool) -> Any:
    adapter = load_adapter()
    # Only a group with global ranks is a part of the default group. One without is a world of its
    # own, which frameworks also make to join two jobs.
    ranks = list(options.global_ranks_in_group)
    world = backend_of(c10d._get_default_group()) if ranks else None
    others = list(c10d._world.pg_map) if ranks and world is None else []
    adapter.note_exception("")  # A program that makes a group has got over any exception.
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
    adapter = _process.prepare()
    _prepare_for_own_groups(os.getpid())
    return adapter


@functools.cache
def _prepare_for_own_groups(pid: int) -> None:
    """Runs once in each process: `pid` makes it run again in a forked child."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _adapter.load().watch_sigint()
    _backend_type.install()
    # torch.compile must find the operator registered, and the function loaded.
    sys.modules["stretto"].all_reduce  # noqa: B018
