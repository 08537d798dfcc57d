"""What differs between the releases of PyTorch, in Python. src/torch/releases.h has the rest."""

import copy
import functools
import inspect
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import Backend, ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import _groups

SUPPORTED = "2.11 to 2.16"

_internals: Any = c10d  # For the names that only some releases have.

# From 2.14, PyTorch finds a backend through its entry point, makes even Gloo through the registry,
# and gives a group the type that its backend has asked for.
HAS_BACKEND_REGISTRY = hasattr(Backend, "_ensure_backend_registered")

# From 2.14, a group can call hooks around the calls of any backend.
HAS_HOOKS = hasattr(ProcessGroup, "register_pre_hook")

# From 2.15, PyTorch hooks its flight recorder onto each backend that is not in this set.
SELF_RECORDING_BACKENDS: set[str] | None = getattr(c10d, "_FR_SELF_RECORDING_BACKENDS", None)


def plugin_name(backend: str) -> str:
    """Before 2.14, a plugin with the name "gloo" is never asked."""
    return "stretto_as_gloo" if backend == "gloo" and not HAS_BACKEND_REGISTRY else backend


def send_gloo_to_its_plugin(report_torchcomms: Callable[[], None]) -> None:
    """Makes new groups ask that plugin in place of Gloo, while `get_backend` still says "gloo".

    Until 2.15, a setting makes PyTorch hand "gloo" to the package torchcomms instead.
    """
    if not HAS_BACKEND_REGISTRY:
        _rename_gloo(report_torchcomms)
    elif hasattr(c10d, "_torchcomms_handles_backend"):
        _watch_torchcomms(report_torchcomms)


def _rename_gloo(report_torchcomms: Callable[[], None]) -> None:
    original = c10d.BackendConfig.get_device_backend_map

    def get_device_backend_map(self: c10d.BackendConfig) -> dict[str, str]:
        backends = original(self)
        if _internals._use_torchcomms_enabled() and "gloo" in backends.values():
            report_torchcomms()
            return backends
        return {device: Backend(plugin_name(name)) for device, name in backends.items()}

    c10d.BackendConfig.get_device_backend_map = get_device_backend_map  # type: ignore[method-assign]


def _watch_torchcomms(report_torchcomms: Callable[[], None]) -> None:
    is_handled: Callable[[object], bool] = _internals._torchcomms_handles_backend

    def report(backend: object) -> bool:
        handled = is_handled(backend)
        if handled and backend == "gloo" and _internals._use_torchcomms_enabled():
            report_torchcomms()
        return handled

    _internals._torchcomms_handles_backend = report


def type_of_plugin(group: ProcessGroup, given: Any, wanted: Any) -> Any:
    """The type under which to register a plugin's backend in the group.

    Before 2.14, PyTorch gives every plugin CUSTOM, and guesses the group's default type.
    """
    if HAS_BACKEND_REGISTRY:
        return given
    if group.name() in ("custom", "undefined", "gloo"):
        group._set_default_backend(wanted)
    return wanted


def create_backend(name: str, request: Any, options: Any, split_from: Any) -> Any:
    """Makes the backend of that name as a new group would. Before 2.14, NCCL's is no plugin."""
    if HAS_BACKEND_REGISTRY:
        _internals.Backend._ensure_backend_registered(name)
        request.split_from = split_from
    if name.upper() in Backend._plugins:
        return Backend._plugins[name.upper()].creator_fn(request, options)
    options = options or _internals.ProcessGroupNCCL.Options()
    options._timeout = request.timeout
    options.global_ranks_in_group = request.global_ranks_in_group
    options.group_name = request.group_id
    return _internals.ProcessGroupNCCL(
        request.store, request.group_rank, request.group_size, options
    )


