"""Every call of torch.distributed, against results computed in one process."""

import functools
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, is_forwarded, on_ranks, reduce_scatter_single, run_ranks
from tensors import FLOATS, same, values
from torch.distributed import ReduceOp
from torch.testing import assert_close

INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
MOVED_ONLY = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2]


def fold(operation, tensors):
    """In rank order, with half floats widened and rounded once."""
    dtype = tensors[0].dtype
    wide = [tensor.float() if dtype in FLOATS[:2] else tensor for tensor in tensors]
    return functools.reduce(operation, wide).to(dtype)


def call(asynchronous, function, *arguments, **options):
    work = function(*arguments, **options, async_op=asynchronous)
    if asynchronous:
        assert work.wait()
        assert work.is_completed() or is_forwarded()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_collectives_at_small_and_large_sizes(size, asynchronous):
    do = functools.partial(call, asynchronous)

    def body(rank, size):
        root = size - 1
        for count in (0, 1, 9, 5000, 150_001):
            inputs = [values(peer, size, count) for peer in range(size)]
            own, total = inputs[rank], fold(torch.add, inputs)
            do(dist.all_reduce, x := own.clone())
            same(x, total)
            do(dist.reduce, x := own.clone(), root)
            if rank == root or not is_forwarded():
                same(x, total if rank == root else own)
            do(dist.broadcast, x := own.clone(), root)
            same(x, inputs[root])
            do(all_gather_single, x := torch.empty(size * size, count), own)
            same(x, torch.cat(inputs))
            do(dist.all_gather, xs := [torch.empty_like(own) for _ in inputs], own)
            same(xs, inputs)
            xs = [torch.empty_like(own) for _ in inputs] if rank == root else None
            do(dist.gather, own, xs, root)
            same(xs, inputs if rank == root else None)
            do(dist.scatter, x := torch.empty(count), list(own) if rank == root else None, root)
            same(x, inputs[root][rank])
            do(reduce_scatter_single, x := torch.empty(count), own.flatten())
            same(x, total[rank])
            do(dist.reduce_scatter, x := torch.empty(count), list(own))
            same(x, total[rank])
            do(dist.all_to_all_single, x := torch.empty_like(own), own)
            same(x, torch.stack(inputs)[:, rank])
            if torch.__version__ >= "2.14" or not is_forwarded():  # Gloo lacks it in old releases.
                do(dist.all_to_all, xs := list(torch.empty_like(own)), list(own))
                same(xs, [tensor[rank] for tensor in inputs])
            do(dist.barrier)

    run_ranks(size, body)


@pytest.mark.not_forwarded("Gloo lacks the call")
@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="not in this PyTorch")
@on_ranks(2)
def test_gather_into_one_tensor():
    out = torch.zeros(2, 3) if dist.get_rank() == 1 else None
    dist.gather_single(values(dist.get_rank(), 3), out, 1)
    same(out, torch.stack([values(0, 3), values(1, 3)]) if dist.get_rank() == 1 else None)


