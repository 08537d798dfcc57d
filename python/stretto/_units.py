"""Sizes and counts as text."""

_UNITS = (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10), ("B", 0))


def size_text(size: int) -> str:
    """The size in the largest unit that divides it exactly."""
    return next(f"{size >> shift} {unit}" for unit, shift in _UNITS if size % (1 << shift) == 0)


def rounded_size(size: float) -> str:
    unit, shift = next((pair for pair in _UNITS if size >= 1 << pair[1]), _UNITS[-1])
    return f"{size / (1 << shift):.4g} {unit}"


def counted(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
