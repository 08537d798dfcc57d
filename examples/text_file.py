"""Reads the text to train on, however it was saved."""

import gzip
import unicodedata
import zlib
from pathlib import Path

from stretto._text import decode

MAX_BYTES = 64 << 20  # A short run sees far less; the rest of a longer file is left unread.


def read_text(path: Path | None, min_bytes: int) -> bytes:
    """The text as UTF-8 with Unix line ends. With no path, it is that of Python's `help()`."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values()).encode()
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if packed else file).read(MAX_BYTES)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(
            f"cannot read {path}: {getattr(error, 'strerror', None) or error}"
        ) from None
    text = decode(data).replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text)
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes, so it is not text; save it as UTF-8")
    if len(data := text.encode()) < min_bytes:
        raise ValueError(
            f"{path} has {len(data)} bytes of text, but at least {min_bytes} are needed"
        )
    return data
