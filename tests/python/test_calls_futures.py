"""The work and the future of an asynchronous call."""

import time

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks


@on_ranks(2)
def test_work_completes_with_no_wait_and_futures_chain():
    time.sleep(0.05 * dist.get_rank())
    work = dist.all_reduce(x := torch.ones(1_000_000), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)
    assert x.eq(2).all()
    assert work.result()[0] is x
    assert dist.group.WORLD._get_sequence_number_for_group() == 1

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

    time.sleep(0.05 * dist.get_rank())
    assert (
        dist.all_reduce(x, async_op=True)
        .get_future()
        .then(again)
        .then(again)
        .wait()[0]
        .eq(16)
        .all()
    )


@pytest.mark.not_forwarded("Gloo does not order callbacks")
@on_ranks(2)
def test_a_callback_that_is_attached_late_comes_after_the_calls_before_it():
    time.sleep(0.2 * dist.get_rank())
    a, b, c = torch.tensor([1]), torch.tensor([10]), torch.tensor([100])
    first = dist.all_reduce(a, async_op=True).get_future()
    second = dist.all_reduce(b, async_op=True)
    time.sleep(0.05)
    first.then(lambda _: dist.all_reduce(c)).wait()
    second.wait()
    assert (a.item(), b.item(), c.item()) == (2, 20, 200)
