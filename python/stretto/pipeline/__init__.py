"""Pipeline parallelism with split backward, on any torch.distributed backend."""

# Schedules are of use without PyTorch, so each name is imported on first use.
from .._lazy import exports as _exports

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._pipeline import Pipeline, stages
    from ._schedule import Schedule
del TYPE_CHECKING

__all__ = ["Pipeline", "Schedule", "stages"]

__getattr__, __dir__ = _exports(
    globals(), Pipeline="_pipeline", Schedule="_schedule", stages="_pipeline"
)
