"""Shared-memory collectives for distributed PyTorch: ``init_process_group("stretto")``."""

# Every `import torch` loads this file, and the command line must start without PyTorch, so the
# public names are imported on first use.
from ._lazy import exports as _exports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import embedding, pipeline
    from ._groups import serves
    from ._recovery import failure, shrink
    from ._stream import Stream
    from ._tensors import all_reduce, empty
del TYPE_CHECKING

__all__ = ["Stream", "all_reduce", "embedding", "empty", "failure", "pipeline", "serves", "shrink"]

__getattr__, __dir__ = _exports(
    globals(),
    __version__="_core",
    Stream="_stream",
    all_reduce="_tensors",
    embedding="embedding",
    empty="_tensors",
    failure="_recovery",
    pipeline="pipeline",
    serves="_groups",
    shrink="_recovery",
)
