"""Tells whether any Python thread could still make a call, once the ranks wait in a cycle.

If none can, the cycle is a deadlock. A wrong "no" would fail a correct program, so every thread
counts as able to make a call, unless its stack shows one of the waits that are known here.
"""

import enum
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.distributed as dist

from ._groups import is_strettos

# Threads that begin in these modules serve progress bars, loaders, loggers and compilers.
_SERVICES = (
    "logging.handlers",
    "loguru",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "rich",
    "sentry_sdk",
    "tensorboard",
    "tensorboardX",
    "torch._inductor",
    "torch.utils.data",
    "torchdata.stateful_dataloader",
    "tqdm",
    "wandb",
)
# These wrap the functions of the program's own threads.
_WRAPPERS = ("threading", "loguru._logger", "sentry_sdk.integrations")
_LOCK_WAITS = ("wait", "join", "_wait_for_tstate_lock", "_shutdown")
_POOL_WORKERS = ("concurrent.futures.thread._worker", "multiprocessing.pool.worker")


class State(enum.IntEnum):
    """As ThreadState in src/status/thread_state.h."""

    RUNNING = 0
    UNCLEAR = 1
    BLOCKED = 2


def own_name() -> bytes:
    """The calling thread's name. It is empty for a thread that `threading` has not started."""
    own = threading.get_ident()
    names = [thread.name for thread in threading.enumerate() if thread.ident == own]
    return "".join(names).encode(errors="replace")


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _function(frame: FrameType) -> str:
    return f"{_module(frame)}.{frame.f_code.co_name}"


def _is_within(frame: FrameType, *packages: str) -> bool:
    return f"{_module(frame)}.".startswith(tuple(f"{package}." for package in packages))


def _waits_for_another_thread(stack: list[FrameType]) -> bool:
    """Whether the thread is an idle pool worker, or waits in `threading` with no timeout.

    A wait inside a service's code does not count, because that service may end it.
    """
    innermost = stack[0]
    if _function(innermost) in _POOL_WORKERS:
        return True
    if _module(innermost) != "threading" or innermost.f_code.co_name not in _LOCK_WAITS:
        return False
    has_limit = innermost.f_locals.get("timeout") not in (None, -1)
    in_service = any(_is_within(f, *_SERVICES) and not _is_within(f, *_WRAPPERS) for f in stack)
    return not has_limit and not in_service


def _cpu_time(thread: int) -> int:
    """The thread's CPU time in nanoseconds.

    The clock's id is computed as Linux does it, because pthread_getcpuclockid may crash on a thread
    that has ended.
    """
    ids = [each.native_id for each in threading.enumerate() if each.ident == thread]
    if not ids or ids[0] is None:
        return time.monotonic_ns()  # This always grows, so the thread never looks asleep.
    return time.clock_gettime_ns(~ids[0] << 3 | 6)


def _serves_idle_pool(first: FrameType) -> bool:
    """Whether a thread that began in `first` manages a process pool that has no work.

    While the pool has work, that thread may run callbacks and wake those that wait for results.
    """
    if _function(first).startswith("multiprocessing.pool._handle_"):
        return not first.f_locals["cache"]
    if _function(first) == "concurrent.futures.process.run":
        return not first.f_locals["self"].pending_work_items
    return False


def _is_idle_service(stack: list[FrameType]) -> bool:
    first = next((frame for frame in reversed(stack) if not _is_within(frame, *_WRAPPERS)), None)
    if first is None:
        return False
    if _serves_idle_pool(first):
        return stack[0] is first or _is_within(stack[0], "multiprocessing", "selectors")
    # A service's thread may make calls while it runs the program's code, such as a log handler.
    trusted = (*_SERVICES, "torch", *sys.stdlib_module_names)
    return _is_within(first, *_SERVICES) and all(_is_within(frame, *trusted) for frame in stack)


def _serves_remote_calls() -> bool:
    """Whether RPC is running. Its threads have no Python frames until a request comes."""
    rpc: Any = sys.modules.get("torch.distributed.rpc.api")
    return rpc is not None and rpc._is_current_rpc_agent_set()


def _has_futures_of_several_kinds() -> bool:
    """Whether the process has both Stretto's backends and others.

    If so, a future that a thread waits for need not belong to the calls that are being examined.
    """
    groups = list(dist.distributed_c10d._world.pg_map)
    kinds = {
        is_strettos(group._get_backend(device))
        for group in groups
        for device in group._device_types
    }
    return len(kinds) > 1


def _waits_for_watched_work(stack: list[FrameType]) -> bool:
    """Finds the waits that bypass the hook on `Work.wait`, which reports all others."""
    innermost = next((frame for frame in stack if not _is_within(frame, "torch._ops")), stack[0])
    return _function(innermost) == "torch.distributed._functional_collectives.wait_tensor" or any(
        frame.f_code.co_name == "wait" and isinstance(frame.f_locals.get("self"), dist.Work)
        for frame in stack
    )


def examine(
    in_calls: list[int], in_futures: list[int], in_backward: list[int], *, watched: bool
) -> tuple[int, int]:
    """Returns the two fields of ThreadExamination in src/sched/language_hooks.h.

    The lists have the threads that wait for a call, for a future, and at the end of backward.
    `watched` means that the calls are those of other backends.
    """
    is_any_waiting = bool(in_calls)
    is_any_free = _serves_remote_calls()
    time_of_sleepers = 0
    for thread, frame in sys._current_frames().items():
        stack = list(_outwards(frame))
        if thread == threading.get_ident() or thread in in_calls or _is_idle_service(stack):
            continue
        ends_backward = thread in in_backward and frame.f_code.co_name == "_engine_run_backward"
        if ends_backward or thread in in_futures or (watched and _waits_for_watched_work(stack)):
            is_any_waiting = True
            is_any_free |= _has_futures_of_several_kinds()
        elif _waits_for_another_thread(stack):
            time_of_sleepers += _cpu_time(thread)
        else:
            is_any_free = True
            # DDP waits in C++ for the calls that it makes outside backward.
            is_any_waiting |= watched and _is_within(
                frame, "torch.distributed", "torch.nn.parallel"
            )
    if not is_any_waiting:
        return State.RUNNING, 0
    state = State.UNCLEAR if is_any_free else State.BLOCKED
    return state, time_of_sleepers
