"""Reads the text to train on, however it was saved."""

import codecs
import gzip
import unicodedata
import zlib
from pathlib import Path

MAX_BYTES = 64 << 20  # A short run sees far less; the rest of a longer file is left unread.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def marked_encoding(data: bytes) -> str | None:
    return next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), None)


def _decode(data: bytes, whole: bool) -> str:
    marked = marked_encoding(data)
    try:
        return codecs.getincrementaldecoder(marked or "utf-8-sig")().decode(data, whole)
    except UnicodeDecodeError:
        return data.decode(marked or "cp1252", errors="replace")


def read_text(path: Path | None, min_bytes: int) -> bytes:
    """As UTF-8 with Unix line ends. With no path, it is the text of Python's own `help()`."""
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
    text = _decode(data, whole=len(data) < MAX_BYTES).replace("\r\n", "\n").replace("\r", "\n")
    text = unicodedata.normalize("NFC", text)
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes, so it is not text; save it as UTF-8")
    if len(data := text.encode()) < min_bytes:
        raise ValueError(
            f"{path} has {len(data)} bytes of text, but at least {min_bytes} are needed"
        )
    return data
