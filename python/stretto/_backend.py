"""Makes the backend of a process group."""

import functools
import os
import signal
import sys
import threading
from typing import Any

import torch
from torch.distributed import distributed_c10d as c10d

# The adapter uses _hosts during set-up, when there may be no descriptor left to import it with.
from . import _adapter, _backend_type, _exit, _hosts, _releases, _ucx  # noqa: F401
from ._groups import backend_of


def create(options: Any, asked_as: str, takes_cuda: bool) -> Any:
    adapter = load_adapter()
    # Only a group with global ranks is a part of the default group. One without is a world of its
    # own, which frameworks also make to join two jobs.
    ranks = list(options.global_ranks_in_group)
    world = backend_of(c10d._get_default_group()) if ranks else None
    others = list(c10d._world.pg_map) if ranks and world is None else []
    traits = adapter.Traits(
        asked_as=asked_as,
        bundled_ucx=_ucx.bundled_library(),
        takes_cuda=takes_cuda,
        has_flight_recorder=_attach_recorder(asked_as),
    )
    return adapter.make_backend(
        options.store,
        options.group_rank,
        options.group_size,
        options.group_id,
        options.timeout,
        ranks,
        world,
        [backend for backend in map(backend_of, others) if backend is not None],
        traits,
    )


def _attach_recorder(name: str) -> bool:
    """Has PyTorch attach its flight recorder to the new group, and tells whether it will.

    Its hook costs 30 us a call and holds on to tensors, so it is left to those who ask for it.
    """
    is_wanted = os.environ.get("TORCH_FR_BUFFER_SIZE", "") not in ("", "0")
    if _releases.SELF_RECORDING_BACKENDS is None:
        if is_wanted:
            _say_that_nothing_is_recorded()
        return False
    if is_wanted:
        _releases.SELF_RECORDING_BACKENDS.discard(name)
    else:
        _releases.SELF_RECORDING_BACKENDS.add(name)
    return is_wanted


@functools.cache
def _say_that_nothing_is_recorded() -> None:
    print(
        f"stretto: TORCH_FR_BUFFER_SIZE is set, but the flight recorder of PyTorch "
        f"{torch.__version__} cannot see Stretto's calls; STRETTO_TRACE records them",
        file=sys.stderr,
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
