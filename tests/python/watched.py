"""Forked ranks on another backend, under STRETTO_WATCH or behind a group that forwards."""

import os
import re
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import forward_to_gloo, run_forked

from stretto import _releases, _watch

needs_hooks = pytest.mark.skipif(not _releases.HAS_HOOKS, reason="this PyTorch has no hooks")
ABORTED = 1


def run_watched(body, exit_codes, *, backend="gloo", aborts=True, timeout=600, unwatched=()):
    """Runs `body(rank)` in a rank for each exit code, and returns what each has printed."""

    def be_a_rank(rank):
        os.dup2(os.open(f"{folder}/{rank}.printed", os.O_WRONLY | os.O_CREAT), 2)
        if backend == "forwarded":
            forward_to_gloo()
        elif rank not in unwatched:
            _watch.install(aborts=aborts)
        if backend.startswith("late"):
            import late_backend

            late_backend.register()
        dist.init_process_group(
            "stretto" if backend == "forwarded" else backend,
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=len(exit_codes),
            timeout=timedelta(seconds=timeout),
        )
        body(rank)

    def printed():
        return [file.read_text() for file in sorted(Path(folder).glob("*.printed"))]

    with tempfile.TemporaryDirectory() as folder:
        try:
            run_forked(be_a_rank, exit_codes, limit_seconds=120)
        except AssertionError as error:
            error.add_note("\n".join(printed()))
            raise
        return printed()


def wait_until_printed(pattern):
    """In a rank."""
    while not re.search(pattern, Path("/proc/self/fd/2").read_text()):
        time.sleep(0.02)
