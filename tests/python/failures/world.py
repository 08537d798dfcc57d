"""The world of four ranks in which the tests of failures run, on each layout of hosts."""

import contextlib
import functools
import os
import signal
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import run_forked

SIZE = 4
# Rank 3 is on another host than rank 0 in every layout that has several.
FIRST, LAST = 0, SIZE - 1
KILLED = -signal.SIGKILL
# A test fails if it leaves a failure to the groups' timeout, which lies far beyond its own limit.
TIMEOUT_SECONDS = 600
LIMIT_SECONDS = 40

# Ranks signal each other through files in this folder, because their groups may have failed.
_folder = None


def post(event, text=""):
    draft = _folder / f"draft {os.getpid()}"
    draft.write_text(text)
    draft.rename(_folder / event)


def wait_for(event):
    """Returns the text that was posted with the event."""
    while not (_folder / event).exists():
        time.sleep(0.01)
    return (_folder / event).read_text()


def rank():
    """It is known before the world is made, and after it is destroyed."""
    return int(os.environ["TEST_RANK"])


def all_but(*ranks):
    return [other for other in range(SIZE) if other not in ranks]


def arrive(place):
    post(f"{place} {rank()}", str(os.getpid()))


def wait_for_ranks(place, ranks):
    """Returns the process ids of the ranks, once they have arrived."""
    return [int(wait_for(f"{place} {other}")) for other in ranks]


def meet(place, ranks=range(SIZE)):
    """A barrier that does not use Stretto."""
    arrive(place)
    wait_for_ranks(place, ranks)


def wait_until_gone(other):
    """Returns when that rank's process has ended."""
    status = Path(f"/proc/{wait_for(f'started {other}')}/stat")
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while status.read_text().rpartition(") ")[2][0] != "Z":
            time.sleep(0.01)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def join(timeout_seconds=TIMEOUT_SECONDS, store=None, **options):
    store = store or dist.FileStore(str(_folder / "store"), -1)
    timeout = timedelta(seconds=timeout_seconds)
    dist.init_process_group(
        "stretto", store=store, rank=rank(), world_size=SIZE, timeout=timeout, **options
    )


def set_timeout(seconds, group=None):
    """A short timeout that was given to `new_group` would hold for the set-up too."""
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def fails(pattern=None):
    return pytest.raises(dist.DistBackendError, match=pattern)


def run_world(body, *, leavers=None, joined=True, hosts=None):
    """Runs `body()` in each rank.

    `leavers` maps the ranks that end early to their exit codes. The others stay until all of them
    have finished, so that no rank learns of a failure only because another has exited.
    `hosts` gives each rank a network namespace.
    """
    global _folder
    leavers = leavers or {}

    def be_a_rank(own):
        os.environ["TEST_RANK"] = str(own)
        arrive("started")
        if hosts is not None:
            hosts[own].move_in()
            os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
        if joined:
            join()
            meet("joined")
        body()
        if own not in leavers:
            meet("finished", all_but(*leavers))

    with tempfile.TemporaryDirectory() as name:
        _folder = Path(name)
        run_forked(be_a_rank, [leavers.get(own, 0) for own in range(SIZE)], LIMIT_SECONDS)


def on_world(**options):
    """Makes a test run in each rank. It may also take fixtures and parameters."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_world(functools.partial(test, **arguments), **options)

        return launch

    return decorate
