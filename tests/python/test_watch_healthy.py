"""STRETTO_WATCH leaves a healthy job alone, and records it."""

import gc
import os
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from lines import check, line_of
from ranks import all_gather_single, reduce_scatter_single, run
from test_trace import json_of, stretto
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from watched import needs_hooks, run_watched

from stretto import _releases, serves

STEPS = 60


def run_in_silence(body, size=2, **options):
    printed = run_watched(body, [0] * size, **options)
    assert not any("stretto" in text for text in printed), printed


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))


def with_ddp(model):
    return model, nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.0001)


def with_fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model, model


def with_dtensor(model):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return model, parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def backward_of(forward):
    def step(x):
        (loss := forward(x).square().mean()).backward()
        return loss.item()

    return step


def with_a_pipeline(model):
    def step(x):
        losses = []
        schedule.step(*([] if is_last else [x]), target=x if is_last else None, losses=losses)
        return sum(losses).item() / 2 if is_last else None

    is_last = dist.get_rank() == 1
    part = model[2:] if is_last else model[:2]
    stage = pipelining.PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, 2, lambda y, _: y.square().mean())
    return part, step


def train(model, step):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(STEPS, 4, 8, generator=torch.Generator().manual_seed(1)):
        loss = step(batch)
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(0.02)  # The judge gets many rounds.
    return loss


@needs_hooks
@pytest.mark.parametrize(
    ("backend", "hosts"), [("gloo", ""), ("gloo", "a,b"), ("late_but_right", "")]
)
@pytest.mark.parametrize("wrap", [with_ddp, with_fsdp, with_dtensor, with_a_pipeline])
def test_training_runs_clean(wrap, backend, hosts, monkeypatch):
    def body(rank):
        alone = make_model()
        expected = train(alone, backward_of(alone))
        model, forward = wrap(make_model())
        loss = train(model, forward if wrap is with_a_pipeline else backward_of(forward))
        assert loss is None or loss == pytest.approx(expected, rel=1e-4)

    monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)
    run_in_silence(body, backend=backend)


def every_call(rank):
    x, wide = torch.ones(3), torch.ones(9)
    dist.all_reduce(x)
    dist.broadcast(x, 1)
    dist.reduce(x, 1)
    dist.all_gather([*wide.chunk(3)], x)
    all_gather_single(wide, x)
    reduce_scatter_single(x, wide)
    dist.gather(x, [*wide.chunk(3)] if rank == 2 else None, 2)
    dist.scatter(x, [*wide.chunk(3)] if rank == 0 else None)
    dist.all_to_all_single(wide, wide.clone())
    dist.barrier()
    if rank == 0:
        dist.send(x, 1)
    if rank == 1:
        dist.recv(x, 0)