@pytest.mark.not_forwarded("Gloo lacks some, and loses NaNs")
@on_ranks(3)
def test_every_reduction_of_every_dtype():
    rank = dist.get_rank()
    common = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for dtype in [*FLOATS, *INTEGERS, torch.bool]:
        inputs = [values(peer, 3001, dtype=dtype) for peer in range(3)]
        if dtype in FLOATS:
            inputs[1][5] = float("nan")
        for op, operation in (common if dtype in FLOATS else common | bitwise).items():
            dist.all_reduce(x := inputs[rank].clone(), op)
            same(x, fold(operation, inputs))
    for dtype in FLOATS:
        inputs = [values(peer, 3001, dtype=dtype) for peer in range(3)]
        wide = [tensor.to(torch.promote_types(dtype, torch.float32)) for tensor in inputs]
        dist.all_reduce(x := inputs[rank].clone(), ReduceOp.AVG)
        scaled_first = dtype == torch.float16 and os.environ.get("STRETTO_PRETEND_HOSTS")
        same(x, (sum(wide) / 3).to(dtype), atol=0.004 if scaled_first else 0)
        factor = rank + 0.5 if rank else torch.tensor([0.5])
        dist.all_reduce(x := inputs[rank].clone(), dist._make_nccl_premul_sum(factor))
        same(x, sum(tensor * (peer + 0.5) for peer, tensor in enumerate(wide)).to(dtype))
    for dtype in (torch.complex64, torch.complex128):
        inputs = [values(peer, 3, 5, dtype=dtype) for peer in range(3)]
        dist.all_reduce(x := inputs[rank].clone())
        same(x, sum(inputs))
        reduce_scatter_single(
            x := torch.empty(5, dtype=dtype), inputs[rank].flatten(), ReduceOp.PRODUCT
        )
        assert_close(x, fold(torch.mul, inputs)[rank])
    dist.all_reduce(x := torch.full((3,), 2**31, dtype=torch.uint64))
    assert x.tolist() == [3 * 2**31] * 3


@pytest.mark.not_forwarded("it is about Stretto's sums")
@on_ranks(2)
def test_the_denormal_mode_of_one_rank_changes_no_bits():
    x = torch.full((100,), 1e-40)
    expected = x + x
    torch.set_flush_denormal(dist.get_rank() == 0)
    dist.all_reduce(x)
    same(x.view(torch.int32), expected.view(torch.int32))


@pytest.mark.not_forwarded("Gloo lacks these dtypes")
@on_ranks(2)
def test_any_dtype_moves_bit_for_bit():
    for dtype in [*MOVED_ONLY, torch.uint16, torch.bits16, torch.complex128]:
        raw = [values(peer, 4, 32, dtype=torch.uint8) for peer in range(2)]
        x = raw[dist.get_rank()].clone()
        dist.broadcast(x.view(dtype).t(), 1)
        same(x, raw[1])


@pytest.mark.not_forwarded("Gloo refuses uneven lists")
@on_ranks(3)
def test_uneven_lists_and_splits():
    rank = dist.get_rank()
    for scale in (1, 40_000):
        counts = [2 * scale, 0, 3 * scale + 1]
        parts = [values(peer, count) for peer, count in enumerate(counts)]
        dist.all_gather(xs := [torch.empty(count) for count in counts], parts[rank])
        same(xs, parts)
        dist.reduce_scatter(x := torch.empty(counts[rank]), parts, ReduceOp.MAX)
        same(x, parts[rank])
        sent = [[values(3 * a + b, (a + 2 * b) % 3 * scale, 2) for b in range(3)] for a in range(3)]
        mine = [row[rank] for row in sent]
        x = torch.empty_like(torch.cat(mine))
        dist.all_to_all_single(x, torch.cat(sent[rank]), [*map(len, mine)], [*map(len, sent[rank])])
        same(x, torch.cat(mine))
        dist.all_to_all(xs := [torch.empty_like(tensor) for tensor in mine], sent[rank])
        same(xs, mine)


@on_ranks(3)
def test_sparse_all_reduce():
    rank = dist.get_rank()
    dense = [values(peer, 6, 4) * (values(peer, 6, 1) > 0) * (peer != 1) for peer in range(3)]
    for sparse_dimensions in (1, 2):
        dist.all_reduce(x := dense[rank].to_sparse(sparse_dimensions))
        assert_close(x.to_dense(), sum(dense))
    if is_forwarded():  # Gloo only sums them.
        return
    repeated = torch.sparse_coo_tensor([[1, 1, rank]], [1.0, 2.0, 3.0], (3,), check_invariants=True)
    (result,) = dist.all_reduce(repeated, ReduceOp.AVG, async_op=True).get_future().wait()
    assert result.to_dense().tolist() == [1, 4, 1]


