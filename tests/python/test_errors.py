"""Mistakes, dead ranks, interrupts and exits, as a PyTorch program meets them."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import finish, on_ranks, scripts
from torch.distributed import DistBackendError

import stretto


def wait_for(file):
    while not file.exists():
        time.sleep(0.01)


@on_ranks(4)
def test_a_mismatch_is_named_on_every_rank_and_other_groups_go_on():
    group = dist.new_group(group_desc="dp")
    dist.barrier(group)
    message = (
        'group "dp", call 2: rank 1 called all_reduce(float32[300], sum), '
        "but ranks 0, 2-3 called all_reduce(float32[512], sum)"
    )
    x = torch.ones(300 if dist.get_rank() == 1 else 512)
    for _first_and_refused in range(2):
        with pytest.raises(DistBackendError) as caught:
            dist.all_reduce(x, group=group)
        assert str(caught.value) == message
    assert x.eq(1).all()
    dist.all_reduce(x[:300])
    assert x[0] == 4


def sparse(rank):
    return torch.ones(3 + rank).to_sparse()


def coalesced(rank):
    with dist._coalescing_manager():
        for _ in range(2 + rank):
            dist.all_reduce(torch.ones(2))


MISMATCHES = {
    r"float16\[4\].*bfloat16\[4\]": lambda rank: dist.all_reduce(
        torch.ones(4, dtype=(torch.float16, torch.bfloat16)[rank]), async_op=True
    ).wait(),
    "root 0.*root 1": lambda rank: (
        dist.broadcast(torch.ones(1), rank, async_op=True).get_future().wait()
    ),
    "rank 0 sends 3 elements to rank 1, but rank 1 expects 2": lambda rank: dist.all_to_all_single(
        torch.ones(3 + rank), torch.ones(4), [1 + rank, 2], [1 + rank, 3 - rank]
    ),
    "STRETTO_LOOSE_DTYPES=1 allows this": lambda rank: dist.broadcast(
        torch.ones(1, dtype=(torch.float32, torch.int32)[rank]), 0
    ),
    r"rank 1 has shape \[4\]": lambda rank: dist.all_reduce(sparse(rank)),
    "a sparse all_reduce": lambda rank: dist.all_reduce(sparse(1) if rank else torch.ones(4)),
    "with more tensors to follow": coalesced,
    r"recv\(float32\[2\].*send\(float32\[3\]": lambda rank: (
        dist.recv(torch.ones(2), 0) if rank else dist.send(torch.ones(3), 1),
        dist.barrier(),
    ),
}


@pytest.mark.parametrize("message", MISMATCHES)
@on_ranks(2)
def test_each_kind_of_mismatch(message):
    with pytest.raises(DistBackendError, match=message):
        MISMATCHES[message](dist.get_rank())


@on_ranks(3, killed=[2])
def test_a_killed_rank_is_named_though_its_loader_lives_and_survivors_go_on():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    batches = iter(torch.utils.data.DataLoader(torch.ones(100, 2), num_workers=1))
    loss = model(next(batches)).sum()
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="rank 2 died"):
        loss.backward()
    with pytest.raises(DistBackendError, match="set-up: rank 2 died"):
        dist.new_group()
    dist.all_reduce(x := torch.ones(1), group=dist.new_group([0, 1]))
    assert x.item() == 2


@on_ranks(2)
def test_a_deadlock_is_spelled_out_on_both_ranks():
    a, b = dist.new_group(group_desc="a"), dist.new_group(group_desc="b")
    cycle = 'deadlock: rank 0 waits in group "a", call 1.*; rank 1 waits in group "b", call 1'
    with pytest.raises(DistBackendError, match=cycle):
        dist.all_reduce(torch.ones(1), group=(a, b)[dist.get_rank()])
    with pytest.raises(DistBackendError, match=r"deadlock: rank 0 waits in .* recv\("):
        dist.recv(torch.ones(1), 1 - dist.get_rank())


def test_a_deadlock_that_another_thread_can_break_is_only_printed(capfd):
    @on_ranks(2)
    def check():
        a, b = dist.new_group(), dist.new_group()
        if dist.get_rank() == 0:
            threading.Timer(2, dist.barrier, [b]).start()
        else:
            dist.barrier(b)
        dist.barrier(a)

    check()
    assert "deadlock, unless another thread makes the awaited call" in capfd.readouterr().err


@on_ranks(3)
def test_timeouts_name_the_absent(tmp_path):
    short = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 2:
        return wait_for(tmp_path / "1"), wait_for(tmp_path / "0")
    with pytest.raises(
        DistBackendError, match=r"timed out after 0.5 s in barrier\(\) waiting for rank"
    ):
        dist.monitored_barrier(timeout=timedelta(seconds=0.5))
    never_used = 'stream "lonely" has never been used by rank 2'
    with pytest.raises(DistBackendError, match=never_used), stretto.Stream("lonely"):
        dist.barrier(short)
    (tmp_path / str(dist.get_rank())).touch()


@on_ranks(2)
def test_a_waits_own_limit_outranks_the_groups_and_its_expiry_harms_nothing(tmp_path):
    group = dist.new_group(timeout=timedelta(seconds=1))
    if dist.get_rank() == 1:
        wait_for(tmp_path / "expired")
        return dist.send(torch.ones(1), 0, group)
    work = dist.irecv(x := torch.zeros(1), 1, group)
    with pytest.raises(DistBackendError, match="The call goes on"):
        work.wait(timedelta(seconds=1.3))
    (tmp_path / "expired").touch()
    assert work.wait(timedelta(seconds=60))
    assert x.item() == 1


@on_ranks(2)
def test_abort_releases_waiters_and_the_world_can_be_made_again(tmp_path):
    rank = dist.get_rank()
    if rank == 1:
        threading.Timer(0.1, dist.group.WORLD.abort).start()
    with pytest.raises(DistBackendError, match="aborted by rank 1"):
        dist.recv(torch.ones(1), 1 - rank)
    store = dist.FileStore(str(tmp_path / "store"), -1)
    for _same_keys_each_time in range(3):
        dist.destroy_process_group()
        dist.init_process_group("stretto", store=store, rank=rank, world_size=2)
        dist.all_reduce(x := torch.ones(1))
        assert x.item() == 2


WAITS = {
    "a blocking call": lambda: dist.all_reduce(torch.ones(1)),
    "a handle": lambda: dist.irecv(torch.ones(1), 1).wait(),
    "a future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "set-up": dist.new_group,
}


@pytest.mark.parametrize("name", WAITS)
@on_ranks(2)
def test_ctrl_c_ends_any_wait(name, tmp_path):
    if dist.get_rank() == 1:
        return wait_for(tmp_path / "over")
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        try:
            WAITS[name]()
        finally:
            time.sleep(0.01)  # A future reports its error first.
    (tmp_path / "over").touch()


@on_ranks(2)
def test_a_signal_handler_may_call_while_the_program_waits(tmp_path):
    inner = torch.tensor([10])
    if dist.get_rank() == 0:
        signal.signal(
            signal.SIGALRM, lambda *_: ((tmp_path / "in").touch(), dist.all_reduce(inner))
        )
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    else:
        wait_for(tmp_path / "in")
    dist.all_reduce(outer := torch.tensor([1]))
    if dist.get_rank() == 1:
        dist.all_reduce(inner)
    assert (outer.item(), inner.item()) == (2, 20)


@on_ranks(2)
def test_a_forked_child_gets_an_error_and_harms_nothing():
    x = stretto.empty(100).fill_(1)
    if (child := os.fork()) == 0:
        try:
            dist.all_reduce(x.add_(5))
        except DistBackendError as error:
            dist.destroy_process_group()
            os._exit(int("forked child" not in str(error)))
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    dist.all_reduce(x)
    assert x.eq(2).all()


@on_ranks(2)
def test_destroying_a_group_finishes_its_collectives_for_a_late_peer():
    time.sleep(1.5 * dist.get_rank())
    dist.all_reduce(x := torch.ones(1_000_000), async_op=True)
    dist.destroy_process_group()
    assert x.eq(2).all()


def census():
    maps = Path("/proc/self/maps").read_text().count("memfd:")
    return [len(list(Path(f"/proc/self/{name}").iterdir())) for name in ("fd", "task")], maps


def is_serving_a_peer():
    """Whether this process has yet to close a connection through which it gave its memory."""
    own = {link.resolve().name for link in Path("/proc/self/fd").iterdir()}
    for line in Path("/proc/net/unix").read_text().splitlines():
        *_, state, inode, name = line.split()
        if name.startswith("@stretto-") and state == "03" and f"socket:[{inode}]" in own:
            return True
    return False


@on_ranks(2)
def test_a_thousand_groups_leak_nothing():
    while is_serving_a_peer():
        time.sleep(0.01)
    before = census()
    for _ in range(1000):
        stretto.all_reduce(torch.ones(1000), group=(group := dist.new_group()))
        dist.destroy_process_group(group)
    assert census() == before


def test_exit_is_clean_with_work_in_flight_a_blocked_thread_and_a_late_handler(tmp_path):
    code = """
        import atexit, threading
        atexit.register(lambda: (dist.all_reduce(x := torch.ones(1)), print("late", x.item())))
        join()
        other = dist.new_group()
        never_sent = (torch.ones(1), 1 - rank, other)
        threading.Thread(target=dist.recv, args=never_sent, daemon=True).start()
        dist.irecv(torch.ones(1), 1 - rank)
        dist.all_reduce(torch.ones(5_000_000), async_op=True).get_future().then(lambda f: f.value())
        if rank == 0:
            dist.barrier(other, async_op=True).get_future().then(lambda f: None)
    """
    with scripts(tmp_path, code) as ranks:
        for process in ranks:
            status, output = finish(process)
            assert (status, output.splitlines()[0]) == (0, "late 2.0"), output


def test_a_send_outlives_its_sender_and_an_exception_counts_as_a_crash(tmp_path):
    code = """
        join()
        if rank == 1:
            dist.send(torch.full((100,), 7.0), 0)
            raise ValueError("a bug")
        while rank == 2 or not (folder / "rank 1 is gone").exists():
            time.sleep(0.01)
        print(dist.recv(x := torch.zeros(100)), x.sum().item())
        dist.recv(x)
    """
    with scripts(tmp_path, code, size=3) as ranks:
        assert finish(ranks[1])[0] == 1
        (tmp_path / "rank 1 is gone").touch()
        output = finish(ranks[0])[1]
    assert output.startswith("1 700.0")
    assert "rank 1 exited with an error" in output


def test_the_stores_own_rank_is_named_when_it_dies_during_a_later_set_up(tmp_path):
    code = """
        if rank == 0:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            (folder / "draft").write_text(str(store.port))
            (folder / "draft").rename(folder / "port")
        else:
            while not (folder / "port").exists():
                time.sleep(0.01)
            store = dist.TCPStore("127.0.0.1", int((folder / "port").read_text()))
        dist.init_process_group("stretto", store=store, rank=rank, world_size=2)
        if rank == 0:
            if os.fork() == 0:
                while folder.exists() and not (folder / "over").exists():
                    time.sleep(0.05)
                os._exit(0)
            os.kill(os.getpid(), 9)
        dist.new_group()
    """
    with scripts(tmp_path, code) as ranks:
        try:
            assert "set-up: rank 0 died" in finish(ranks[1])[1]
        finally:
            (tmp_path / "over").touch()