@needs_hooks
def test_ranks_may_differ_in_all_that_is_legal():
    def body(rank):
        every_call(rank)
        dist.all_to_all_single(torch.ones(3 * rank), torch.ones(3), [rank] * 3, [0, 1, 2])
        pair = dist.new_group([0, 2])
        if rank == 1:
            with pytest.raises((RuntimeError, ValueError)):
                dist.group.WORLD.allreduce([torch.ones(1), torch.ones(2)])
            for tag in (2, 1):
                dist.recv(torch.ones(tag), tag=tag)
        else:
            dist.all_reduce(torch.ones(1), group=pair)
            dist.destroy_process_group(pair)
            dist.send(torch.ones(1 + rank // 2), 1, tag=1 + rank // 2)
        time.sleep(1.5)
        dist.all_gather_object([None] * 3, "x" * rank)

    run_in_silence(body, size=3)


@needs_hooks
@pytest.mark.parametrize("rescuer", ["main thread", "another thread"])
def test_calls_in_different_orders_that_get_through_are_not_fatal(rescuer):
    def body(rank):
        groups = [dist.new_group(), dist.new_group()]
        first = dist.barrier(groups[rank], async_op=True)
        if rescuer == "main thread":
            time.sleep(4)
            dist.barrier(groups[1 - rank])
        else:
            threading.Timer(5, dist.barrier, [groups[1 - rank]]).start()
        first.wait()

    for text in run_watched(body, [0, 0]):
        assert ("deadlock, unless" in text) == (rescuer == "another thread"), text


@needs_hooks
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_rank_may_leave_early(leaver):
    def body(rank):
        others = dist.new_group([other for other in range(3) if other != leaver])
        dist.barrier()
        if rank == leaver:
            os._exit(0)
        for _ in range(20):
            dist.all_reduce(torch.ones(1), group=others)
            time.sleep(0.1)

    run_in_silence(body, size=3)


@needs_hooks
def test_no_tensor_is_held():
    def body(rank):
        for call in (dist.all_reduce, lambda x: dist.all_reduce(x, async_op=True).wait()):
            call(tensor := torch.ones(1))
            storage = weakref.ref(tensor.untyped_storage())
            del tensor
            dist.monitored_barrier()  # Gloo's own thread has let go by then, unseen by the hooks.
            time.sleep(0.002)
            gc.collect()
            assert storage() is None

    run_in_silence(body)


@needs_hooks
def test_a_watcher_that_cannot_be_set_up_leaves_the_job_alone():
    def body(rank):
        dist.all_reduce(total := torch.ones(1))
        assert total == 2

    printed = run_watched(body, [0, 0], unwatched=[1])
    check(printed[0], "rank 0 goes on without STRETTO_WATCH: .* It must be set on all")


@needs_hooks
def test_each_world_is_watched_in_turn_and_leaves_no_thread(tmp_path):
    def body(rank):
        for round_ in range(3):
            dist.barrier()
            dist.destroy_process_group()
            names = [(path / "comm").read_text() for path in tasks.iterdir()]
            assert names.count("stretto-watch\n") <= 1  # It may be just ending.
            dist.init_process_group("gloo", f"file://{tmp_path}/{round_}", rank=rank, world_size=2)
        dist.broadcast(torch.ones(1), rank)

    tasks = Path("/proc/self/task")
    for text in run_watched(body, [1, 1]):
        check(text, r"call 1: rank 0 called broadcast\(float32\[1\], root 0\), but rank 1")


@needs_hooks
def test_a_gloo_group_in_a_stretto_world_is_watched():
    def body(rank):
        assert serves()
        dist.all_reduce(torch.ones(1))
        dist.broadcast(torch.ones(1), rank, dist.new_group(backend="gloo", group_desc="real"))

    check(run_watched(body, [1, 1], backend="stretto")[0], 'group "real", call 1: rank 0 called')


@needs_hooks
def test_a_watched_job_is_recorded_and_replayed(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_TRACE", str(tmp_path))
    monkeypatch.setenv("STRETTO_TRACE_MIB", "1")
    run_in_silence(lambda rank: (every_call(rank), time.sleep(1), every_call(rank)), size=3)
    monkeypatch.delenv("STRETTO_TRACE")
    summary = json_of("trace", "summary", tmp_path)
    assert (summary["calls"]["all_gather"], summary["calls"]["send"]) == (12, 2)
    assert summary["unfinished"] == 0
    assert not [f for f in json_of("doctor", tmp_path)["findings"] if f["kind"] != "straggler"]
    assert stretto("trace", "report", tmp_path, "-o", tmp_path / "report.html")[0] == 0
    done = run(sys.executable, "-m", "stretto", "replay", tmp_path)
    assert done.returncode == 0, done.stderr


@needs_hooks
@pytest.mark.parametrize("backend", ["gloo", "late"])
def test_the_doctor_reads_the_record_of_a_watched_hang(backend, tmp_path, monkeypatch):
    def step(rank):
        dist.all_reduce(torch.ones(1), group=[dist.new_group(), dist.new_group()][rank])
        time.sleep(6)
        os._exit(1)

    monkeypatch.setenv("STRETTO_TRACE", str(tmp_path))
    monkeypatch.setenv("STRETTO_TRACE_MIB", "1")
    run_watched(step, [1, 1], backend=backend)
    cycle = json_of("doctor", tmp_path)["findings"][0]
    assert cycle["kind"] == "cycle", cycle
    check(cycle["text"], f"ranks 0-1 called from {line_of(step, 'all_reduce')}")


SCRIPT = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier()
"""


@pytest.mark.parametrize("setting", ["abort", "yes please"])
def test_the_setting_is_obeyed_or_refused(setting):
    done = run(sys.executable, "-c", SCRIPT, env={"STRETTO_WATCH": setting})
    assert done.returncode == 0, done.stderr
    if setting != "abort":
        assert "ignoring STRETTO_WATCH='yes please'; use 1, abort or 0" in done.stderr
    else:
        assert ("needs PyTorch 2.14" if not _releases.HAS_HOOKS else "") in done.stderr
        assert ("stretto" in done.stderr) != _releases.HAS_HOOKS
