"""Memory, threads and descriptors: bounded in use, and named when they run out."""

import contextlib
import ctypes
import functools
import os
import pkgutil
import re
import resource
import threading
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    LAST,
    SIZE,
    fails,
    join,
    meet,
    on_world,
    post,
    rank,
    run_world,
    wait_for,
)

import stretto
from stretto import _register

MIB = 1 << 20


def status_bytes(field):
    return int(re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def resident_bytes():
    return status_bytes("RssAnon") + status_bytes("RssShmem")


# Ranks 0 and 1 send 96 MiB in small messages, to ranks 3 and 2, which may keep a third of that.
MESSAGES, MESSAGE_COUNT = 3072, 8192
MOST_GROWTH_BYTES = 32 * MIB


def is_sender():
    return rank() < SIZE // 2


def partner():
    return LAST - rank()


def receive_the_flood():
    x = torch.empty(MESSAGE_COUNT)
    for number in range(MESSAGES):
        dist.recv(x, partner())
        assert x[0] == x[-1] == number


@pytest.mark.parametrize("posted", [False, True], ids=["idle", "beside a posted receive"])
@on_world()
def test_unreceived_messages_hold_the_sender_back(posted):
    before = resident_bytes()
    if posted and not is_sender():
        work = dist.irecv(torch.ones(1), partner(), tag=5)
    meet("ready")
    if is_sender():
        # A sender that nothing holds back has sent all by then.
        timer = threading.Timer(2, post, [f"rank {rank()} has had its time"])
        timer.start()
        x = torch.empty(MESSAGE_COUNT)
        for number in range(MESSAGES):
            dist.send(x.fill_(number), partner())
        if posted:
            dist.send(torch.ones(1), partner(), tag=5)
        timer.join()
    else:
        wait_for(f"rank {partner()} has had its time")
        assert resident_bytes() - before < MOST_GROWTH_BYTES
        receive_the_flood()
        assert not posted or work.wait()


@on_world()
def test_a_later_tag_overtakes_unreceived_messages_which_take_bounded_memory():
    before = resident_bytes()
    meet("ready")
    if is_sender():
        flood = [torch.full((MESSAGE_COUNT,), float(number)) for number in range(MESSAGES)]
        works = [dist.isend(x, partner()) for x in flood]
        dist.send(torch.tensor([7.0]), partner(), tag=5)
        assert all(work.wait() for work in works)
    else:
        dist.recv(x := torch.zeros(1), partner(), tag=5)
        assert x.item() == 7
        assert resident_bytes() - before < MOST_GROWTH_BYTES
        receive_the_flood()


@pytest.mark.layouts("2+2", "a rank a host")
@on_world()
def test_large_calls_take_bounded_memory_though_a_rank_is_slow():
    x, y = torch.ones(32 * MIB), torch.ones(32 * MIB)
    before = status_bytes("VmHWM")
    calls = [
        lambda: dist.all_reduce(x, async_op=True),
        lambda: dist.reduce(x, LAST, async_op=True),
        lambda: dist.broadcast(x, FIRST, async_op=True),
        lambda: dist.all_to_all_single(y, x, async_op=True),
    ]
    if rank() == LAST:
        os.nice(10)
    for call in calls:
        call().wait()
    assert status_bytes("VmHWM") - before < 64 * MIB
    assert y.min() == y.max() >= SIZE


@contextlib.contextmanager
def soft_limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@contextlib.contextmanager
def spare_descriptors(count):
    with soft_limit(resource.RLIMIT_NOFILE, 256):
        fillers = []
        with contextlib.suppress(OSError):
            while True:
                fillers.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in fillers[:count]:
            os.close(descriptor)
        yield


def spare_threads(count):
    """Gives each new thread a huge stack, and leaves address space for only so many of those.

    RLIMIT_NPROC would not do: it does not bind root, and it counts the user's other processes.
    """
    stack_bytes, m_arena_max = 1024 * MIB, -8
    libc = ctypes.CDLL(None)
    libc.mallopt(m_arena_max, 1)  # Or else malloc would reserve address space for each thread.
    attributes = ctypes.create_string_buffer(128)
    assert libc.pthread_attr_init(attributes) == 0
    assert libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes)) == 0
    assert libc.pthread_setattr_default_np(attributes) == 0
    room = count * stack_bytes + stack_bytes * 9 // 10
    return soft_limit(resource.RLIMIT_AS, status_bytes("VmSize") + room)


def join_while_the_last_rank_is_short(shortage, folder):
    """Writes this rank's error, if it has one. The store is connected before the shortage."""
    if rank() == FIRST:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        post("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(wait_for("port")))
    _register.register()  # Or else PyTorch would open files to look for the backend.
    outcome = ""
    try:
        with shortage() if rank() == LAST else contextlib.nullcontext():
            join(store=store)
        dist.barrier()  # A rank may finish its set-up before another fails.
    except dist.DistBackendError as error:
        outcome = str(error)
    (folder / str(rank())).write_text(outcome)
    meet("the store is no longer needed")


@pytest.mark.parametrize(
    ("spare", "cause"), [(spare_threads, "thread"), (spare_descriptors, "descriptors|open files")]
)
def test_a_shortage_at_any_step_of_the_set_up_is_named_on_all_ranks(tmp_path, spare, cause):
    # An import during the shortage would need a descriptor too.
    for module in pkgutil.iter_modules(stretto.__path__):
        if module.name.startswith("_") and module.name != "__main__":
            import_module(f"stretto.{module.name}")
    for count in range(64):
        shortage = functools.partial(spare, count)
        body = functools.partial(join_while_the_last_rank_is_short, shortage, tmp_path)
        run_world(body, joined=False)
        errors = [(tmp_path / str(other)).read_text() for other in range(SIZE)]
        if not any(errors):
            assert count > 0
            return
        for error in errors:
            assert re.search("[Rr]ank 3", error) and re.search(cause, error), (count, errors)
    pytest.fail("the set-up never succeeded")


@pytest.mark.layouts("2+2", "3+1", "a rank a host")
@on_world(joined=False)
def test_a_rank_that_cannot_connect_is_named_on_all():
    if rank() == LAST:
        os.environ["GLOO_SOCKET_IFNAME"] = "missing0"
    with fails("rank 3 could not connect.*missing0"):
        join()


def census():
    maps = Path("/proc/self/maps").read_text().count("memfd:")
    return [len(list(Path(f"/proc/self/{name}").iterdir())) for name in ("fd", "task")], maps


@on_world()
def test_many_groups_leak_nothing():
    def use_a_group():
        stretto.all_reduce(torch.ones(1000), group=(group := dist.new_group()))
        dist.destroy_process_group(group)

    across_hosts = "STRETTO_PRETEND_HOSTS" in os.environ
    before = census()
    for _ in range(100 if across_hosts else 1000):
        use_a_group()
    assert census() == before
