"""200 deaths at random moments: how soon the survivors have a working group, and what that leaks.

It fails on a hang, a wrong sum, or two ranks that have got different groups.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import stretto
from stretto import _adapter

SIZE = 6
LAYOUTS = {
    "one host": {},
    "3 hosts, UCX": {"STRETTO_PRETEND_HOSTS": "a,a,b,b,c,c", "STRETTO_NETWORK": "ucx"},
    "3 hosts, Gloo": {"STRETTO_PRETEND_HOSTS": "a,a,b,b,c,c", "STRETTO_NETWORK": "gloo"},
}
WORLDS_PER_LAYOUT = 17
DEATHS_AT_A_TIME = (1, 2, 1)  # In each world.
HANG_SECONDS = 30
RECOVERIES_FOR_LEAKS = 500


@contextlib.contextmanager
def world(body: Callable[[Path], None], layout: str) -> Iterator[tuple[list[BaseProcess], Path]]:
    def be_a_rank(rank: int) -> None:
        os.environ.update(LAYOUTS[layout], GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        dist.init_process_group("stretto", f"file://{folder}/store", rank=rank, world_size=SIZE)
        body(Path(folder))

    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        ranks: list[BaseProcess] = [fork.Process(target=be_a_rank, args=(r,)) for r in range(SIZE)]
        for process in ranks:
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield ranks, Path(folder)


def check_sum(group: dist.ProcessGroup, call: int) -> None:
    count = (1, 1000, 100_000)[call % 3]
    x = torch.full((count,), call << dist.get_rank())
    dist.all_reduce(x, group=group)
    expected = sum(call << rank for rank in dist.get_process_group_ranks(group))
    if not torch.all(x == expected):
        raise AssertionError(f"call {call} gave a wrong sum")


def sum_for_ever(folder: Path) -> None:
    """Logs each group that it gets, and when the first sum in that group has finished."""
    group: Any = dist.group.WORLD
    with (folder / f"{dist.get_rank()}.log").open("w", buffering=1) as log:
        while True:
            entry = {"group": [group.group_name, dist.get_process_group_ranks(group)]}
            print(json.dumps(entry), file=log)
            with contextlib.suppress(dist.DistBackendError):
                check_sum(group, 0)
                print(json.dumps({"works": entry["group"][1], "at": time.monotonic()}), file=log)
                for call in range(1, 1 << 40):
                    check_sum(group, call)
            group = stretto.shrink(group)


def entries(folder: Path, rank: int) -> list[dict[str, Any]]:
    log = folder / f"{rank}.log"
    return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []


def wait_until_working(folder: Path, alive: list[int]) -> float:
    """When the last of these ranks finished a sum among just them."""
    deadline = time.monotonic() + HANG_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.1)
        times = [e["at"] for r in alive for e in entries(folder, r) if e.get("works") == alive]
        if len(times) == len(alive):
            return float(max(times))
    raise AssertionError(f"ranks {alive} have no working group after {HANG_SECONDS} s")


def kill_in_turns(layout: str, chance: random.Random, seconds: dict[int, list[float]]) -> None:
    """Adds the times of recovery to `seconds`, by the number of deaths at a time."""
    with world(sum_for_ever, layout) as (ranks, folder):
        alive = list(range(SIZE))
        wait_until_working(folder, alive)
        for count in DEATHS_AT_A_TIME:
            for victim in chance.sample(alive, count):
                time.sleep(chance.uniform(0, 0.04))  # A second death often falls into the shrink.
                killed_at = time.monotonic()
                ranks[victim].kill()
                alive.remove(victim)
            seconds[count].append(wait_until_working(folder, alive) - killed_at)
        groups = [[e["group"] for e in entries(folder, r) if "group" in e] for r in range(SIZE)]
        longest = max(groups, key=len)
        if any(each != longest[: len(each)] for each in groups):
            raise AssertionError(f"the ranks have got different groups: {groups}")


def resources() -> str:
    gc.collect()
    descriptors, threads = (len(list(Path("/proc/self", n).iterdir())) for n in ("fd", "task"))
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return f"{descriptors} descriptors, {threads} threads, {resident / 2**20:.1f} MiB"


def recover_repeatedly(_: Path) -> None:
    """A world cannot lose 500 ranks, so in each turn one rank leaves a new group."""
    for turn in range(1, RECOVERIES_FOR_LEAKS + 1):
        group: Any = dist.new_group()
        check_sum(group, 2)
        dist.barrier()
        if dist.get_rank() != turn % SIZE:
            shrunk = stretto.shrink(group)
            check_sum(shrunk, 2)
            dist.destroy_process_group(shrunk)
        dist.destroy_process_group(group)
        if dist.get_rank() == 0 and turn in (50, RECOVERIES_FOR_LEAKS):
            print(f"  after {turn} recoveries: {resources()}", flush=True)
    dist.barrier()


def main() -> None:
    _adapter.load()
    chance = random.Random(0)
    for layout in LAYOUTS:
        seconds: dict[int, list[float]] = defaultdict(list)
        for _ in range(WORLDS_PER_LAYOUT):
            kill_in_turns(layout, chance, seconds)
        print(f"{layout}: {WORLDS_PER_LAYOUT * sum(DEATHS_AT_A_TIME)} deaths")
        for count, times in seconds.items():
            print(
                f"  {count} at a time, from the last SIGKILL to a finished all-reduce: "
                f"median {statistics.median(times) * 1e3:.0f} ms, "
                f"at most {max(times) * 1e3:.0f} ms",
                flush=True,
            )
        with world(recover_repeatedly, layout) as (ranks, _folder):
            for process in ranks:
                process.join()
                if process.exitcode != 0:
                    raise AssertionError("a rank has failed")


if __name__ == "__main__":
    main()
