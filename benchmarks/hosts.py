"""Stretto beside Gloo on hosts that are network namespaces, over links of 1 Gbit/s."""

import itertools
import os
import statistics
import sys
import threading
import time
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
    bags, loops = dlrm.make_bags(), {"plain loop": None, "staleness=0": 0, "staleness=1": 1}
    steps = {name: dlrm.stretto_step(bags, dlrm.make_dense(), lag) for name, lag in loops.items()}
    steps["no tables"] = dlrm.stretto_step(None, dlrm.make_dense(), None)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, step), turn in itertools.product(range(3), steps.items(), range(9)):
        start = time.perf_counter()
        step(turn)
        times[name] += [time.perf_counter() - start] * (turn > 1)  # The first two are not steady.
    for name, seconds in times.items():
        print(f"{name} {_timing.slowest(statistics.median(seconds)) * 1e3:.1f}")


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


def show_dlrm() -> None:
    """The same step with no limit on the link has the same work to do, and nothing to wait for."""
    limited, free = (
        dict(line.rsplit(" ", 1) for line in launch("embeddings", 2, 1, rate))
        for rate in ("1gbit", None)
    )
    exposed = {name: float(limited[name]) - float(free[name]) for name in limited}
    exposed = {name: lost - exposed["no tables"] for name, lost in exposed.items()}  # DDP's share.
    print("\nDLRM, 2 hosts x 1 (ms)    1 Gbit/s  no limit   exposed  hidden")
    for name, lost in exposed.items():
        hidden = 1 - lost / exposed["plain loop"]
        print(f"{name:<24}{limited[name]:>10}{free[name]:>10}{lost:>10.1f}{hidden:>8.0%}")


def main() -> None:
    parts = sys.argv[1:] or ["collectives", "death", "dlrm"]
    if "collectives" in parts:
        show_collectives()
    if "death" in parts:
        print("\nA rank dies on another host; on rank 0,", *launch("death", 2, 2))
    if "dlrm" in parts:
        show_dlrm()


if __name__ == "__main__" and "MEETING_FILE" in os.environ:
    _timing.join()
    {"collectives": collectives, "death": death, "embeddings": embeddings}[sys.argv[1]]()
elif __name__ == "__main__":
    try:
        main()
    except namespaces.NotAllowedError as error:
        print(f"NOT MEASURED: hosts: {error}")
