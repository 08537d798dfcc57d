"""Finds the lines of the tests' own code, which messages must name."""

import inspect
import re
from pathlib import Path


def line_of(function, text):
    """A pattern for `file.py:88` of the first line of the function that has `text`."""
    lines, first = inspect.getsourcelines(function)
    number = first + next(i for i, line in enumerate(lines) if text in line)
    return rf"\S*{re.escape(Path(inspect.getfile(function)).name)}:{number}\b"


def check(message, *patterns):
    for pattern in patterns:
        assert re.search(pattern, str(message)), f"{pattern!r} is not in:\n{message}"
