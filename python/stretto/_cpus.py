"""Shares this machine's cores among ranks. As a program: binds itself, then runs a command."""

import os
import sys
from pathlib import Path

_SYSTEM = Path("/sys/devices/system")


def _cpu_list(file: Path) -> set[int]:
    cpus: set[int] = set()
    for span in filter(None, file.read_text().strip().split(",")):
        first, _, last = span.partition("-")
        cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def numa_nodes(allowed: set[int] | None = None, system: Path = _SYSTEM) -> list[set[int]]:
    """The allowed CPUs of each node that has any."""
    allowed = allowed or os.sched_getaffinity(0)
    nodes = [_cpu_list(file) & allowed for file in system.glob("node/node*/cpulist")]
    return sorted(filter(None, nodes), key=min) or [allowed]


def cpus_of_rank(rank: int, ranks: int, nodes: list[set[int]]) -> set[int]:
    """Neighbouring ranks share a node. With fewer ranks than nodes, each gets several."""
    first = rank * len(nodes) // ranks
    end = max(first + 1, (rank + 1) * len(nodes) // ranks)
    return set().union(*nodes[first:end])


def threads_per_rank(ranks: int, allowed: set[int], quota: float, system: Path = _SYSTEM) -> int:
    """A core counts once, however many hardware threads it has."""
    cores = set()
    for cpu in allowed:
        siblings = system / f"cpu/cpu{cpu}/topology/thread_siblings_list"
        cores.add(min(_cpu_list(siblings)) if siblings.exists() else cpu)
    return max(1, int(min(len(cores), quota or len(cores))) // ranks)


if __name__ == "__main__":
    _rank, _ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    os.sched_setaffinity(0, cpus_of_rank(_rank, _ranks, numa_nodes()))
    os.execvp(sys.argv[1], sys.argv[1:])
