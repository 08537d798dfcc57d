"""What waiting costs, and how soon a fault is reported."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from launch import run_as_ranks

from stretto import _timing

# The watcher replaces os._exit with a function that says goodbye.
_exit_at_once = os._exit
Fault = Callable[[int], Callable[[], object]]


def long_wait(rank: int) -> None:
    cpu, start = time.process_time(), time.monotonic()
    time.sleep(5 * rank)
    dist.barrier()
    share = (time.process_time() - cpu) / (time.monotonic() - start)
    print(f"a wait of 5 s: {share:.2%} of a core")


# Each of these prepares a fault, and returns the function that commits it.
def deadlock(rank: int) -> Callable[[], object]:
    return lambda: dist.recv(torch.ones(1), 1 - rank)


def deadlock_through_ddp(rank: int) -> Callable[[], object]:
    side: Any = dist.new_group()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loss = model(torch.ones(4)).sum()
    # The model must outlive this function, or its hooks would be removed.
    return (lambda: dist.barrier(side)) if rank else (lambda: (loss.backward(), model))


def mismatch(rank: int) -> Callable[[], object]:
    return lambda: dist.broadcast(torch.ones(1), 1 - rank)


def death(rank: int) -> Callable[[], object]:
    return lambda: _exit_at_once(0) if rank else dist.barrier()


FAULTS: dict[str, Fault] = {
    f.__name__: f for f in (deadlock, deadlock_through_ddp, mismatch, death)
}


def time_to_error(commit: Callable[[], object]) -> float:
    start = time.monotonic()
    try:
        commit()
    except RuntimeError:
        return time.monotonic() - start
    raise AssertionError("the fault was not reported")


def time_to_report(commit: Callable[[], object]) -> float:
    """The watcher only prints, so the call stays stuck, on a thread of its own."""

    def commit_quietly() -> None:
        with contextlib.suppress(RuntimeError):
            commit()

    reports, standard_error = os.pipe()
    os.dup2(standard_error, sys.stderr.fileno())
    start = time.monotonic()
    threading.Thread(target=commit_quietly, daemon=True).start()
    next(line for line in os.fdopen(reports) if line.startswith("stretto: "))
    return time.monotonic() - start


def measure() -> None:
    fault, backend = sys.argv[1:]
    _timing.join(backend)
    if fault == "long_wait":
        long_wait(dist.get_rank())
        return
    commit = FAULTS[fault](dist.get_rank())
    time.sleep(1)  # The watcher is set up in the background.
    dist.barrier()
    seconds = time_to_error(commit) if backend == "stretto" else time_to_report(commit)
    print(f"{fault.replace('_', ' ')}: reported after {seconds * 1e3:.0f} ms")
    os._exit(0)


def measure_all() -> None:
    for backend, watch in (("stretto", "0"), ("gloo", "1")):
        for hosts in ("", "a,b"):
            print(f"\n{backend}, on {'two hosts' if hosts else 'one host'}", flush=True)
            with mock.patch.dict(os.environ, STRETTO_WATCH=watch, STRETTO_PRETEND_HOSTS=hosts):
                for fault in ["long_wait", *FAULTS]:
                    run_as_ranks(measure, fault, backend)


if __name__ == "__main__":
    if sys.argv[1:]:
        run_as_ranks(measure)
    else:
        measure_all()
