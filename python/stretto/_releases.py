"""What differs between the releases of PyTorch, in Python. src/torch/releases.h has the rest."""

from torch.distributed import Backend, distributed_c10d

# From 2.14, PyTorch finds a backend through its entry point, makes even Gloo through the registry,
# and gives a group the type that its backend has asked for.
HAS_BACKEND_REGISTRY = hasattr(Backend, "_ensure_backend_registered")

# From 2.15, PyTorch hooks its flight recorder onto each backend that is not in this set.
SELF_RECORDING_BACKENDS: set[str] | None = getattr(
    distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", None
)

# Until 2.15, a setting makes PyTorch hand "gloo" to the package torchcomms.
MAY_USE_TORCHCOMMS = hasattr(distributed_c10d, "_torchcomms_handles_backend")
