"""stretto.failure, stretto.shrink and dist.shrink_group, after real deaths."""

import gc
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from world import (
    FIRST,
    KILLED,
    LAST,
    SIZE,
    TIMEOUT_SECONDS,
    all_but,
    arrive,
    die,
    fails,
    join,
    meet,
    on_world,
    post,
    rank,
    run_world,
    set_timeout,
    wait_for,
    wait_for_ranks,
)

import stretto


def check_members(group, expected):
    gathered = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, rank(), group=group)
    assert gathered == expected == dist.get_process_group_ranks(group)
    dist.all_reduce(x := torch.full((300_000,), float(rank())), group=group)
    assert torch.all(x == sum(expected))
    assert stretto.failure(group) is None


def check_that_ddp_trains(group, ranks):
    model = torch.nn.Linear(1, 1, bias=False)
    ddp = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    ddp(torch.tensor([[12.0 * rank()]])).sum().backward()
    assert model.weight.grad.item() == 12 * sum(ranks) / len(ranks)


def join_through_a_store_in_rank_0():
    """Returns after all ranks have joined."""
    if rank() == FIRST:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        post("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(wait_for("port")))
    join(store=store)
    meet("joined")


@on_world(leavers={FIRST: KILLED}, joined=False)
def test_ddp_goes_on_without_rank_0_and_its_store():
    join_through_a_store_in_rank_0()
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    loss = ddp(torch.ones(2)).sum()
    assert stretto.failure() is None
    meet("forward is over")
    if rank() == FIRST:
        die()
    with pytest.raises(RuntimeError) as raised:
        loss.backward()
    failure = stretto.failure()
    assert (failure.kind, failure.ranks) == ("rank_lost", [FIRST])
    assert "rank 0 died" in failure.message and failure.message in str(raised.value)
    group = stretto.shrink()
    check_members(group, [1, 2, 3])
    check_that_ddp_trains(group, [1, 2, 3])
    assert (dist.get_rank(), dist.get_rank(group)) == (rank(), rank() - 1)
    assert stretto.failure() == failure


@pytest.mark.parametrize("shrinks_world_twice", [False, True])
@on_world(leavers={1: KILLED, 2: KILLED})
def test_a_second_death_leads_to_a_second_shrink(shrinks_world_twice):
    if rank() == 1:
        die()
    group = stretto.shrink()  # No call has failed yet.
    assert stretto.failure().ranks == [1]
    check_members(group, [0, 2, 3])
    meet("checked", all_but(1))
    if rank() == 2:
        die()
    with fails('group "default_pg:shrunk", call 4: rank 2 died'):
        dist.barrier(group)
    assert stretto.failure(group).ranks == [2]
    check_members(stretto.shrink(None if shrinks_world_twice else group), [0, 3])


@pytest.mark.layouts("one host", "2+2")
@on_world(leavers={LAST: KILLED})
def test_a_death_that_one_group_has_noticed_counts_for_all_that_have_the_rank():
    noticing, unharmed = dist.new_group([1, 2, LAST]), dist.new_group([1, 2])
    meet("made")
    if rank() == LAST:
        die()
    if rank() != FIRST:
        with fails("rank 3 died"):
            dist.barrier(noticing)
        assert stretto.failure().ranks == [LAST] and stretto.failure(unharmed) is None
    check_members(stretto.shrink(), [0, 1, 2])
    if rank() != FIRST:
        check_members(unharmed, [1, 2])


@pytest.mark.layouts("one host")
@on_world(leavers={LAST: KILLED})
def test_a_death_does_not_count_for_the_rank_of_that_number_in_another_world():
    # Rank 3 is rank 1 of a second world, and so has the number of a living rank of the pair.
    pair = dist.new_group([FIRST, 1])
    if rank() in (FIRST, LAST):
        store = dist.PrefixStore("second", dist.distributed_c10d._get_default_store())
        second, _ = dist.distributed_c10d._new_process_group_helper(
            2, int(rank() == LAST), [], "stretto", store, "second", timeout=timedelta(seconds=60)
        )
    meet("made")
    if rank() == LAST:
        die()
    if rank() == FIRST:
        with fails("rank 1 died"):
            second.barrier().wait()
        assert stretto.failure(second).ranks == [1] and stretto.failure(pair) is None
    if rank() in (FIRST, 1):
        check_members(pair, [FIRST, 1])


@pytest.mark.parametrize("late", [FIRST, 2])
@on_world(leavers={LAST: KILLED})
def test_a_survivor_that_has_not_noticed_is_waited_for(late):
    if rank() == LAST:
        die()
    if rank() == late:
        time.sleep(1)
    with fails("rank 3 died"):
        dist.barrier()
    check_members(stretto.shrink(), [0, 1, 2])


@on_world(leavers={1: KILLED, LAST: KILLED})
def test_two_of_four_go_on_only_with_proof_of_a_death():
    if rank() in (1, LAST):
        die()
    if os.environ.get("STRETTO_PRETEND_HOSTS") != "a,b,c,d":
        check_members(stretto.shrink(), [0, 2])
        return
    for attempt in range(2):
        meet(f"attempt {attempt}", [0, 2])
        with fails("ranks 0, 2 cannot go on without a majority. There is no proof that ranks 1, 3"):
            stretto.shrink()


@on_world(leavers={1: 3, 2: 3, 3: 3})
def test_ranks_that_exit_prove_it_themselves_so_that_one_can_go_on():
    if rank() != FIRST:
        raise SystemExit(3)
    check_members(stretto.shrink(), [0])


@on_world()
def test_without_a_loss_it_raises_the_first_cause():
    with pytest.raises(ValueError, match="has not failed, and none of its ranks has been lost"):
        stretto.shrink()
    with fails() as first:
        dist.all_reduce(torch.ones(2 if rank() == 2 else 1))
    assert (stretto.failure().kind, stretto.failure().ranks) == ("mismatch", [2])
    with fails() as again:
        stretto.shrink()
    assert str(again.value) == str(first.value)


@pytest.mark.layouts("2+2")
@pytest.mark.engines("ucx")
@on_world(leavers={2: KILLED})
def test_a_rank_that_only_hangs_is_left_out_once_it_is_killed():
    set_timeout(0.5)
    if rank() == 2:
        wait_for_ranks("given up", all_but(2))
        die()
    for call in (dist.barrier, stretto.shrink):
        with fails("timed out after 0.5 s in barrier.. waiting for rank"):
            call()
    set_timeout(TIMEOUT_SECONDS)
    arrive("given up")
    check_members(stretto.shrink(), all_but(2))


@pytest.mark.layouts("one host", "2+2")
@on_world(leavers={LAST: KILLED})
def test_a_survivor_that_waits_in_a_healthy_group_gets_an_error_and_joins():
    pair = dist.new_group([0, 1], group_desc="tp")
    if rank() == LAST:
        die()
    if rank() == 1:
        with fails(r'deadlock: .*rank 0 waits in group "default_pg": shrink\(\), for rank 1'):
            dist.barrier(pair)
    check_members(stretto.shrink(), [0, 1, 2])


@pytest.mark.layouts("one host")
@on_world(leavers={LAST: KILLED})
def test_ranks_that_shrink_different_groups_are_in_a_deadlock():
    groups = [dist.new_group([0, 1, LAST]) for _ in range(2)]
    if rank() == LAST:
        die()
    if rank() < 2:
        # The first to raise leaves, which may let the other go on alone.
        try:
            assert stretto.shrink(groups[rank()]).size() == 1
        except dist.DistBackendError as error:
            post("raised", str(error))
            dist.destroy_process_group(groups[1 - rank()])
        assert "shrink: deadlock: " in wait_for("raised")


@pytest.mark.layouts("one host", "3+1")
@pytest.mark.parametrize("stopped", [FIRST, LAST])
def test_a_stopped_rank_is_left_out_and_does_not_go_on_alone(stopped):
    def body():
        if rank() == stopped:
            os.kill(os.getpid(), signal.SIGSTOP)
            with fails(f"rank {stopped} could not be reached, so ranks .* went on without it"):
                stretto.shrink()
            return
        pid = int(wait_for(f"started {stopped}"))
        check_members(stretto.shrink(), all_but(stopped))
        meet("shrunk", all_but(stopped))
        if rank() == 1:
            os.kill(pid, signal.SIGCONT)

    run_world(body)


@pytest.mark.layouts("one host", "2+2")
@on_world(leavers={LAST: KILLED})
def test_a_rank_that_is_interrupted_in_shrink_is_left_out():
    def interrupt_once_in_shrink(*_):
        if stretto.failure() is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    if rank() == LAST:
        die()
    if rank() == 1:
        signal.signal(signal.SIGALRM, interrupt_once_in_shrink)
        signal.setitimer(signal.ITIMER_REAL, 0.3, 0.3)
        with pytest.raises(KeyboardInterrupt):
            stretto.shrink()
        post("interrupted")
        return
    wait_for("interrupted")
    check_members(stretto.shrink(), [0, 2])


@pytest.mark.parametrize("flags", [0, 1])
@on_world(leavers={FIRST: KILLED, 2: KILLED}, joined=False)
def test_shrink_group_replaces_the_world_twice_without_a_store(flags):
    join_through_a_store_in_rank_0()
    for victim, rest in ((FIRST, [1, 2, 3]), (2, [1, 3])):
        place = dist.get_process_group_ranks(dist.group.WORLD).index(victim)
        if rank() == victim:
            die()
        with fails(f"rank {victim} died"):
            dist.barrier()
        assert stretto.failure().ranks == [place]
        group = dist.shrink_group([place], shrink_flags=flags)
        assert group is dist.group.WORLD and dist.get_rank() == rest.index(rank())
        check_members(None, rest)
        check_that_ddp_trains(None, rest)
        ends = dist.new_group([0, len(rest) - 1])
        if rank() in (rest[0], rest[-1]):
            dist.all_reduce(x := torch.tensor(rank()), group=ends)
            assert x.item() == rest[0] + rest[-1]
        meet(f"without {victim}", rest)


@on_world()
def test_shrink_group_takes_the_ranks_of_a_subgroup_and_a_timeout():
    group = dist.new_group([1, 2, 3], group_desc="dp")
    if rank() in (1, 3):
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timedelta(seconds=0.5)
        group = dist.shrink_group([1], group=group, pg_options=options)
        meet("shrunk", [1, 3])
    if rank() == 1:
        with fails('group "dp:shrunk", call 1: rank 1 timed out after 0.5 s'):
            dist.barrier(group)
        assert dist.get_process_group_ranks(group) == [1, 3]
        assert (stretto.failure(group).kind, stretto.failure(group).ranks) == ("timeout", [3])
    meet("timed out")
    dist.barrier()


def resources():
    gc.collect()
    arena = next(
        link for link in Path("/proc/self/fd").iterdir() if "memfd" in str(link.resolve())
    ).stat()
    counts = [len(list(Path("/proc/self", name).iterdir())) for name in ("fd", "task")]
    return [*counts, arena.st_blocks * 512]


@pytest.mark.layouts("one host", "2+2")
@on_world()
def test_repeated_recovery_leaks_nothing():
    def recover(times):
        for turn in range(times):
            group = dist.new_group()
            dist.barrier()
            if rank() != turn % SIZE:
                shrunk = stretto.shrink(group)
                check_members(shrunk, all_but(turn % SIZE))
                dist.destroy_process_group(shrunk)
            dist.destroy_process_group(group)
        del group
        dist.barrier()
        dist.destroy_process_group(dist.new_group())  # A set-up frees what peers have released.
        return resources()

    before, after = recover(8), recover(24)
    assert after[0] <= before[0] + 8 and after[1] <= before[1] + 4
    assert after[2] <= before[2] + 4_000_000


@pytest.mark.layouts("one host")
@on_world()
def test_groups_that_cannot_be_shrunk_are_refused():
    gloo, pair = dist.new_group(backend="gloo"), dist.new_group([0, 1])
    for function in (stretto.failure, stretto.shrink):
        with pytest.raises(ValueError, match="needs a group whose CPU tensors Stretto carries"):
            function(gloo)
        with pytest.raises(ValueError, match=r"must be a ProcessGroup or None, not \[1\]"):
            function([1])
    if rank() < 2:
        dist.destroy_process_group(pair)
    with pytest.raises(
        ValueError, match="has been destroyed" if rank() < 2 else "not in the group"
    ):
        stretto.shrink(pair)
