"""The public `Schedule` class. It needs no PyTorch."""

from __future__ import annotations

import importlib.metadata
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

from .. import _core, _text

# The times of the forward (F), the input gradient (I), the weight gradient (W) and optionally a
# transfer (C). They are given once for all stages, or once for each.
Costs = Sequence[float] | Sequence[Sequence[float]]
UNIT_COSTS = (1.0, 1.0, 1.0)

_MAX_FILE_BYTES = 128 << 20
# These are no part of any cell: a byte-order mark, a zero-width space, a no-break space, the
# end-of-file mark of DOS, and the zero bytes of UTF-16 that was saved without a byte-order mark.
_INVISIBLE = re.compile("[\ufeff\u200b\xa0\x1a\0]")


def native_costs(costs: Costs, weight_memory: float) -> _core.Costs:
    nested = len(costs) > 0 and hasattr(costs[0], "__len__")
    rows: Sequence[Any] = costs if nested else [costs]
    for row in rows:
        if isinstance(row, str) or len(row) not in (3, 4):
            raise ValueError(f"costs are F, I, W and optionally C, not {row!r}")
    stages = [[float(time) for time in row] for row in rows]
    for times in stages:
        if len(times) == 3:
            times.append(0.0)  # Without a C, transfers take no time.
    return _core.Costs(stages, weight_memory)


def _parse(csv: str) -> _core.Schedule:
    return _core.read_schedule(_INVISIBLE.sub("", csv).encode())


def read_file(file: BinaryIO, name: str) -> _core.Schedule:
    try:
        data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        if data.startswith(b"PK\x03\x04"):
            raise ValueError("it is a workbook or a zip file; save it as CSV")
        return _parse(_text.decode(data))
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _has_waits(pytorch: str | None) -> bool:
    try:
        version = pytorch or importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return True
    if (match := re.match(r"(\d+)\.(\d+)", version)) is None:
        raise ValueError(f"{version!r} is not a version of PyTorch such as 2.14")
    return (int(match[1]), int(match[2])) >= (2, 15)


class Schedule:
    """What each rank does, in order. Every schedule is complete and free of deadlock."""

    def __init__(self, csv: str) -> None:
        """From the text of one of PyTorch's schedule files."""
        self._native = _parse(csv)

    @classmethod
    def _of(cls, native: _core.Schedule) -> Schedule:
        schedule = cls.__new__(cls)
        schedule._native = native
        return schedule

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Schedule:
        with Path(path).open("rb") as file:
            return cls._of(read_file(file, os.fspath(path)))

    @classmethod
    def build(
        cls,
        kind: str,
        *,
        ranks: int,
        microbatches: int,
        stages_per_rank: int | None = None,
        costs: Costs = UNIT_COSTS,
        memory: float | None = None,
        weight_memory: float = _core.WEIGHT_MEMORY,
    ) -> Schedule:
        """As `stretto schedule build` does."""
        native = native_costs(costs, weight_memory)
        size = ranks, microbatches, stages_per_rank
        return cls._of(_core.build_schedule(kind, *size, native, memory, step_barrier=False))

    def csv(self, *, transfers: bool = False, pytorch: str | None = None) -> str:
        """In PyTorch's format "compute_only", or with `transfers` in its "compute_comms".

        The second depends on the version of `pytorch`; the default is the installed one.
        """
        return self._native.csv(transfers, transfers and _has_waits(pytorch))

    def simulate(
        self, *, costs: Costs = UNIT_COSTS, weight_memory: float = _core.WEIGHT_MEMORY
    ) -> dict[str, Any]:
        """The figures that `stretto schedule check --json` prints."""
        return self._native.simulate(native_costs(costs, weight_memory))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.csv() == other.csv()

    def __hash__(self) -> int:
        return hash(self.csv())

    def __reduce__(self) -> tuple[type[Schedule], tuple[str]]:
        return Schedule, (self.csv(),)

    def __repr__(self) -> str:
        of = self._native
        return f"<Schedule: {of.ranks} ranks, {of.stages} stages, {of.microbatches} microbatches>"
