"""Finds the shared memory of a running job, through which the doctor reaches it."""

import contextlib
from pathlib import Path

from .._parser import WrongCallError

_PROCESSES = Path("/proc")


def _with_descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for status in _PROCESSES.glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # The process has just ended.
            parent = int(status.read_bytes().rpartition(b") ")[2].split()[1])
            children.setdefault(parent, []).append(int(status.parent.name))
    family = [pid]
    for member in family:
        family += children.pop(member, [])
    return family


def _arenas_of(pid: int) -> dict[int, str]:
    """The paths of the process's own arena and of its peers', by their inodes."""
    arenas = {}
    for descriptor in (_PROCESSES / str(pid) / "fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            if str(descriptor.readlink()).startswith("/memfd:stretto "):
                arenas[descriptor.stat().st_ino] = str(descriptor)
    return arenas


def find_arenas(pid: int) -> list[str]:
    """`pid` is a rank, or a launcher that ranks descend from."""
    try:
        arenas = _arenas_of(pid)
    except FileNotFoundError:
        raise WrongCallError(f"there is no process {pid}") from None
    except PermissionError:
        raise RuntimeError(f"process {pid} belongs to another user") from None
    if not arenas:
        for descendant in _with_descendants(pid):
            with contextlib.suppress(OSError):
                arenas |= _arenas_of(descendant)
    if not arenas:
        raise RuntimeError(
            f"neither process {pid} nor any of its children has a Stretto group; "
            "a job on another backend must be started with STRETTO_WATCH=1"
        )
    return list(arenas.values())
