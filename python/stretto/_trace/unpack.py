"""Unpacks one file for the readers."""

import codecs
import fcntl
import gzip
import io
import lzma
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from .. import _core, _text

MAX_BYTES = 64 << 30
MAX_UTF16_BYTES = 256 << 20
# A guard against decompression bombs: text that unpacks to more than RATIO_CHECK_BYTES may be at
# most MAX_RATIO times as large as its file.
RATIO_CHECK_BYTES, MAX_RATIO = 128 << 20, 200
UNPACK_ERRORS = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
)


@dataclass
class File:
    name: str
    open: Callable[[], Any]
    size: int  # The size on disk; for a member of an archive, that of the whole archive.
    time: float


class _Reader:
    """Reads ranges of a stream. If the compressed data is damaged, the stream ends there."""

    def __init__(self, stream: IO[bytes], max_bytes: int) -> None:
        self._stream, self._max_bytes = stream, max_bytes
        self.is_damaged = False

    def __call__(self, offset: int, size: int) -> bytes:
        if offset > self._max_bytes:
            raise ValueError(f"it unpacks to more than {self._max_bytes >> 20} MiB, its limit")
        if offset % (16 << 20) < size and offset > 0 and sys.stderr.isatty():
            print(f"reading: {offset >> 20} MiB\x1b[K", end="\r", file=sys.stderr)
        parts = []
        try:
            self._stream.seek(offset)
            while size > 0 and (part := self._stream.read1(size)):  # type: ignore[attr-defined]
                parts.append(part)
                size -= len(part)
        except UNPACK_ERRORS:
            self.is_damaged = True
        return b"".join(parts)


def _is_locked(stream: IO[bytes]) -> bool:
    """A rank holds a lock on its record for as long as it lives."""
    try:
        fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (OSError, AttributeError) as error:
        return isinstance(error, BlockingIOError)
    return False


def add(trace: _core.Trace, file: File) -> bool:
    """Returns False if the compressed data ended early."""
    with file.open() as stream:
        running = _is_locked(stream)
        if _Reader(stream, 2)(0, 2) == b"\x1f\x8b":
            stream.seek(0)
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
        start = _Reader(stream, 8)(0, 8)
        # A record's unused slots are zeros, which pack very well.
        max_bytes = (
            MAX_BYTES if start == b"STRETTO\n" else max(RATIO_CHECK_BYTES, MAX_RATIO * file.size)
        )
        read = read_utf8 = _Reader(stream, min(max_bytes, MAX_BYTES))
        # The readers stream UTF-8, so UTF-16 is converted first.
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            whole = read(0, MAX_UTF16_BYTES + 1)
            if len(whole) > MAX_UTF16_BYTES:
                raise ValueError(f"text in UTF-16 may have {MAX_UTF16_BYTES >> 20} MiB")
            read_utf8 = _Reader(io.BytesIO(_text.decode(whole).encode()), MAX_BYTES)
        trace.add(os.fsencode(file.name), read_utf8, running)
        return not read.is_damaged
