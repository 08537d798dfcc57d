"""Kineto traces of old releases, of Gloo, and of PyTorch's second backend for NCCL."""

import sys

import kineto
import pytest
import torch
import torch.distributed as dist
from kineto import event, old_call, old_events
from ranks import run, run_ranks
from test_doctor import diagnosis_of
from test_trace import json_of, stretto
from torch import profiler


def test_a_trace_without_parameters_is_summarised_from_spans_and_kernels(tmp_path):
    for rank in range(2):
        kineto.write(tmp_path / f"in/worker{rank}_step_12.json", rank, 2, old_events())
    summary = json_of("trace", "summary", tmp_path / "in")
    rows = {
        row["operation"]: (row["calls"], row["bytes"], row["seconds"])
        for row in summary["by_operation"]
    }
    assert rows == {"all_gather": (2, 16000, 0.004), "all_reduce": (2, 8000, 0.006)}
    assert (summary["exposed_seconds"], summary["hidden_seconds"]) == pytest.approx((0.008, 0.002))
    assert "groups, roots, peers and splits are unknown" in summary["notes"][0]
    found = diagnosis_of(tmp_path / "in")
    assert (found["outcome"], found["findings"]) == ("inconclusive", [])
    assert stretto("trace", "report", tmp_path / "in", "-o", tmp_path / "page.html")[0] == 0
    assert "does not record the groups" in stretto("replay", tmp_path / "in")[2]


def test_calls_without_ids_do_not_take_the_time_of_another_calls_kernel(tmp_path):
    events = [
        *kineto.call("allreduce", 10, (20, 30), (4, 4), ("0", [0])),
        *kineto.call("allreduce", 40, (50, 9050), (4, 4), ("0", [0])),
    ]
    for each in events:
        del each["args"]["External id"]
    kineto.write(tmp_path / "trace", 0, 1, events)
    (row,) = json_of("trace", "summary", tmp_path / "trace")["by_operation"]
    assert row["calls"] == 2 and row["seconds"] <= 0.00901


def test_what_an_old_trace_lacks_is_said(tmp_path):
    kineto.write(tmp_path / "spans", 0, 1, old_call("all_reduce", 100, 1, (0, 0))[:2])
    notes = " ".join(json_of("trace", "summary", tmp_path / "spans")["notes"])
    assert "record_shapes=True" in notes and "their time is unknown" in notes
    names = ["ncclKernel_AllReduce_RING_LL_Sum_float", "ncclDevKernel_SendRecv"]
    kineto.write(tmp_path / "kernels", 0, 1, [event("kernel", name, 10, 5) for name in names])
    assert json_of("trace", "summary", tmp_path / "kernels")["calls"] == {
        "all_reduce": 1,
        "unknown": 1,
    }


def test_a_real_profile_of_gloo_is_summarised_over_all_its_cycles(tmp_path):
    def body(rank, size):
        with profiler.profile(
            record_shapes=True,
            schedule=profiler.schedule(wait=0, warmup=1, active=2, repeat=2),
            on_trace_ready=profiler.tensorboard_trace_handler(str(tmp_path)),
        ) as profile:
            for _ in range(6):
                dist.all_reduce(torch.ones(25))
                profile.step()

    run_ranks(2, body, backend="gloo")
    (row,) = json_of("trace", "summary", tmp_path)["by_operation"]
    assert (len([*tmp_path.iterdir()]), row["calls"], row["bytes"]) == (4, 8, 800)


def test_one_ranks_profile_is_inconclusive_and_has_no_suspect(tmp_path):
    found = diagnosis_of(kineto.write_training(tmp_path, 2, None) / "rank0.json")
    assert (found["outcome"], found["suspects"]) == ("inconclusive", [])
    assert "There is no file of rank 1." in found["verdict"]


def write_second_backend(folder, calls_of):
    """It gives the sizes of a call's tensors as its splits, and counts transfers with the rest."""
    for rank in range(2):
        events = []
        for i, (name, ins, outs) in enumerate(calls_of(rank), 1):
            sizes, group = (sum(ins), sum(outs)), ("0", [0, 1])
            runs = (10 * i, 10 * i + 5)
            events += kineto.call(name, 10 * i, runs, sizes, group, (ins, outs), Rank=rank, Seq=i)
        kineto.write(folder / f"{rank}.json", rank, 2, events)
    return folder


def test_a_healthy_job_on_the_second_backend_has_no_finding(tmp_path):
    def calls_of(rank):
        return [
            ("all_to_all_v_single", [3 + 4 * rank], [5]),
            *[("batch_op_issue", [6] * (1 - rank), [6] * rank)] * (2 - rank),
            ("all_gather", [100, 100], [100]),
            ("all_reduce_coalesced", [3, 5], [3, 5]),
        ]

    summary = json_of("trace", "summary", write_second_backend(tmp_path, calls_of))
    assert (summary["calls"]["send"], summary["calls"]["recv"]) == (2, 1)
    assert diagnosis_of(tmp_path)["outcome"] == "healthy"


def test_the_second_backends_all_gather_replays(tmp_path):
    write_second_backend(tmp_path, lambda rank: [("all_gather", [100, 100], [100])])
    done = run(sys.executable, "-m", "stretto", "replay", tmp_path)
    assert "All results on 2 ranks are right" in done.stdout, done.stderr
