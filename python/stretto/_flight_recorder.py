"""Decides which of Stretto's groups get PyTorch's flight recorder, and tells their backends."""

import functools
import os
import sys
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import _releases
from ._groups import is_strettos, unwrapped


def prepare_for_group(backend_name: str) -> None:
    """Keeps PyTorch's flight recorder off the new group, unless TORCH_FR_BUFFER_SIZE is set.

    The recorder's hook costs 30 us a call and holds on to tensors. PyTorch attaches it nevertheless
    if the group also has a backend such as NCCL.
    """
    is_wanted = os.environ.get("TORCH_FR_BUFFER_SIZE", "") not in ("", "0")
    if _releases.SELF_RECORDING_BACKENDS is None:
        if is_wanted:
            _say_that_nothing_is_recorded()
        return
    _watch_attachments()
    if is_wanted:
        _releases.SELF_RECORDING_BACKENDS.discard(backend_name)
    else:
        _releases.SELF_RECORDING_BACKENDS.add(backend_name)


@functools.cache
def _watch_attachments() -> None:
    original = c10d._maybe_attach_flight_recorder

    def attach(group: ProcessGroup, *arguments: Any, **keywords: Any) -> None:
        original(group, *arguments, **keywords)
        if group not in c10d._world.pg_flight_recorder_hooks:
            return
        for backend in filter(is_strettos, map(group._get_backend, group._device_types)):
            unwrapped(backend).note_flight_recorder()

    c10d._maybe_attach_flight_recorder = attach  # type: ignore[assignment]


@functools.cache
def _say_that_nothing_is_recorded() -> None:
    print(
        f"stretto: TORCH_FR_BUFFER_SIZE is set, but the flight recorder of PyTorch "
        f"{torch.__version__} cannot see Stretto's calls; STRETTO_TRACE records them",
        file=sys.stderr,
    )
