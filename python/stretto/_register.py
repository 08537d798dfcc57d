"""PyTorch's entry points. Every `import torch` loads this file, so it imports little at first."""

import os
import sys

_ON = ("1", "true", "yes", "on")
_OFF = ("", "0", "false", "no", "off")
_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
_RANKS_OF_LAUNCHERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")


def accelerator() -> tuple[str, str] | None:
    """The type of device that this process sees, and PyTorch's backend for it.

    It does not start CUDA, which a forked child could then not use. ROCm goes by the same names.
    """
    import torch

    has_driver = any(os.access(path, os.F_OK) for path in _DRIVERS)
    is_built_for_it = torch.version.cuda is not None or torch.version.hip is not None
    has_gpu = has_driver and is_built_for_it and torch.cuda.device_count() > 0
    return ("cuda", "nccl") if has_gpu else None


def register(name: str = "stretto") -> None:
    from torch.distributed import Backend, ProcessGroup

    from . import _releases

    found = accelerator()

    def create(options: object, backend_options: object) -> object:
        from . import _backend, _devices

        takes_cuda = name == "stretto" and found is not None
        if takes_cuda:
            _devices.note_request(options, backend_options)
        return _backend.create(options, name, takes_cuda=takes_cuda)

    # Without a GPU, "cuda" must not be listed, or ShardedTensor would gather on it. ShardedTensor
    # knows that "gloo" is for the CPU, so that name keeps both of Gloo's devices.
    devices = ["cpu"]
    if name == "gloo":
        devices.append("cuda")
    elif found is not None:
        devices.append(found[0])
    plugin = _releases.plugin_name(name)
    Backend.register_backend(plugin, create, extended_api=True, devices=devices)  # type: ignore[arg-type]
    # TorchRec takes a group of the type CUSTOM for a test double, and DDP casts one of the type
    # GLOO to Gloo's class. Nothing looks for UCC.
    Backend.backend_type_map[plugin] = ProcessGroup.BackendType.UCC


def _hook_into_pytorch(replaces_gloo: bool) -> None:
    import torch.distributed as dist

    if not dist.is_available():
        return
    from . import _releases

    _releases.support_plugin(register)
    if replaces_gloo:
        from . import _replace_gloo

        _replace_gloo.install()
    if "RANK" not in os.environ and any(name in os.environ for name in _RANKS_OF_LAUNCHERS):
        from . import _launchers

        _launchers.install()


def _read_switch(name: str, *others: str) -> str:
    """Returns "1", "0" or one of the `others`."""
    setting = os.environ.get(name, "").strip().lower()
    if setting not in (*_ON, *_OFF, *others):
        choices = ", ".join(["1", *others])
        print(f"stretto: ignoring {name}={setting!r}; use {choices} or 0", file=sys.stderr)
    if setting in others:
        return setting
    return "1" if setting in _ON else "0"


def _watch_other_backends(setting: str) -> None:
    import torch.distributed as dist

    if dist.is_available():
        from . import _watch

        _watch.install(aborts=setting == "abort")


def on_import_torch() -> None:
    """Runs at `import torch`, also in programs that never use Stretto, so it must not raise."""
    replaces_gloo = _read_switch("STRETTO_REPLACE_GLOO") == "1"
    watch = _read_switch("STRETTO_WATCH", "abort")
    try:
        _hook_into_pytorch(replaces_gloo)
    except Exception as error:
        if replaces_gloo:
            print(f"stretto: cannot replace Gloo in this PyTorch: {error!r}", file=sys.stderr)
    try:
        if watch != "0":
            _watch_other_backends(watch)
    except Exception as error:
        print(f"stretto: STRETTO_WATCH cannot watch this PyTorch: {error!r}", file=sys.stderr)
