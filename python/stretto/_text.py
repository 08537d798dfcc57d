"""Turns the bytes of a user's file into text."""

# With every encoding as a candidate, a short Western text is often taken for another script. UTF-16
# and UTF-32 need their byte-order mark, because the byte order of digits cannot be guessed.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252")


def encoding_of(data: bytes) -> str:
    """The codec for a file that starts with `data`."""
    import chardet  # Most commands read no text, and start faster without it.

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    if found["encoding"] == "ascii":
        return "utf-8"  # The rest of the file may have other characters.
    # chardet names no encoding for data that is not Unicode and has many control characters.
    return found["encoding"] or "cp1252"


def decode(data: bytes) -> str:
    """The text, without any byte-order mark. Bytes that make no character become U+FFFD."""
    return data.decode(encoding_of(data), errors="replace")
