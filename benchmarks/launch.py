"""Lets a benchmark script be both the launcher and each of its ranks."""

import os
import sys
from collections.abc import Callable

from stretto import _timing


def run_as_ranks(body: Callable[[], None], *arguments: str, ranks: int = 2) -> None:
    """Rank 0's output is shown. Each rank is pinned to a CPU."""
    if "BENCHMARK_STORE" in os.environ:
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cpus[int(os.environ["RANK"]) % len(cpus)]})
        body()
        sys.exit()
    for line in _timing.lines_of_ranks(ranks, ["-u", sys.argv[0], *arguments]):
        if not line.startswith("[Gloo]"):
            print(line, end="", flush=True)
