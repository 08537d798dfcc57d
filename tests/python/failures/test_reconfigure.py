"""PyTorch's enable_reconfigure, with which a group shrinks and grows in place."""

import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from world import KILLED, SIZE, die, fails, join, meet, on_world, post, rank, wait_for

import stretto

pytestmark = [
    pytest.mark.skipif(not hasattr(c10d, "_reconfigure"), reason="it came with PyTorch 2.14"),
    pytest.mark.layouts("one host", "2+2"),
]


def reconfigure(uuid, ranks, container=list, **options):
    """Those ranks swap their handles, and become the group in that order."""
    post(f"handle {uuid} {rank()}", c10d._get_reconfigure_handle())
    handles = container(wait_for(f"handle {uuid} {other}") for other in ranks)
    c10d._reconfigure(uuid, handles, **options).wait()


def check_members(ranks):
    assert (dist.get_rank(), dist.get_world_size()) == (ranks.index(rank()), len(ranks))
    gathered = [None] * len(ranks)
    dist.all_gather_object(gathered, rank())
    assert gathered == ranks
    assert stretto.all_reduce(torch.tensor([rank()])).item() == sum(ranks)
    assert stretto.failure() is None


@on_world(joined=False, leavers={1: KILLED})
def test_a_group_loses_a_rank_and_takes_in_a_new_process():
    if rank() == 3:
        wait_for("shrunk")
    join(enable_reconfigure=True)
    assert c10d._supports_reconfigure()
    with pytest.raises(RuntimeError, match="until its first reconfigure"):
        dist.barrier()
    if rank() != 3:
        reconfigure(1, [0, 1, 2])
        check_members([0, 1, 2])
        meet("checked", [0, 1, 2])
        if rank() == 1:
            die()
        with fails("rank 1 died"):
            dist.barrier()
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        assert backend.get_error().name == "REMOTE_ERROR"
        reconfigure(2, [0, 2], set)
        check_members([0, 2])
        assert backend.get_error().name == "SUCCESS"
        meet("checked again", [0, 2])
        post("shrunk")
    reconfigure(3, [3, 2, 0])
    check_members([3, 2, 0])
    pair = dist.new_group([0, 2])
    if rank() != 2:
        dist.all_reduce(x := torch.tensor(rank()), group=pair)
        assert x.item() == 3


@on_world(joined=False)
def test_wrong_handles_lose_nothing_and_a_failed_attempt_can_be_repeated():
    join(enable_reconfigure=True)
    everybody = list(range(SIZE))
    reconfigure(1, everybody)
    own = c10d._get_reconfigure_handle()
    for handles, complaint in [
        ([], "own handle is not among the 0 given"),
        ([own, own], "is listed twice"),
        ([own, "gloo:0:0:0:"], '"gloo:0:0:0:" is not the handle of a Stretto group'),
    ]:
        with pytest.raises(ValueError, match=complaint):
            c10d._reconfigure(2, handles)
    check_members(everybody)
    pending = dist.irecv(torch.ones(1), (rank() + 1) % SIZE)
    meet("checked")
    if rank() == 0:
        with fails("timed out after 0.3 s waiting for rank 1"):
            c10d._reconfigure(3, [own, "stretto:0001:1"], timeout=timedelta(seconds=0.3))
        assert stretto.failure() is not None
    reconfigure(4, everybody)
    with fails():
        pending.wait()
    check_members(everybody)


@on_world(joined=False)
def test_repeated_reconfiguring_leaks_no_thread_or_descriptor():
    def count_after(uuids):
        for uuid in uuids:
            reconfigure(uuid, range(SIZE))
            check_members(list(range(SIZE)))
            meet(f"checked {uuid}")
        time.sleep(0.2)
        return [len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")]

    join(enable_reconfigure=True)
    before, after = count_after(range(3)), count_after(range(3, 13))
    assert after[0] <= before[0] + 8 and after[1] <= before[1] + 4


@pytest.mark.layouts("one host")
@on_world()
def test_an_ordinary_group_refuses():
    assert not c10d._supports_reconfigure()
    with pytest.raises(RuntimeError, match="not made with enable_reconfigure=True"):
        c10d._reconfigure(1, ["stretto:0000:1"])
