"""PyTorch's entry points. Every `import torch` loads this file, so it imports nothing itself."""

import os
import sys

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")


def _has_gpu() -> bool:
    """Without starting CUDA, which a forked child could then not use."""
    import torch

    has_driver = any(os.access(path, os.F_OK) for path in ("/dev/nvidiactl", "/dev/dxg"))
    return has_driver and torch.version.cuda is not None and torch.cuda.device_count() > 0


def register(name: str = "stretto") -> None:
    from torch.distributed import Backend, ProcessGroup, distributed_c10d

    takes_cuda = name == "stretto" and _has_gpu()

    def create(options: object, _backend_options: object) -> object:
        from . import _backend

        return _backend.create(options, name, takes_cuda)

    devices = ["cpu", "cuda"] if takes_cuda else ["cpu"]
    Backend.register_backend(name, create, extended_api=True, devices=devices)  # type: ignore[arg-type]
    # TorchRec takes a group of the type CUSTOM for a test double, and DDP casts one of the type
    # GLOO to Gloo's class. Nothing looks for UCC.
    Backend.backend_type_map[name] = ProcessGroup.BackendType.UCC
    # PyTorch hooks its flight recorder onto backends that keep no record of their own. The hook
    # costs 30 us a call and holds on to tensors, so it is left to those who ask for it.
    if not os.environ.get("TORCH_FR_BUFFER_SIZE"):
        getattr(distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(name)


def _replace_gloo_by_name() -> None:
    """For releases that make Gloo without asking the registry."""
    from torch.distributed import distributed_c10d as c10d

    make_group = c10d._new_process_group_helper

    def redirected(*arguments: object, **keywords: object) -> object:
        size, rank, ranks, backend, *rest = arguments
        backend = str(backend).replace("gloo", "stretto")
        return make_group(size, rank, ranks, backend, *rest, **keywords)  # type: ignore[arg-type]

    c10d._new_process_group_helper = redirected  # type: ignore[assignment]
    c10d.Backend.default_device_backend_map["cpu"] = "stretto"


def on_import_torch() -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    has_entry_points = hasattr(dist.Backend, "_ensure_backend_registered")
    if not has_entry_points:
        register()
    if "RANK" not in os.environ and {"OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"} & {
        *os.environ
    }:
        from . import _launchers

        _launchers.install()
    setting = os.environ.get("STRETTO_REPLACE_GLOO", "").strip().lower()
    if setting in _ON and has_entry_points:
        register("gloo")
    elif setting in _ON:
        _replace_gloo_by_name()
    elif setting not in _OFF:
        # An exception here would break `import torch`.
        print(f"stretto: ignoring STRETTO_REPLACE_GLOO={setting!r}; use 1 or 0", file=sys.stderr)