def connecting_lazily(name: str, options: Any) -> tuple[str, Any]:
    """The backend and options with which only the ranks that a call needs are connected.

    From 2.15, "nccl" connects all of a group's ranks when it is made. That release still has the
    older backend, and 2.16 has an option.
    """
    if name != "nccl" or not HAS_BACKEND_REGISTRY:
        return name, options
    _internals.Backend._ensure_backend_registered("nccl-legacy")
    if "NCCL-LEGACY" in Backend._plugins and os.environ.get("TORCH_DIST_USE_NCCL2") != "1":
        return "nccl-legacy", options
    options = copy.copy(options) if options else _internals.ProcessGroupNCCL.Options()
    if hasattr(options, "lazy_init"):
        options.lazy_init = True
    return "nccl-lazy", options


def never_split_other_backends_from_ours() -> None:
    """Before 2.15, a new group of any backend is split from the world's backend for its
    `device_id`, and NCCL's takes only its own kind. So no group is split from Stretto's."""
    original: Callable[..., Any] = c10d._get_split_source
    if "requested_backend" in inspect.signature(original).parameters:
        return

    def _get_split_source(*arguments: Any) -> Any:
        source = original(*arguments)
        return None if _groups.is_strettos(source) else source

    c10d._get_split_source = _get_split_source  # type: ignore[assignment]


def support_plugin(register: Callable[[], None]) -> None:
    """Gives Stretto before 2.14 what every plugin has from then on.

    It runs at `import torch`, since programs import these functions by name. Until a program asks
    for Stretto, each wrapper only calls the original.
    """
    if HAS_BACKEND_REGISTRY:
        return
    # This is what `is_backend_available("stretto")` looks for.
    dist.is_stretto_available = lambda: True  # type: ignore[attr-defined]
    _register_on_first_use(register)
    _allow_monitored_barrier()
    _allow_new_timeout()


def _is_registered() -> bool:
    return "stretto" in Backend.backend_list or plugin_name("gloo") in Backend.backend_list


def _register_on_first_use(register: Callable[[], None]) -> None:
    """Registers Stretto when a new group names it, and no sooner.

    Once any plugin is registered, PyTorch leaves a group such as "cpu:gloo" without a default
    type, which DDP needs. So from then on, such a group is given the one that it would have had.
    """
    make_group: Callable[..., Any] = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def register_and_make_group(*arguments: Any, **keywords: Any) -> Any:
        backend = arguments[3] if len(arguments) > 3 else keywords.get("backend")
        if "stretto" in str(backend).lower() and "stretto" not in Backend.backend_list:
            register()
        group, store = make_group(*arguments, **keywords)
        if _is_registered() and type(group) is ProcessGroup and group.name() == "undefined":
            group._set_default_backend(ProcessGroup.BackendType.GLOO)
        return group, store

    c10d._new_process_group_helper = register_and_make_group


def _allow_monitored_barrier() -> None:
    """PyTorch refuses it unless the group's backend is called "gloo"."""
    original = c10d.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(
        group: ProcessGroup | None = None,
        timeout: timedelta | float | None = None,
        wait_all_ranks: bool = False,
    ) -> None:
        if not (_is_registered() and _groups.serves(group)):
            original(group, timeout, wait_all_ranks)
            return
        if timeout is None:
            timeout = dist.default_pg_timeout
        elif not isinstance(timeout, timedelta):
            timeout = timedelta(seconds=timeout)
        target: Any = _groups.group_or_world(group)
        target.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier


def _allow_new_timeout() -> None:
    """PyTorch tells only Gloo and NCCL, and warns if the group has neither."""
    original = c10d._set_pg_timeout

    @functools.wraps(original)
    def _set_pg_timeout(timeout: timedelta, group: ProcessGroup | None = None) -> None:
        target = dist.group.WORLD if group is None else group
        backends = []
        if _is_registered() and isinstance(target, ProcessGroup):
            backends = [target._get_backend(device) for device in target._device_types]
        for backend in filter(_groups.is_strettos, backends):
            _groups.unwrapped(backend)._set_default_timeout(timeout)
        if not backends or not all(map(_groups.is_strettos, backends)):
            original(timeout, group)

    c10d._set_pg_timeout = _set_pg_timeout
