"""`stretto doctor --pid`."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest
from lines import check
from ranks import LOOPBACK
from test_trace import json_of, stretto
from watched import needs_hooks

JOB = """\
import os, pathlib, sys, threading, time, torch, torch.distributed as dist
def load_batch():
    time.sleep(600)
dist.init_process_group(sys.argv[1])
side, rank = dist.new_group(group_desc="side"), dist.get_rank()
(draft := pathlib.Path(f"{rank}.draft")).write_text(str(os.getpid())); draft.rename(f"{rank}.pid")
if sys.argv[2] == "idle" or (sys.argv[2], rank) == ("absence", 2):
    load_batch()
if (sys.argv[2], rank) == ("cycle", 2):
    threading.Timer(600, print).start()
    dist.barrier(side)
dist.barrier()
"""


@contextlib.contextmanager
def job(folder, backend, fault, hosts=""):
    """Gives the process ids of the launcher and of the three ranks."""
    (folder / "train.py").write_text(JOB)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", *LOOPBACK]
    settings = {"STRETTO_PRETEND_HOSTS": hosts, "STRETTO_WATCH": str(int(backend == "gloo"))}
    command = [*torchrun, "train.py", backend, fault]
    files = [folder / f"{rank}.pid" for rank in range(3)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings) as launcher:
        try:
            while not all(file.exists() for file in files):
                assert launcher.poll() is None
                time.sleep(0.1)
            yield launcher.pid, [int(file.read_text()) for file in files]
        finally:
            for file in filter(os.path.exists, files):
                os.kill(int(file.read_text()), signal.SIGKILL)
            launcher.terminate()


def report_with(kind, pid):
    """Asks until the job has been stuck for long enough."""
    while True:
        report = json_of("doctor", "--pid", pid)
        if any(finding["kind"] == kind for finding in report["findings"]):
            return report
        time.sleep(0.3)


BACKENDS = [("stretto", ""), ("stretto", "a,a,b"), pytest.param("gloo", "a,a,b", marks=needs_hooks)]


@pytest.mark.parametrize(("backend", "hosts"), BACKENDS)
def test_it_names_the_absent_rank_and_groups_equal_stacks(backend, hosts, tmp_path):
    with job(tmp_path, backend, "absence", hosts) as (launcher, pids):
        # Until both have reached the barrier, rank 0 or rank 1 may be absent too.
        while "ranks 0-1 called" not in (answer := stretto("doctor", "--pid", launcher))[1]:
            time.sleep(0.3)
        report = report_with("absence", pids[2])
    assert [(found["kind"], found["ranks"]) for found in report["findings"]] == [("absence", [2])]
    assert [place["pids"] for place in report["places"]] == [pids[2:], pids[:2]]
    assert answer[0] == 1
    check(
        answer[1],
        f"A running job of 3 ranks on {'2 hosts' if hosts else '1 host'}",
        r"Rank 2 has kept other ranks waiting for \d+ s",
        "ranks 0-1 called from train.py:12 in <module>",
        r"rank 2 \(pid \d+ on .*\):\n    train.py:3 in load_batch\n    train.py:8 in <module>\n",
        r"ranks 0-1:\n(.*torch/.*\n)+    train.py:12 in <module>\n",
    )


@pytest.mark.parametrize(("backend", "hosts"), BACKENDS[1:])
def test_it_shows_a_cycle_that_a_thread_could_still_break(backend, hosts, tmp_path):
    with job(tmp_path, backend, "cycle", hosts) as (_, pids):
        finding = report_with("cycle", pids[1])["findings"][0]
    assert 2 in finding["ranks"]
    check(finding["text"], 'rank 2 waits in group "side"', "rank 2 called from train.py:11")


def test_it_finds_nothing_in_an_idle_job_and_answers_for_a_stopped_rank(tmp_path):
    with job(tmp_path, "stretto", "idle") as (_, pids):
        os.kill(pids[1], signal.SIGSTOP)
        while (
            "ranks 0, 2:\n    train.py:3" not in (answer := stretto("doctor", "--pid", pids[1]))[1]
        ):
            time.sleep(0.3)
    assert answer[0] == 0
    check(answer[1], "Nothing is wrong", r"rank 1 \(on .*\): stopped, by a signal")


def test_a_process_that_is_no_job_is_refused():
    with subprocess.Popen(["sleep", "60"]) as other:
        status, _, errors = stretto("doctor", "--pid", other.pid)
        other.kill()
    assert status == 1 and "STRETTO_WATCH=1" in errors
    status, _, errors = stretto("doctor", "--pid", other.pid)
    assert status == 2 and f"there is no process {other.pid}" in errors
