"""STRETTO_WATCH: has the watcher observe each group of another backend, as PyTorch makes it."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from . import _releases
from ._groups import is_strettos

# The groups of these backends run independently of each other, and their waits block the thread.
# Every other backend is taken to put its calls on streams, as NCCL does.
_WITHOUT_STREAMS = ("gloo", "mpi")
# The ranks of these backends are not processes, so they are not watched.
_SIMULATED = ("fake", "threaded")


@contextlib.contextmanager
def _never_failing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"stretto: STRETTO_WATCH cannot watch {what}: {error}", file=sys.stderr)


def _backend_names(group: ProcessGroup) -> dict[str, str]:
    """The names of the group's backends, by the type of device."""
    config = c10d.BackendConfig(c10d._world.pg_backend_config[group])
    return {device: str(name) for device, name in config.get_device_backend_map().items()}


class _Watch:
    def __init__(self, *, aborts: bool) -> None:
        self._aborts = aborts
        self._adapter: Any = None  # It is set while a world is being watched.
        self._timeout = dist.default_pg_timeout

    def start(self, world: ProcessGroup, timeout: timedelta | None) -> None:
        if str(c10d._world.pg_map[world][0]) in _SIMULATED:
            return
        if not _releases.HAS_HOOKS:
            raise RuntimeError(f"it needs PyTorch 2.14 or newer, and this is {torch.__version__}")
        from . import _exit, _process, _ucx

        adapter = _process.prepare()
        adapter.observe_waits_for_work(dist.Work)
        _exit.hook_hard_exit()
        self._timeout = timeout or dist.default_pg_timeout
        adapter.start_watching(
            store=c10d._world.pg_map[world][1],
            rank=world.rank(),
            size=world.size(),
            timeout=self._timeout,
            bundled_ucx=_ucx.bundled_library(),
            aborts=self._aborts,
        )
        self._adapter = adapter

    def stop(self) -> None:
        adapter, self._adapter = self._adapter, None
        if adapter is not None:
            from . import _exceptions

            _exceptions.note_the_one_being_handled()
            adapter.stop_watching()

    def add(self, group: ProcessGroup, ranks: list[int], timeout: timedelta | None) -> None:
        if self._adapter is None:
            return
        if not group._device_types:
            raise RuntimeError("its backend replaces the whole group, and so bypasses the hooks")
        names = _backend_names(group)
        devices: dict[Any, list[torch.device]] = {}
        for device in sorted(group._device_types, key=str):
            devices.setdefault(group._get_backend(device), []).append(device)
        description = group.group_desc
        backends = [
            self._adapter.WatchedBackend(
                devices=served,
                name=group.group_name if description in ("", "undefined") else description,
                device=served[0].type if len(devices) > 1 else "",
                ranks=ranks,
                timeout=timeout or self._timeout,
                is_stream_ordered=names.get(served[0].type) not in _WITHOUT_STREAMS,
            )
            for backend, served in devices.items()
            if not is_strettos(backend) and names.get(served[0].type) not in _SIMULATED
        ]
        if backends:
            self._adapter.watch_group(group, group.group_name, backends)


def install(*, aborts: bool) -> None:
    """PyTorch has no hook for the making of groups, so this wraps the functions that do it."""
    watch = _Watch(aborts=aborts)
    make_group: Any = c10d._new_process_group_helper
    set_world = c10d._update_default_pg

    @functools.wraps(make_group)
    def make_and_watch(*arguments: Any, **keywords: Any) -> Any:
        group, store = make_group(*arguments, **keywords)
        if not isinstance(group, ProcessGroup):
            return group, store
        with _never_failing("this group"):
            given = inspect.signature(make_group).bind(*arguments, **keywords).arguments
            ranks, timeout = list(given["global_ranks_in_group"]), given.get("timeout")
            if ranks:
                watch.add(group, ranks, timeout)
            elif not dist.is_initialized():
                watch.start(group, timeout)
                watch.add(group, list(range(group.size())), timeout)
            elif not all(map(is_strettos, map(group._get_backend, group._device_types))):
                raise RuntimeError("it is a second world beside the default one")
        return group, store

    @functools.wraps(set_world)
    def set_world_or_stop(group: ProcessGroup | None) -> None:
        if group is None:
            with _never_failing("the end of the world group"):
                watch.stop()
        set_world(group)

    c10d._new_process_group_helper = make_and_watch
    c10d._update_default_pg = set_world_or_stop  # type: ignore[assignment]
    if _releases.HAS_HOOKS:
        _watch_derived_groups(watch)


def _watch_derived_groups(watch: _Watch) -> None:
    """Groups that are split or shrunk from others are registered together with their ranks."""
    register: Any = c10d._register_pg_in_world

    @functools.wraps(register)
    def register_and_watch(pg: ProcessGroup, *arguments: Any, **keywords: Any) -> None:
        register(pg, *arguments, **keywords)
        ranks = keywords.get("rank_mapping")
        if ranks is None:
            return
        with _never_failing("this group"):
            if pg is dist.group.WORLD:  # The world has been shrunk, and its ranks count anew.
                watch.start(pg, None)
                ranks = {rank: rank for rank in range(pg.size())}
            watch.add(pg, sorted(ranks, key=ranks.__getitem__), None)

    c10d._register_pg_in_world = register_and_watch
