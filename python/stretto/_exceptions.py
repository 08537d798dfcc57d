"""Tells the runtime about an exception that ends the program, so that its peers can quote it."""

import contextlib
import functools
import multiprocessing
import sys
import threading
import traceback
from pathlib import Path
from typing import Any, NoReturn

import torch

from . import _adapter

_MAX_CHARACTERS = 200
_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (torch.__file__, __file__))


def _describe(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error, lookup_lines=False)
    # str() of the summary is the message, also of an exception whose own str() raises.
    message = str(summary).strip().partition("\n")[0]
    if len(message) > _MAX_CHARACTERS:
        message = f"{message[:_MAX_CHARACTERS]}..."
    text = f"{type(error).__name__}: {message}" if message else type(error).__name__
    for frame in reversed(summary.stack):
        if not frame.filename.startswith(_LIBRARIES):
            return f"{text}, at {Path(frame.filename).name}:{frame.lineno} in {frame.name}"
    return text


def note(error: BaseException | None, suffix: str = "") -> None:
    if error is not None and not isinstance(error, SystemExit | GeneratorExit):
        _adapter.load().note_exception((_describe(error) + suffix).encode(errors="replace"))


def note_the_one_being_handled() -> None:
    """For a rank that leaves while it unwinds, as when a `finally` destroys the groups."""
    note(sys.exception())


def note_the_uncaught_one() -> bool:
    """Returns whether there is one."""
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    note(error)
    return error is not None


def _note_those_of_threads() -> None:
    report = threading.excepthook

    def note_and_report(arguments: threading.ExceptHookArgs) -> None:
        name = "" if arguments.thread is None else arguments.thread.name
        note(arguments.exc_value, f', on thread "{name}"')
        report(arguments)

    threading.excepthook = note_and_report


def _note_those_that_lead_to_exit() -> None:
    """Launchers such as `mp.spawn` catch the exception, and then call `sys.exit(1)`."""
    exit_python = sys.exit

    @functools.wraps(exit_python)
    def note_and_exit(status: Any = None, /) -> NoReturn:
        if status:
            note_the_one_being_handled()
        exit_python(status)

    sys.exit = note_and_exit


def _note_those_of_workers() -> None:
    """`multiprocessing` catches a worker's exception, and prints it."""
    print_exception = traceback.print_exc

    @functools.wraps(print_exception)
    def note_and_print(*arguments: Any, **keywords: Any) -> None:
        if sys._getframe(1).f_globals.get("__name__") == "multiprocessing.process":
            note_the_one_being_handled()
        print_exception(*arguments, **keywords)

    traceback.print_exc = note_and_print


def install() -> None:
    _note_those_of_threads()
    _note_those_that_lead_to_exit()
    if multiprocessing.parent_process() is not None:
        _note_those_of_workers()
    # This runs before Python waits for the other threads, which may never end.
    with contextlib.suppress(RuntimeError):  # It has begun to wait already.
        threading._register_atexit(note_the_uncaught_one)  # type: ignore[attr-defined]
