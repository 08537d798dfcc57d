"""Makes a group's backend for tensors on a GPU.

That backend is a *forwarder*, which passes the calls on to an *inner* backend, such as PyTorch's
for NCCL. The *host* backend is the same group's backend for the CPU.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions

from . import _adapter, _exit, _recovery, _register, _releases
from ._groups import is_strettos


@dataclass
class _Request:
    """What PyTorch tells a new backend, and the group itself does not."""

    options: Any
    is_part_of_world: bool
    is_split_from_world: bool


_requests: dict[str, _Request] = {}  # By the group's name.
_accelerator: tuple[str, str] = ("cuda", "nccl")  # See _register.accelerator.


def note_request(request: Any, options: Any) -> None:
    global _accelerator
    _accelerator = _register.accelerator() or _accelerator
    is_split = getattr(request, "split_from", None) is not None
    # A shrunk group must not depend on the world's watcher or inner backend, which have failed.
    is_shrunk = request.group_id in _recovery.shrunk_backends
    is_part_of_world = bool(request.global_ranks_in_group) and not is_shrunk
    _requests[request.group_id] = _Request(options, is_part_of_world, is_split)


def _forwarder_of_world() -> Any | None:
    world, device = dist.distributed_c10d._get_default_group(), torch.device(_accelerator[0])
    backend = world._get_backend(device) if device in world._device_types else None
    return backend if is_strettos(backend) and hasattr(backend, "inner") else None


def make_forwarder(group: dist.ProcessGroup, host: Any, device: torch.device) -> Any | None:
    """Returns None for the CPU, or unless all ranks see a GPU. It is collective."""
    name = host.options.group_name
    if device.type != _accelerator[0] or name not in _requests or not host.all_ranks_take_cuda:
        return None
    request = _requests.pop(name)
    world = _forwarder_of_world() if request.is_part_of_world else None
    options, store, inner = _options_for_inner(request.options), group.get_group_store(), None
    bound = group.bound_device_id
    if bound is not None and bound.type == device.type:
        device = bound
        inner = _make_inner(
            _accelerator[1],
            store=PrefixStore("device", store),
            rank=host.rank(),
            ranks=list(host.options.global_ranks_in_group),
            name=name,
            timeout=host.options._timeout,
            options=options,
            device=device,
            split_from=world.inner if world and request.is_split_from_world else None,
        )
    _exit.hook_hard_exit()
    return _adapter.load().make_forwarder(host, store, device, inner, options, world)


def _options_for_inner(options: Any) -> Any:
    """Drops options that are for another backend, such as Gloo's, which a program may pass."""
    is_for_inner = getattr(options, "backend", "").startswith(_accelerator[1])
    return options if is_for_inner else None


def make_inner_on_first_use(*, are_all_here: bool, options: Any, **arguments: Any) -> Any:
    backend, options = _accelerator[1], _options_for_inner(options)
    if not are_all_here:  # The first call is a send or a receive.
        backend, options = _releases.connecting_lazily(backend, options)
    return _make_inner(backend, options=options, **arguments)


def _make_inner(
    backend: str,
    *,
    store: Store,
    rank: int,
    ranks: list[int],
    name: str,
    timeout: timedelta,
    options: Any,
    device: torch.device,
    split_from: Any = None,
) -> Any:
    request: Any = _DistributedBackendOptions()
    request.store = store
    request.group_rank = rank
    request.group_size = len(ranks)
    request.global_ranks_in_group = ranks
    request.group_id = name
    request.timeout = timeout
    if hasattr(request, "process_group") and device.index is not None:
        # NCCL's backend takes its device from here, and would otherwise guess it from the rank.
        request.process_group = dist.ProcessGroup(store, rank, len(ranks))
        request.process_group.bound_device_id = device
    return _releases.create_backend(backend, request, options, split_from)


def has_started() -> bool:
    module = torch.get_device_module(_accelerator[0])
    return bool(module.is_initialized())


def kernel_driver() -> object | None:
    """The capsule with which a device other than CUDA's runs Stretto's kernel, if it has one."""
    return getattr(torch.get_device_module(_accelerator[0]), "stretto_driver", None)
