"""Streams, the lifetime of buffers, and the fused and zero-copy all-reduce."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, on_ranks, reduce_scatter_single, run_ranks
from tensors import FLOATS, same, values
from test_clients import is_shared

import stretto


def test_streams_nest_belong_to_one_thread_and_need_a_name():
    with stretto.Stream("outer"):
        with stretto.Stream("inner") as inner, ThreadPoolExecutor() as pool:
            assert stretto.Stream.current() == inner == stretto.Stream("inner")
            assert pool.submit(stretto.Stream.current).result() is None
        assert stretto.Stream.current().name == "outer"
    assert stretto.Stream.current() is None
    with pytest.raises(ValueError, match="1 to 200 bytes"):
        stretto.Stream("")
    with pytest.raises(TypeError, match="not 3"):
        stretto.Stream(3)


@on_ranks(2)
def test_streams_match_by_name_in_any_order_and_from_any_thread():
    order = [1, 2, 3] if dist.get_rank() == 0 else [3, 2, 1]

    def total(number, **options):
        with stretto.Stream(f"table {number}"):
            return (x := torch.full((50_000,), number)), dist.all_reduce(x, **options)

    for number, (x, work) in zip(order, [total(n, async_op=True) for n in order], strict=True):
        work.wait()
        assert x.eq(2 * number).all()
    with ThreadPoolExecutor(3) as pool:
        assert [x[0].item() for x, _ in pool.map(total, order)] == [2 * n for n in order]


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, started):
        ctx.stream, ctx.started = stretto.Stream.current(), started
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        with ctx.stream:
            work = dist.all_reduce(total := gradient.clone(), async_op=True)
        ctx.started.append((ctx.stream.name, work, total))
        return gradient, None


@on_ranks(2)
def test_backward_overlaps_collectives_that_the_ranks_graphs_order_differently(tmp_path):
    rank, started, loss = dist.get_rank(), [], 0
    names = ["users", "items"][:: 1 if rank == 0 else -1]
    for name in names:
        with stretto.Stream(name):
            output = SumGradient.apply(torch.ones(5, requires_grad=True), started)
        loss = loss + (output * (rank + 1) * (10 if name == "items" else 1)).sum()
    while rank == 1 and not (tmp_path / "backward is over").exists():
        time.sleep(0.01)
    loss.backward()
    (tmp_path / "backward is over").touch()
    assert [name for name, _, _ in started] == names[::-1]
    for name, work, total in started:
        work.wait()
        assert total.eq(30 if name == "items" else 3).all()


@on_ranks(2)
def test_a_callback_runs_on_the_stream_it_was_attached_on():
    time.sleep(0.1 * dist.get_rank())
    with stretto.Stream("s"):
        work = dist.all_reduce(torch.ones(1), async_op=True)
        inside = dist.barrier(async_op=True).get_future().then(lambda _: stretto.Stream.current())
    outside = work.get_future().then(lambda _: stretto.Stream.current())
    assert (inside.wait(), outside.wait()) == (stretto.Stream("s"), None)


def out(count):
    return torch.empty(count * 50_000)


CALLS_WITH_AN_INPUT = {
    "all_gather": lambda x: all_gather_single(out(4), x, async_op=True),
    "reduce_scatter": lambda x: reduce_scatter_single(out(1), x, async_op=True),
    "all_to_all": lambda x: dist.all_to_all_single(out(2), x, async_op=True),
    "scatter": lambda x: dist.scatter(
        out(2), [x, x] if dist.get_rank() == 0 else None, 0, async_op=True
    ),
    "gather": lambda x: dist.gather(
        x, [out(2), out(2)] if dist.get_rank() == 1 else None, 1, async_op=True
    ),
    "send": lambda x: dist.isend(x, 1) if dist.get_rank() == 0 else dist.irecv(out(2), 0),
}


@pytest.mark.parametrize("name", CALLS_WITH_AN_INPUT)
@on_ranks(2)
def test_inputs_live_until_the_wait_or_else_until_the_next_call(name):
    gc.disable()
    for waits in (True, False):
        x = torch.ones(100_000)
        alive = weakref.ref(x.untyped_storage())
        work = CALLS_WITH_AN_INPUT[name](x)
        del x
        if dist.get_rank() == 0:
            assert alive() is not None
        while not (waits and work.wait()) and not work.is_completed():
            time.sleep(0.001)
        if not waits:
            dist.barrier()
        assert alive() is None


@on_ranks(2)
def test_outputs_live_as_long_as_the_handle_and_dropped_work_goes_at_shutdown():
    gc.disable()
    work = dist.broadcast(x := torch.ones(10), 0, async_op=True)
    alive = weakref.ref(x.untyped_storage())
    del x
    work.wait()
    assert alive() is not None
    del work
    assert alive() is None
    dist.all_reduce(x := torch.ones(1_000_000), async_op=True)
    alive = weakref.ref(x.untyped_storage())
    del x
    dist.destroy_process_group()
    assert alive() is None


@pytest.mark.parametrize("size", [1, 2, 3])
def test_fused_has_the_bits_of_all_reduce_then_add_in_any_mix_of_memory(size):
    def body(rank, size):
        for dtype in [*FLOATS, torch.int32, torch.complex64]:
            for count in (0, 7, 70_001):
                original, residual = (
                    values(rank, count, dtype=dtype),
                    values(9 + rank, count, dtype=dtype),
                )
                dist.all_reduce(total := original.clone())
                for shared_on in ({}, {0}, range(size)):
                    x = (
                        stretto.empty(count + 3, dtype=dtype)[3:]
                        if rank in shared_on
                        else original.clone()
                    )
                    same(stretto.all_reduce(x.copy_(original), residual=residual), total + residual)
                    same(x, original)
                    assert stretto.all_reduce(x, residual=residual, out=x) is x
                    same(x, total + residual)
                    same(
                        stretto.all_reduce(original, residual=x.copy_(residual), out=x),
                        total + residual,
                    )
                    dist.all_reduce(x.copy_(original)) if rank else stretto.all_reduce(
                        x.copy_(original), out=x
                    )
                    same(x, total)

    run_ranks(size, body)


@on_ranks(2)
def test_fused_takes_strides_groups_and_gradients():
    rank, group = dist.get_rank(), dist.new_group()
    x, result = values(rank, 3, 4), torch.empty(4, 3).t()
    version = result._version
    stretto.all_reduce(
        x.t().contiguous().t(), residual=torch.ones(1).expand(3, 4), out=result, group=group
    )
    same(result, values(0, 3, 4) + values(1, 3, 4) + 1)
    assert result._version > version
    residual = torch.ones(3, 4, requires_grad=True)
    (stretto.all_reduce(x.requires_grad_(), residual=residual) * (rank + 1)).sum().backward()
    assert x.grad.eq(3).all()
    assert residual.grad.eq(rank + 1).all()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(stretto.all_reduce, (torch.ones(2),), (torch.ones(2),))
    dist.destroy_process_group(group)
    with pytest.raises(dist.DistBackendError, match="destroyed"):
        stretto.all_reduce(x.detach(), group=group)


@on_ranks(2)
def test_fused_refuses_bad_arguments_before_anything_is_sent():
    x, gloo = torch.ones(2, 3), dist.new_group(backend="gloo")
    cases = {
        r"residual is float32\[3, 2\], but x is float32\[2, 3\]": {"residual": torch.ones(3, 2)},
        r"out is float64\[2, 3\]": {"out": x.double()},
        r"out is torch.float32\[6\]": {"out": torch.ones(6, requires_grad=True)},
        "residual must be a tensor, not int": {"residual": 1},
        "backend is gloo": {"group": gloo},
        "not a process group": {"group": dist.GroupMember.NON_GROUP_MEMBER},
    }
    for message, options in cases.items() if dist.get_rank() == 0 else ():
        with pytest.raises((ValueError, TypeError), match=message):
            stretto.all_reduce(x, **options)
    assert stretto.all_reduce(x).eq(2).all()


@on_ranks(3)
def test_every_collective_reads_shared_tensors_and_they_outlive_the_group():
    rank, count = dist.get_rank(), 60_000
    inputs = [values(peer, 3, count) for peer in range(3)]
    x = (stretto.empty((3, count)) if rank != 1 else torch.empty(3, count)).copy_(inputs[rank])
    assert is_shared(x) == (rank != 1)
    all_gather_single(y := torch.empty(9, count), x)
    same(y, torch.cat(inputs))
    reduce_scatter_single(y := stretto.empty(count), x.view(-1))
    same(y, sum(inputs)[rank])
    dist.all_to_all(ys := list(torch.empty(3, count)), list(x))
    same(ys, [tensor[rank] for tensor in inputs])
    dist.broadcast(x, 2)
    dist.destroy_process_group()
    same(x, inputs[2])
    same(x.resize_(4, count)[:3], inputs[2])
    with pytest.raises(dist.DistBackendError, match="out of memory"):
        stretto.empty(1 << 45)