@on_ranks(3)
def test_point_to_point():
    rank = dist.get_rank()
    after, before = (rank + 1) % 3, (rank - 1) % 3
    for count in (0, 5, 300_000):
        x = torch.empty(count)
        batch = [
            dist.P2POp(dist.isend, values(rank, count), after),
            dist.P2POp(dist.irecv, x, before),
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(x, values(before, count))
    sends = [dist.isend(torch.tensor([tag]), after, tag=tag) for tag in (1, 2)]
    for tag in (2, 1):
        source = dist.recv(x := torch.tensor([0]), tag=tag)
        assert (source, x.item()) == (before, tag)
    assert all(work.wait() for work in sends)


@on_ranks(3)
def test_objects_subgroups_and_monitored_barrier():
    rank = dist.get_rank()
    dist.all_gather_object(everyone := [None] * 3, {"rank": "x" * rank})
    assert everyone == [{"rank": "x" * peer} for peer in range(3)]
    dist.scatter_object_list(own := [None], ["a", "bb", 3] if rank == 1 else None, 1)
    assert own == [["a", "bb", 3][rank]]
    ends, alone = dist.new_group([0, 2]), dist.new_subgroups(1)[0]
    dist.all_reduce(x := torch.tensor([rank]), group=alone)
    if rank != 1:
        dist.broadcast(x, 2, group=ends)
    assert x.item() == (1 if rank == 1 else 2)
    dist.monitored_barrier()


@pytest.mark.skipif(torch.__version__ < "2.15", reason="PyTorch splits only GPU groups")
@on_ranks(3)
def test_split_group():
    group = dist.split_group(split_ranks=[[0, 2]])
    if dist.get_rank() != 1:
        dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]), group=group)
        assert x.item() == 4


@pytest.mark.not_forwarded("Gloo has its own threads")
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@on_ranks(1)
def test_large_calls_borrow_pytorchs_threads():
    x, out = values(0, 1_000_003), torch.zeros(1_000_003)
    torch.set_num_threads(2)
    group = dist.new_group()
    threads = set(Path("/proc/self/task").iterdir())
    all_gather_single(out, x, group)
    started = set(Path("/proc/self/task").iterdir()) - threads
    assert [(thread / "comm").read_text().startswith("stretto") for thread in started] == [False]
    same(out, x)


@pytest.mark.not_forwarded("the inner backend refuses in its own words")
@on_ranks(2)
def test_a_bad_argument_is_quoted_before_anything_is_sent():
    x, group = torch.ones(4), dist.group.WORLD
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    cases = {
        "root 5 is out of range": lambda: group.broadcast(x, 5),
        "peer 2 is out of range": lambda: group.send([x], 2, 0),
        "tag -1 is negative": lambda: dist.isend(x, 1, tag=-1),
        "band is not defined for float32": lambda: dist.all_reduce(x, ReduceOp.BAND),
        "sum is not defined for float8_e5m2": lambda: dist.all_reduce(x.to(torch.float8_e5m2)),
        "max is not defined for sparse": lambda: dist.all_reduce(x.to_sparse(), ReduceOp.MAX),
        r"splits \[1, 2\] must be": lambda: dist.all_to_all_single(x.clone(), x, [2, 2], [1, 2]),
        r"splits \[5, -1\] must be": lambda: dist.all_to_all_single(x.clone(), x, [5, -1], [2, 2]),
        "3 rows do not divide": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "the output has 7 elements": lambda: all_gather_single(torch.ones(7), x),
        "the list has 3 tensors": lambda: dist.all_gather([x.clone()] * 3, x),
        "own part has 4 elements": lambda: dist.all_gather([torch.ones(3), torch.ones(3)], x),
        "float32 and float64": lambda: all_gather_single(torch.ones(8).double(), x),
        "elements share memory": lambda: dist.all_reduce(torch.ones(1).expand(4)),
        "storage was freed": lambda: dist.all_reduce(freed),
    }
    for message, bad_call in cases.items() if dist.get_rank() == 0 else ():
        with pytest.raises(ValueError, match=message):
            bad_call()
    dist.all_reduce(x)
    assert x.eq(2).all()
