"""Sets the runtime up for this Python process: its folders, its main thread and its exit."""

import functools
import os
import sys
import sysconfig
import threading
from pathlib import Path
from typing import Any

import torch

# The adapter imports some of these later, on its own threads or when the process has run out of
# file descriptors. So they are all imported now.
from . import _adapter, _exceptions, _exit, _hosts, _threads  # noqa: F401


def prepare() -> Any:
    """Prepares this process if that has not been done, and returns the adapter."""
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
