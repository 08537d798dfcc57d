"""Lets a package import each of its public names on first use."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def exports(
    package: dict[str, Any], **homes: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Returns the package's `__getattr__` and `__dir__`.

    `homes` maps each name to the submodule that defines it. A name that maps to itself is that
    submodule.
    """

    def get(name: str) -> Any:
        from importlib import import_module

        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        home = import_module(f".{homes[name]}", package["__name__"])
        package[name] = home if homes[name] == name else getattr(home, name)
        return package[name]

    return get, lambda: sorted({*package, *package["__all__"]})
