"""Pipeline parallelism with split backward, on any torch.distributed backend."""

# Each name is imported on first use, so that `Schedule` works without importing PyTorch.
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
