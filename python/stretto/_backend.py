"""Makes the backend of a process group."""

import functools
import os
import signal
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d as c10d

from . import _adapter, _backend_type, _flight_recorder, _process, _recovery, _survive, _ucx
from ._groups import backend_of


def create(options: Any, asked_as: str, takes_cuda: bool) -> Any:
    adapter = load_adapter()
    # A program that makes a new group has recovered, so its earlier exception is forgotten.
    adapter.note_exception("")
    _flight_recorder.prepare_for_group(asked_as)
    if (shrunk := _recovery.shrunk_backends.get(options.group_id)) is not None:
        return shrunk
    is_world = not dist.is_initialized()
    awaits_reconfigure = getattr(options, "enable_reconfigure", False)
    # Only a group with global ranks is a part of the default group. One without is a world of its
    # own, which frameworks also make to join two jobs.
    ranks = list(options.global_ranks_in_group)
    world = backend_of(c10d._get_default_group()) if ranks else None
    others = list(c10d._world.pg_map) if ranks and world is None else []
    folder = _survive.folder_for_world(options.group_rank, options.group_size) if is_world else ""
    return adapter.make_backend(
        options.store,
        rank=options.group_rank,
        size=options.group_size,
        name=options.group_id,
        timeout=options.timeout,
        global_ranks=ranks,
        world=world,
        others=[backend for backend in map(backend_of, others) if backend is not None],
        traits=adapter.Traits(asked_as, _ucx.bundled_library(), takes_cuda=takes_cuda),
        awaits_reconfigure=awaits_reconfigure,
        statuses_folder=folder,
    )


def host_backend(group: dist.ProcessGroup, name: str) -> Any:
    """The group's backend for the CPU if that is Stretto's, or else a new one for the same ranks.

    Making a new one is collective, and `name` must be one that the group has not used before.
    """
    adapter = load_adapter()
    if (backend := backend_of(group)) is not None:
        return backend
    store = PrefixStore(name, c10d._get_process_group_store(group))
    ranks = dist.get_process_group_ranks(group)
    theirs: Any = group._get_backend(group._device_types[0])
    timeout = getattr(getattr(theirs, "options", None), "_timeout", timedelta(minutes=30))
    traits = adapter.Traits(asked_as="stretto", bundled_ucx=_ucx.bundled_library())
    return adapter.make_backend(
        store,
        rank=group.rank(),
        size=group.size(),
        name=name,
        timeout=timeout,
        global_ranks=ranks,
        traits=traits,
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
    _recovery.install()
    # This triggers the lazy import, since torch.compile must find the operator registered, and the
    # function loaded.
    sys.modules["stretto"].all_reduce  # noqa: B018
