"""Reads Criteo's click logs, however they were saved, or makes up some like them."""

import csv
import gzip
import io
import itertools
import math
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from stretto._text import encoding_of

DENSE, SPARSE = 13, 26
NAMES = ["label", *(f"i{n + 1}" for n in range(DENSE)), *(f"c{n + 1}" for n in range(SPARSE))]
_EMPTY = ("", "na", "n/a", "nan", "null", "none")


@dataclass
class Clicks:
    labels: Tensor
    dense: Tensor
    ids: Tensor  # It has a row for each sample, with -1 where a cell is empty.

    def __getitem__(self, part: slice) -> "Clicks":
        return Clicks(self.labels[part], self.dense[part], self.ids[part])

    def __len__(self) -> int:
        return len(self.labels)

    def sparse(self) -> dict[str, tuple[Tensor, Tensor]]:
        columns = zip(NAMES[-SPARSE:], self.ids.T, strict=True)
        return {name: (ids[ids >= 0], (ids >= 0).long()) for name, ids in columns}


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields line numbers and cells, from the first line wide enough to be data or a header."""
    with path.open("rb") as file:
        plain = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        text = io.TextIOWrapper(plain, encoding_of(plain.peek(4096)), "replace")
        start = list(itertools.islice(iter(lambda: text.readline(1 << 16), ""), 20))
        separator = max("\t,;|", key="".join(start).count)
        rows = csv.reader(itertools.chain(start, text), delimiter=separator, skipinitialspace=True)
        begun = False
        for cells in rows:
            cells = [cell.strip().lower() for cell in cells]
            begun = begun or sum(map(bool, cells)) > 3
            if begun and any(cells):
                yield rows.line_num, cells


def _columns(first: list[str]) -> list[int] | None:
    """Where a header puts the label and the features; None if this line is not a header."""
    if "i1" not in first and "label" not in first:
        return None
    for name in NAMES:
        if name not in first:
            raise ValueError(f"its header has no column {name.capitalize()}")
    return [first.index(name) for name in NAMES]


def _number(cell: str, line: int, name: str) -> float:
    try:
        number = 0.0 if cell in _EMPTY and name != "label" else float(cell)
    except ValueError:
        number = math.nan
    # "1.000" is refused, because it may mean a thousand.
    whole = number.is_integer() and not cell.endswith(".000")
    if not whole or (name == "label" and number not in (0, 1)):
        wanted = "0 or 1" if name == "label" else "a whole number without separators"
        raise ValueError(f"line {line} has {cell!r} as {name.capitalize()}, which must be {wanted}")
    return number


def _parse(path: Path, rows: int, most: int) -> Clicks:
    numbers, ids = array("f"), array("i")
    columns, width = None, 0
    for line, cells in _rows(path):
        if columns is None:
            width, columns = len(cells), _columns(cells)
            if columns:
                continue
            has_id = width > len(NAMES) and cells[1] in ("0", "1") and any(cells[len(NAMES) :])
            first = 1 if has_id else 0  # An extra first column holds the sample's id.
            width = first + len(NAMES)
            columns = list(range(first, width))
        if len(cells) <= max(columns) or any(cells[width:]):
            raise ValueError(f"line {line} has {len(cells)} cells, not {width}")
        cells = [cells[column] for column in columns]
        numbers.extend(map(_number, cells[:-SPARSE], itertools.repeat(line), NAMES))
        ids.extend(-1 if c in _EMPTY else zlib.crc32(c.encode()) % rows for c in cells[-SPARSE:])
        if len(ids) == most * SPARSE:
            break
    if not ids:
        raise ValueError(f"it has no line with a label, {DENSE} numbers and {SPARSE} categories")
    table = torch.frombuffer(numbers, dtype=torch.float32).view(-1, 1 + DENSE)
    hashed = torch.frombuffer(ids, dtype=torch.int32).view(-1, SPARSE)
    return Clicks(table[:, 0], table[:, 1:].clamp(min=0).log1p(), hashed)


def read(path: Path, *, rows: int, most: int) -> Clicks:
    """The first `most` samples, with categories hashed to `rows` ids."""
    try:
        return _parse(path, rows, most)
    except (OSError, EOFError, zlib.error, csv.Error, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(f"cannot read {path}: {cause}") from None


def generate(count: int, *, rows: int, seed: int = 0) -> Clicks:
    """An id's frequency falls as 1 / its rank. Clicks depend on one number and two categories."""
    random = torch.Generator().manual_seed(seed)
    ranks = (rows ** torch.rand(count, SPARSE, generator=random, dtype=torch.float64)).long()
    dense = torch.rand(count, DENSE, generator=random)
    chance = (2 * dense[:, 0] - 2 + 2 * ranks[:, :2].sin().sum(1)).sigmoid()
    return Clicks(torch.bernoulli(chance, generator=random), dense, ranks * 1_000_003 % rows)
