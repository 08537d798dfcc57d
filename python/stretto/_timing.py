"""How the benchmarks start their ranks and time their calls."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from . import _adapter


def lines_of_ranks(
    ranks: int, arguments: Sequence[str], prefixes: Sequence[Sequence[str]] = ()
) -> Iterator[str]:
    """Runs `python *arguments` as each rank, after its prefix, and yields what rank 0 prints."""
    _adapter.load()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        environment = os.environ | {
            "WORLD_SIZE": str(ranks),
            "BENCHMARK_STORE": f"{folder}/store",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "STRETTO_REPLACE_GLOO": "0",
        }
        processes = []
        for rank in range(ranks):
            process = subprocess.Popen(
                [*(prefixes[rank] if prefixes else ()), sys.executable, *arguments],
                env=environment | {"RANK": str(rank)},
                stdout=subprocess.DEVNULL if rank else subprocess.PIPE,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield from processes[0].stdout or ()
        for rank, process in enumerate(processes):
            if process.wait() != 0:
                raise RuntimeError(f"rank {rank} of the benchmark failed")


def join(backend: str = "stretto") -> None:
    """Makes the default group, in a rank that `lines_of_ranks` has started."""
    dist.init_process_group(
        backend,
        init_method=f"file://{os.environ['BENCHMARK_STORE']}",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )


def slowest(seconds: float) -> float:
    value = torch.tensor(seconds, dtype=torch.float64)
    dist.all_reduce(value, dist.ReduceOp.MAX)
    return value.item()


@dataclass
class Contender:
    call: Callable[[int], object]
    # Writes the input anew, as a model does. An untouched buffer would stay in the reader's cache.
    rewrite: Callable[[int], object] = lambda turn: None


def _loop(repeats: int, rewrite: Callable[[int], object], call: Callable[[int], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    for turn in range(repeats):
        rewrite(turn)
        call(turn)
    return slowest(time.perf_counter() - start) / repeats


def compare(
    contenders: Mapping[str, Contender], *, rounds: int = 7, round_seconds: float = 0.04
) -> dict[str, float]:
    """The seconds that each contender's call takes on the slowest rank, without its `rewrite`.

    The contenders take turns in every round, and the result is the median over the rounds.
    """
    repeats = {}
    for name, contender in contenders.items():
        _loop(2, contender.rewrite, contender.call)
        estimate = min(_loop(2, contender.rewrite, contender.call) for _ in range(2))
        repeats[name] = max(2, round(round_seconds / estimate))
    totals: dict[str, list[float]] = {name: [] for name in contenders}
    rewrites: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, contender in contenders.items():
            totals[name].append(_loop(repeats[name], contender.rewrite, contender.call))
            rewrites[name].append(_loop(repeats[name], contender.rewrite, lambda turn: None))
    return {n: statistics.median(totals[n]) - statistics.median(rewrites[n]) for n in contenders}
