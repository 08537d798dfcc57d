"""Reads a flight recorder's pickle as plain data."""

import io
import json
import pickle
from typing import Any, NoReturn

MAX_BYTES = 256 << 20
# A pickle can refer to one value many times, so a small one may stand for a vast document.
_MAX_GROWTH = 64


class _PlainUnpickler(pickle._Unpickler):
    """Builds on the unpickler written in Python, because the one in C allocates as much memory
    as any index in the file asks for."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only plain data is read")

    def get_extension(self, code: int) -> NoReturn:
        self.find_class("extension", str(code))


def _unpickle(data: bytes) -> tuple[Any, bool]:
    """Returns the dump, and whether it is whole. A truncated dump keeps its complete entries."""
    unpickler: Any = _PlainUnpickler(stream := io.BytesIO(data))
    try:
        return unpickler.load(), True
    except Exception as error:
        if stream.tell() < len(data) or "plain data" in str(error):
            raise ValueError(f"this pickle cannot be read: {error}") from None
    # The unpickler's stacks hold what it had read: the dump's keys and values in turn, and then the
    # entries that it had not yet appended to their list.
    stacks: list[list[Any]] = [*unpickler.metastack[1:], unpickler.stack]
    top, *rest = stacks
    dump = {key: value for key, value in zip(top[::2], top[1::2], strict=False) if type(key) is str}
    if isinstance(dump.get("entries"), list) and rest and top[-2] == "entries":
        dump["entries"] = dump.pop("entries") + rest[0]
    return dump, False


def to_json(data: bytes) -> str:
    """A truncated pickle gives JSON without its last brace, so that the reader notes the loss."""
    dump, whole = _unpickle(data)
    if isinstance(dump, dict) and isinstance(dump.get("entries"), list):
        for entry in dump["entries"]:
            if isinstance(entry, dict):
                entry.pop("frames", None)
    text = io.StringIO()
    try:
        for part in json.JSONEncoder(skipkeys=True, default=lambda _: None).iterencode(dump):
            text.write(part)
            if text.tell() > _MAX_GROWTH * len(data):
                raise ValueError(f"it stands for more than {_MAX_GROWTH} times its size")
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return text.getvalue() if whole else text.getvalue()[:-1]
