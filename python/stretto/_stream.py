from __future__ import annotations

from dataclasses import dataclass

from . import _core


@dataclass(frozen=True)
class Stream:
    """A named queue for the calls that a thread makes inside ``with stream:``.

    Calls on one stream run in order, streams match across ranks by name, and no stream waits for
    another. Equal names are the same stream.
    """

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a stream's name must be a string, not {self.name!r}")
        _core.check_stream_name(self.name)

    @staticmethod
    def current() -> Stream | None:
        """The calling thread's stream. Keep it in ``forward`` to use it again in ``backward``."""
        name = _core.current_stream()
        return None if name is None else Stream(name)

    def __enter__(self) -> Stream:
        _core.enter_stream(self.name)
        return self

    def __exit__(self, *exception: object) -> None:
        _core.exit_stream()
