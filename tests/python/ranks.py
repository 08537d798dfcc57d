"""Ranks as real processes: forked, for speed, or as scripts, where start-up and exit matter."""

import contextlib
import faulthandler
import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from stretto import _register

ROOT = Path(__file__).parents[2]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def is_forwarded():
    """Whether this test's calls go to Gloo, which promises less than Stretto does."""
    return "TEST_FORWARD_TO_GLOO" in os.environ


def forward_to_gloo():
    """Makes "stretto" treat the CPU as it does a GPU, with Gloo in NCCL's place."""

    def create(request, options):
        return dist.ProcessGroupGloo(
            request.store, request.group_rank, request.group_size, request.timeout
        )

    dist.Backend.register_backend("inner_gloo", create, extended_api=True, devices=["cpu"])
    _register.accelerator = lambda: ("cpu", "inner_gloo")
    _register.register()


def _run_and_report(body, folder, rank):
    faulthandler.register(signal.SIGUSR2, Path(folder, f"{rank}.stack").open("w"))  # noqa: SIM115
    try:
        if is_forwarded():
            forward_to_gloo()
        body(rank)
    except BaseException:
        Path(folder, f"{rank}.error").write_text(f"rank {rank}: {traceback.format_exc()}")
        raise


def run_forked(body, exit_codes, limit_seconds=280, context=None):
    """Runs `body(rank)` in a forked process for each exit code, and checks that each ends so."""

    def has_failed(rank):
        return processes[rank].exitcode not in (None, exit_codes[rank])

    def running():
        return [process for process in processes if process.is_alive()]

    def report():
        for process in running():
            os.kill(process.pid, signal.SIGUSR2)
        time.sleep(0.5)
        errors = sorted(Path(folder).glob("*.error"), key=lambda file: file.stat().st_mtime_ns)
        lines = [file.read_text() for file in errors]
        for file in sorted(Path(folder).glob("*.stack")):
            if stack := file.read_text().splitlines()[:12]:
                lines += [f"rank {file.stem} is still running:", *stack]
        return "\n".join(lines)

    ranks = range(len(exit_codes))
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        fork = context or multiprocessing.get_context("fork")
        processes = [fork.Process(target=_run_and_report, args=(body, folder, r)) for r in ranks]
        for process in processes:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        deadline = time.monotonic() + limit_seconds
        while running() and not any(map(has_failed, ranks)) and time.monotonic() < deadline:
            time.sleep(0.01)
        found = [process.exitcode for process in processes]
        assert found == exit_codes, f"the exit codes are {found}, not {exit_codes}\n{report()}"


def run_ranks(size, body, *, backend="stretto", timeout=60, killed=()):
    """Runs `body(rank, size)` in each rank of a new world. All must exit 0, but for the killed."""

    def be_a_rank(rank):
        dist.init_process_group(
            backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=size,
            timeout=timedelta(seconds=timeout),
        )
        body(rank, size)

    with tempfile.TemporaryDirectory() as folder:
        run_forked(be_a_rank, [-signal.SIGKILL if rank in killed else 0 for rank in range(size)])


def on_ranks(size, **options):
    """Makes a test run in each rank. It may also take fixtures and parameters."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            run_ranks(size, lambda rank, size: test(**arguments), **options)

        return launch

    return decorate


@contextlib.contextmanager
def scripts(folder, code, size=2, **environment):
    """Starts `code` as each rank. It sees `rank`, `folder` and `join()`."""
    prologue = f"""
        import os, sys, time, pathlib, torch, torch.distributed as dist
        rank, folder = int(sys.argv[1]), pathlib.Path({str(folder)!r})
        def join():
            store = f"file://{{folder}}/store"
            dist.init_process_group("stretto", store, rank=rank, world_size={size})
    """
    source = textwrap.dedent(prologue) + textwrap.dedent(code)
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(size):
            process = subprocess.Popen(
                [sys.executable, "-u", "-c", source, str(rank)],
                env=os.environ | environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


def finish(process):
    output = process.communicate(timeout=120)[0]
    return process.returncode, output


def run(*command, timeout=280, env=None, **options):
    words = [str(word) for word in command]
    environment = {name: value for name, value in (os.environ | (env or {})).items() if value}
    return subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=timeout, **options
    )
