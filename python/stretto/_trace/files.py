"""Finds the files of a trace, in folders and archives."""

import contextlib
import functools
import os
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from .unpack import MAX_BYTES, UNPACK_ERRORS, File, add

MAX_FILES = 100_000
_RUN = re.compile(r"(^|/)(run-\d{8}-\d{6}-[0-9a-f]{8})/")


def _members(path: Path, stack: contextlib.ExitStack, notes: list[str]) -> Iterator[File]:
    status = path.stat()
    with path.open("rb") as file:
        start = file.read(8)
    if start.startswith(b"PK\x03\x04"):
        packed = stack.enter_context(zipfile.ZipFile(path))
        for info in packed.infolist():
            if not info.is_dir():
                opener = functools.partial(packed.open, info)
                yield File(f"{path}/{info.filename}", opener, status.st_size, 0)
    elif start != b"STRETTO\n" and _is_tar(path):
        archive = stack.enter_context(tarfile.open(path))  # noqa: SIM115
        try:
            while member := archive.next():
                if member.offset_data + member.size > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES >> 30} GiB, its limit")
                if member.isfile():
                    extract = functools.partial(archive.extractfile, member)
                    yield File(f"{path}/{member.name}", extract, status.st_size, member.mtime)
        except UNPACK_ERRORS:
            notes.append(f"{path} ends early; what is there has been used.")
    else:
        yield File(str(path), functools.partial(path.open, "rb"), status.st_size, status.st_mtime)


def _is_tar(path: Path) -> bool:
    with contextlib.suppress(*UNPACK_ERRORS), tarfile.open(path) as archive:
        return archive.next() is not None
    return False


def _latest_run(files: list[File], notes: list[str]) -> list[File]:
    runs: dict[str, list[File]] = {}
    for file in files:
        if found := _RUN.search(file.name):
            runs.setdefault(found[2], []).append(file)
    if len(runs) < 2:
        return files
    # A run's name has its time to the second, and then a random id. The files' times break ties.
    latest = max(runs, key=lambda run: (run[:-8], min(file.time for file in runs[run])))
    notes.append(f"This is {latest}, the latest of {len(runs)} runs; name another's folder for it.")
    return runs[latest]


def paths_under(path: Path) -> list[Path]:
    path.stat()  # Raises if the path does not exist.
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, _, names in os.walk(path):
        found += [Path(folder, name) for name in names if Path(folder, name).is_file()]
        if len(found) > MAX_FILES:
            raise ValueError(f"{path} has more than {MAX_FILES} files")
    return sorted(found)


def load(path: Path, *, totals_only: bool = False) -> tuple[_core.Trace, list[str]]:
    """The trace, and notes on how its files were chosen."""
    trace = _core.Trace(totals_only)
    files: list[Any] = []
    notes: list[str] = []

    @contextlib.contextmanager
    def refusing(name: object) -> Iterator[None]:
        try:
            yield
        except (*UNPACK_ERRORS, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            trace.refuse(os.fsencode(str(name)), str(cause).encode(errors="replace"))

    with contextlib.ExitStack() as stack:
        paths = paths_under(path)
        if not paths:
            raise ValueError(f"{path} has no files")
        for each in paths:
            with refusing(each):
                for file in _members(each, stack, notes):
                    if len(files) == MAX_FILES:
                        raise ValueError(f"it has more than {MAX_FILES} files")
                    # macOS adds hidden files to archives.
                    if file.name == str(path) or not Path(file.name).name.startswith("."):
                        files.append(file)
        for file in _latest_run(files, notes):
            with refusing(file.name):
                if not add(trace, file):
                    notes.append(f"{file.name}: it ends early; what is there has been used.")
    return trace, notes
