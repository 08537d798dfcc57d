"""Teaches the runtime about this Python process."""

import functools
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

import torch

# The adapter uses these on threads of its own, and when there may be no descriptor to import with.
from . import _adapter, _exceptions, _exit, _hosts, _threads  # noqa: F401


def prepare() -> Any:
    """Returns the adapter."""
    _prepare_once(os.getpid())
    return _adapter.load()


def _folder(path: str | Path) -> bytes:
    return os.fsencode(Path(path).absolute()).rstrip(b"/") + b"/"


@functools.cache
def _prepare_once(pid: int) -> None:
    """`pid` makes it run again in a forked child."""
    adapter = _adapter.load()
    folders = adapter.Folders(
        torch=_folder(Path(torch.__file__).parent),
        stretto=_folder(Path(__file__).parent),
        standard_library=_folder(sysconfig.get_path("stdlib")),
        import_path=[_folder(path) for path in sys.path if isinstance(path, str) and path],
    )
    adapter.serve_python(threading.main_thread().ident, folders)
    adapter.observe_waits_for_futures(torch._C.Future)
    _exit.install(adapter)
    _exceptions.install()
