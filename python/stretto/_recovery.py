"""Going on after a rank is lost: `failure`, `shrink`, and PyTorch's own `shrink_group`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from ._groups import backend_of, group_or_world, is_strettos, unwrapped

_internals: Any = c10d

# By group name, the shrunk backends around which PyTorch is building a group right now. They are
# connected already, so `_backend.create` returns them instead of making new ones.
shrunk_backends: dict[str, Any] = {}


@dataclass(frozen=True)
class Failure:
    kind: str  # "rank_lost", "mismatch", "deadlock", "timeout", "aborted" or "system"
    ranks: list[int]  # The global ranks at fault.
    message: str


def failure(group: dist.ProcessGroup | None = None) -> Failure | None:
    """Why the group, or the world, cannot go on. It is None for one that works."""
    group = group_or_world(group)
    backend = _backend_for("failure", group)
    found = backend.failure
    ranks = found.ranks if found else []
    if found is None:
        found, ranks = _death_noticed_elsewhere(backend)
    if found is None:
        return None
    # Once shrink_group has replaced the world, PyTorch's global ranks differ from the backend's.
    if group is dist.group.WORLD or group in c10d._world.pg_group_ranks:
        ranks = [dist.get_global_rank(group, rank) for rank in ranks]
    else:
        ranks = found.global_ranks
    return Failure(found.kind.name, ranks, found.text)


def _death_noticed_elsewhere(backend: Any) -> tuple[Any, list[int]]:
    """Looks for another group that has failed because a member of this one died.

    Returns that failure and the dead ranks within this group, or else None and no ranks.
    """
    for other in filter(None, map(backend_of, list(c10d._world.pg_map))):
        found = other.failure
        if found is not None and found.is_death and _number_ranks_alike(backend, other):
            members = enumerate(backend.options.global_ranks_in_group)
            if ranks := [rank for rank, first in members if first in found.global_ranks]:
                return found, ranks
    return None, []


def _number_ranks_alike(first: Any, second: Any) -> bool:
    """Whether two backends use the same global ranks, as a process may be in several worlds."""
    if backend_of(c10d._get_default_group()) is None and first.has_global_ranks:
        return bool(second.has_global_ranks)
    return bool(first.is_of_same_job(second))


def shrink(group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """The group of the ranks that have not been lost, in their old order.

    They all call it, and all that return get the same members. If no rank was lost, it raises the
    group's failure. The old group stays as it is, and so do the global ranks.
    """
    group = group_or_world(group)
    backend = _backend_for("shrink", group)
    if group not in c10d._world.pg_map:
        raise ValueError("stretto.shrink: the group has been destroyed")
    if not all(map(is_strettos, _backends_of(group))):
        raise ValueError(
            "stretto.shrink: the group also has a backend that is not Stretto's: "
            + dist.get_backend_config(group)
        )
    shrunk = backend.shrink_to_survivors()
    kept = set(shrunk.options.global_ranks_in_group)
    members = enumerate(backend.options.global_ranks_in_group)
    ranks = [dist.get_global_rank(group, rank) for rank, first in members if first in kept]
    return _make_group(shrunk, group, ranks)


def _backend_for(function: str, group: dist.ProcessGroup) -> Any:
    backend = backend_of(group)
    if backend is None:
        raise ValueError(f"stretto.{function} needs a group whose CPU tensors Stretto carries")
    return backend


def _backends_of(group: dist.ProcessGroup) -> list[Any]:
    return [unwrapped(group._get_backend(device)) for device in group._device_types]


def _make_group(
    backend: Any,
    old: dist.ProcessGroup,
    ranks: list[int],
    end_old: Callable[[], None] = lambda: None,
) -> dist.ProcessGroup:
    """Has PyTorch build a group like `old` around the connected backend, without using the store.

    The new group becomes the world if `end_old` destroys the old world.
    """
    backend_name, store = c10d._world.pg_map[old]
    forwarders = [each for each in _backends_of(old) if hasattr(each, "note_recovery")]
    end_old()
    for forwarder in forwarders:
        forwarder.note_recovery()
    is_world = not dist.is_initialized()
    name = backend.options.group_name = f"shrunk-{backend.id:x}"
    shrunk_backends[name] = backend
    try:
        group: dist.ProcessGroup = _internals._new_process_group_helper(
            backend.size(),
            backend.rank(),
            [] if is_world else ranks,
            backend_name,
            store,
            name,
            backend_options=forwarders[0].options if forwarders else None,
            timeout=backend.options._timeout,
            device_id=old.bound_device_id,
            group_desc=backend.description,
        )[0]
    finally:
        del shrunk_backends[name]
    if is_world:
        c10d._update_default_pg(group)
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


@functools.cache
def install() -> None:
    """Takes over the last step of `shrink_group` for Stretto's backends.

    PyTorch would register a shrunk backend with Gloo's type, and DDP would then cast it to Gloo's
    class. It would also connect to the store again, whose server may have died.
    """
    original = _internals._finalize_shrunk_group

    @functools.wraps(original)
    def finalize(about: Any, excluded: set[int], backend: Any, *flags: int) -> Any:
        if not is_strettos(backend):
            return original(about, excluded, backend, *flags)
        old, is_world = about["process_group"], about["is_default_group"]
        members = enumerate(dist.get_process_group_ranks(old))
        ranks = [rank for index, rank in members if index not in excluded]

        def end_old() -> None:
            if is_world:
                _internals._destroy_all_other_groups(old)
            _internals._cleanup_original_group(old, is_world, *flags)

        return _make_group(backend, old, ranks, end_old)

    _internals._finalize_shrunk_group = finalize
