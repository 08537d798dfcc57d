"""Stretto beside Gloo on hosts that are network namespaces, over links of 1 Gbit/s."""

import itertools
import os
import statistics
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

import dlrm_steps as dlrm
import torch
import torch.distributed as dist

from stretto import _timing, _units
from stretto._bench_cases import make_case

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import namespaces

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter")


def collectives() -> None:
    groups = {"Gloo": dist.new_group(backend="gloo"), "Stretto": dist.new_group()}
    for operation, size in itertools.product(OPERATIONS, (1 << 10, 64 << 10, 1 << 20, 16 << 20)):
        cases = {
            name: make_case(operation, size, torch.float32, group) for name, group in groups.items()
        }
        if not all(case.verify() for case in cases.values()):
            raise RuntimeError("wrong result")
        contenders = {name: case.contender for name, case in cases.items()}
        gloo, ours = (time * 1e3 for time in _timing.compare(contenders, rounds=5).values())
        case = f"{operation:<16}{_units.size_text(size):>8}"
        print(f"{case}{gloo:>10.3f}{ours:>10.3f}{gloo / ours:>7.2f}x")


def death() -> None:
    """The last rank ends without a word in the middle of a call. All hosts here have one clock."""
    x, moment = torch.ones(1 << 22), torch.tensor(time.time() + 1, dtype=torch.float64)
    dist.broadcast(moment, 0)
    if dist.get_rank() == dist.get_world_size() - 1:
        threading.Timer(moment.item() - time.time(), os._exit, [0]).start()
    try:
        while True:
            dist.all_reduce(x, dist.ReduceOp.MAX)
    except dist.DistBackendError as error:
        print(f"after {(time.time() - moment.item()) * 1e3:.0f} ms: {error}")


def embeddings() -> None:
    """On a link that is too fast to wait for, the same step has the same work to do."""
    bags = dlrm.make_bags()
    steps = {n: dlrm.stretto_step(bags, dlrm.make_dense(), lag) for n, lag in dlrm.LOOPS.items()}
    steps["no tables"] = dlrm.stretto_step(None, dlrm.make_dense(), None)
    rates = ("1gbit", "100gbit")
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _, (name, step), rate in itertools.product(range(5), steps.items(), rates):
        namespaces.limit_own_link(rate)
        for turn in range(7):
            start = time.perf_counter()
            step(turn)
            times[name, rate] += [time.perf_counter() - start] * (turn > 1)  # Now it is steady.
    ms = {key: _timing.slowest(statistics.median(some)) * 1e3 for key, some in times.items()}
    lost = {name: ms[name, rates[0]] - ms[name, rates[1]] for name in steps}
    exposed = {name: lost[name] - lost["no tables"] for name in steps}  # Less DDP's share.
    for name in steps:
        slow, fast = (ms[name, rate] for rate in rates)
        hidden = 1 - exposed[name] / exposed["plain loop"]
        print(f"{name:<24}{slow:>10.1f}{fast:>12.1f}{exposed[name]:>10.1f}{hidden:>8.0%}")


def launch(part: str, count: int, each: int, rate: str | None = "1gbit") -> list[str]:
    with namespaces.hosts(count, rate) as hosts:
        prefixes = [
            [*host.enter, "env", "GLOO_SOCKET_IFNAME=eth0"] for host in hosts for _ in range(each)
        ]
        lines = _timing.lines_of_ranks(count * each, [__file__, part], prefixes)
        return [line.rstrip() for line in lines if not line.startswith("[Gloo]")]


def show_collectives() -> None:
    for count, each in ((2, 2), (2, 1), (3, 1)):
        print(f"\n{count} hosts x {each} (ms){'Gloo':>18}{'Stretto':>10}")
        print(*launch("collectives", count, each), sep="\n", flush=True)


def main() -> None:
    parts = sys.argv[1:] or ["collectives", "death", "dlrm"]
    if "collectives" in parts:
        show_collectives()
    if "death" in parts:
        print("\nA rank dies on another host; on rank 0,", *launch("death", 2, 2))
    if "dlrm" in parts:
        print("\nDLRM, 2 hosts x 1 (ms)    1 Gbit/s  100 Gbit/s   exposed  hidden")
        print(*launch("embeddings", 2, 1, None), sep="\n")


if __name__ == "__main__" and "MEETING_FILE" in os.environ:
    _timing.join()
    {"collectives": collectives, "death": death, "embeddings": embeddings}[sys.argv[1]]()
elif __name__ == "__main__":
    try:
        main()
    except namespaces.NotAllowedError as error:
        print(f"NOT MEASURED: hosts: {error}")
