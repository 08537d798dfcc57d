"""Finds the files of a trace, in folders and archives, and unpacks them for the readers."""

import codecs
import contextlib
import fcntl
import functools
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from .. import _core
from . import pickles

MOST_FILES = 100_000
MOST_BYTES = 64 << 30
# Beyond this size, text that is packed more tightly than any trace is refused.
SUSPECT_BYTES, MOST_RATIO = 128 << 20, 200
_RUN = re.compile(r"(^|/)(run-\d{8}-\d{6}-[0-9a-f]{8})/")
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)


@dataclass
class File:
    name: str
    open: Callable[[], Any]
    size: int  # On disk; for a member of an archive, the archive's.
    time: float


class _Reader:
    """Gives what precedes any damage to the packing, and then ends."""

    def __init__(self, stream: IO[bytes], most: int) -> None:
        self._stream, self._most = stream, most

    def __call__(self, offset: int, size: int) -> bytes:
        if offset > self._most:
            raise ValueError(f"it unpacks to more than {self._most >> 20} MiB, its limit")
        if offset % (16 << 20) < size and offset > 0 and sys.stderr.isatty():
            print(f"reading: {offset >> 20} MiB\x1b[K", end="\r", file=sys.stderr)
        parts = []
        with contextlib.suppress(*_DAMAGE):
            self._stream.seek(offset)
            while size > 0 and (part := self._stream.read1(size)):  # type: ignore[attr-defined]
                parts.append(part)
                size -= len(part)
        return b"".join(parts)


def _is_locked(stream: IO[bytes]) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (OSError, AttributeError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _add(trace: _core.Trace, file: File) -> None:
    with file.open() as stream:
        running = _is_locked(stream)
        if _Reader(stream, 2)(0, 2) == b"\x1f\x8b":
            stream.seek(0)
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        start = _Reader(stream, 8)(0, 8)
        # A record's unused slots are zeros, which pack very well.
        most = MOST_BYTES if start == b"STRETTO\n" else max(SUSPECT_BYTES, MOST_RATIO * file.size)
        read = _Reader(stream, min(most, MOST_BYTES))
        if start.startswith((b"\x80", codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            whole = read(0, pickles.MOST_BYTES + 1)
            if len(whole) > pickles.MOST_BYTES:
                raise ValueError(f"a pickle or UTF-16 text may have {pickles.MOST_BYTES >> 20} MiB")
            text = pickles.to_json(whole) if start[0] == 0x80 else whole.decode("utf-16", "replace")
            read = _Reader(io.BytesIO(text.encode()), MOST_BYTES)
        trace.add(os.fsencode(file.name), read, running)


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
                if member.offset_data + member.size > MOST_BYTES:
                    raise ValueError(f"it unpacks to more than {MOST_BYTES >> 30} GiB, its limit")
                if member.isfile():
                    extract = functools.partial(archive.extractfile, member)
                    yield File(f"{path}/{member.name}", extract, status.st_size, member.mtime)
        except _DAMAGE:
            notes.append(f"{path} ends early; what is there has been used.")
    else:
        yield File(str(path), functools.partial(path.open, "rb"), status.st_size, status.st_mtime)


def _is_tar(path: Path) -> bool:
    with contextlib.suppress(*_DAMAGE), tarfile.open(path) as archive:
        return archive.next() is not None
    return False


def _latest_run(files: list[File], notes: list[str]) -> list[File]:
    runs: dict[str, list[File]] = {}
    for file in files:
        if found := _RUN.search(file.name):
            runs.setdefault(found[2], []).append(file)
    if len(runs) < 2:
        return files
    latest = max(runs, key=lambda run: (run[:-8], min(file.time for file in runs[run])))
    notes.append(f"This is {latest}, the latest of {len(runs)} runs; name another's folder for it.")
    return runs[latest]


def paths_under(path: Path) -> list[Path]:
    path.stat()
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, _, names in os.walk(path):
        found += [Path(folder, name) for name in names if Path(folder, name).is_file()]
        if len(found) > MOST_FILES:
            raise ValueError(f"{path} has more than {MOST_FILES} files")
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
        except (*_DAMAGE, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            trace.refuse(os.fsencode(str(name)), str(cause).encode(errors="replace"))

    with contextlib.ExitStack() as stack:
        paths = paths_under(path)
        if not paths:
            raise ValueError(f"{path} has no files")
        for each in paths:
            with refusing(each):
                for file in _members(each, stack, notes):
                    if len(files) == MOST_FILES:
                        raise ValueError(f"it has more than {MOST_FILES} files")
                    if not Path(file.name).name.startswith("."):  # As macOS adds them.
                        files.append(file)
        for file in _latest_run(files, notes):
            with refusing(file.name):
                _add(trace, file)
    return trace, notes
