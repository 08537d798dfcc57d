"""Tells the runtime when this process ends, and with which status."""

import atexit
import functools
import multiprocessing
import multiprocessing.util
import os
from typing import Any, NoReturn

from . import _adapter, _exceptions


class _AfterExitHandlers:
    """Closes all groups once every exit handler has run, since any of them may still communicate.

    atexit drops its handlers' arguments after it has called the last one, while the interpreter
    is still whole. The exit status is not known then, so the runtime gets it from C's exit().
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter, self._pid = adapter, os.getpid()

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self._adapter.begin_exit(_exceptions.note_the_uncaught_one())


def _report_status_of_worker(adapter: Any) -> None:
    """A forked multiprocessing worker ends with os._exit, which would look like a kill.

    This runs when the worker's function has returned or raised, so no other call is affected.
    """
    exit_at_once = os._exit

    def report_and_exit(status: int) -> NoReturn:
        status = adapter.status_for_hard_exit(status)
        adapter.finish_exit(status)
        exit_at_once(status)

    os._exit = report_and_exit


@functools.cache
def hook_hard_exit() -> None:
    """Makes `os._exit(0)` stop the watcher first, or the rank would look killed to its peers."""
    exit_at_once = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        if status == 0:
            _adapter.load().stop_watching()
            status = _adapter.load().status_for_hard_exit(status)
        exit_at_once(status)

    os._exit = finish_and_exit


def install(adapter: Any) -> None:
    # The handler itself does nothing; what counts is the moment when its argument is dropped.
    atexit.register(lambda _: None, _AfterExitHandlers(adapter))
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _report_status_of_worker, (adapter,), exitpriority=0)
