"""Shared-memory collectives for distributed PyTorch: ``init_process_group("stretto")``."""

# Every `import torch` loads this file, and the command line must start without PyTorch, so the
# public names are imported on first use.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._stream import Stream
    from ._tensors import all_reduce, empty
del TYPE_CHECKING

__all__ = ["Stream", "all_reduce", "empty"]

_HOMES = {"Stream": "_stream", "all_reduce": "_tensors", "empty": "_tensors"}


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__version__":
        return import_module("._core", __name__).version
    if name not in _HOMES:
        raise AttributeError(f"module 'stretto' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
