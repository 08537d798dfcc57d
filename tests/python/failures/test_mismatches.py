"""Ranks that disagree about a call."""

import pytest
import torch
import torch.distributed as dist
from world import FIRST, LAST, SIZE, fails, meet, on_world, rank


@on_world()
def test_a_mismatch_is_named_on_every_rank_and_other_groups_go_on():
    group = dist.new_group(group_desc="dp")
    dist.barrier(group)
    message = (
        'group "dp", call 2: rank 1 called all_reduce(float32[300], sum), '
        "but ranks 0, 2-3 called all_reduce(float32[512], sum)"
    )
    x = torch.ones(300 if rank() == 1 else 512)
    for _first_and_refused in range(2):
        with fails() as caught:
            dist.all_reduce(x, group=group)
        first_line, sites = str(caught.value).split("\n")
        assert first_line == message
        assert sites.startswith("  ranks 0-3 called from test_mismatches.py:")
    assert x.eq(1).all()
    dist.all_reduce(x[:300])
    assert x[0] == SIZE


# In each of these calls, the rank for which `odd` is true differs from the others.
def half_floats(odd):
    x = torch.ones(4, dtype=torch.float16 if odd else torch.bfloat16)
    dist.all_reduce(x, async_op=True).wait()


def roots(odd):
    dist.broadcast(torch.ones(1), 0 if odd else 1, async_op=True).get_future().wait()


def large_sizes(odd):
    dist.all_reduce(torch.ones(500_000 + odd))


def splits(odd):
    sent = [3 if odd else 2, 2, 2, 2]
    dist.all_to_all_single(torch.ones(8), torch.ones(sum(sent)), [2] * SIZE, sent)


def dtypes_of_one_size(odd):
    dist.broadcast(torch.ones(1, dtype=torch.int32 if odd else torch.float32), 0)


def sparse_shapes(odd):
    dist.all_reduce(torch.ones(4 if odd else 3).to_sparse())


def sparse_and_dense(odd):
    dist.all_reduce(torch.ones(4).to_sparse() if odd else torch.ones(4))


def coalesced(odd):
    with dist._coalescing_manager():
        for _ in range(3 if odd else 2):
            dist.all_reduce(torch.ones(2))


def coalesced_with_equal_totals(odd):
    with dist._coalescing_manager():
        for count in (1, 3, 2) if odd else (1, 2, 3):
            dist.all_reduce(torch.ones(count))


def message_sizes(odd):
    if odd:
        dist.recv(torch.ones(2), FIRST)
    elif rank() == FIRST:
        dist.send(torch.ones(3), LAST)
    dist.barrier()


MISMATCHES = {
    half_floats: r"\(float16\[4\].*bfloat16\[4\]",
    roots: "root 0.*root 1",
    large_sizes: r"rank 3 called all_reduce\(float32\[500001\].*ranks 0-2 called",
    splits: "rank 3 sends 3 elements to rank 0, but rank 0 expects 2",
    dtypes_of_one_size: "STRETTO_LOOSE_DTYPES=1 allows this",
    sparse_shapes: r"rank 3 has shape \[4\]",
    sparse_and_dense: "a sparse all_reduce",
    coalesced: "with more tensors to follow",
    coalesced_with_equal_totals: r"rank 3 called all_reduce\(float32\[3\].*float32\[2\]",
    message_sizes: r"recv\(float32\[2\].*send\(float32\[3\]",
}


@pytest.mark.parametrize("call", MISMATCHES)
@on_world()
def test_each_kind_of_mismatch(call):
    with fails(MISMATCHES[call]):
        call(odd=rank() == LAST)


@pytest.mark.parametrize("last_sender", [1, 3])
@on_world()
def test_sends_and_receives_share_one_count_wherever_their_peers_are(last_sender):
    x = torch.ones(4)
    if rank() == 2:
        for peer in (0, 1, 3):
            dist.recv(x, peer)
            dist.send(x, peer)
    else:
        dist.send(x, 2)
        dist.recv(x, 2)
    meet("six calls are over")
    if rank() == last_sender:
        dist.send(torch.ones(3), 2)
    if rank() == 2:
        with fails("point-to-point call 7: rank 2 called recv"):
            dist.recv(x, last_sender)
