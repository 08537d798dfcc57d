"""Finds the UCX that the extra `stretto[ucx]` brings, and says which engine a rank would use."""

import functools
import importlib.util
from pathlib import Path

from . import _core


@functools.cache
def bundled_library() -> str:
    """The path of its library, or "" if it is not installed."""
    package = importlib.util.find_spec("libucx")
    if package is None or package.origin is None:
        return ""
    return str(Path(package.origin).parent / "lib/libucp.so.0")


def choose_engine() -> tuple[str | None, str]:
    """The engine between hosts, if all ranks were like this one, and the reason."""
    asked_for = _core.network_choice()
    if asked_for == "gloo":
        return "gloo", "STRETTO_NETWORK=gloo"
    try:
        found = _core.describe_ucx(bundled_library())
    except RuntimeError as error:
        missing = f"UCX cannot be used, because {error}; `pip install 'stretto[ucx]'` brings it"
        return (None, f"STRETTO_NETWORK=ucx, but {missing}") if asked_for else ("gloo", missing)
    if asked_for:
        return "ucx", f"STRETTO_NETWORK=ucx, with {found}"
    return "ucx", f"{found} is installed; Gloo is used if any rank lacks UCX"
