"""Stretto's C++ API on UCX beside Open MPI on TCP, on two hosts that are network namespaces."""

import argparse
import dataclasses
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import contenders as roster
import native
from contenders import Contender

from stretto._units import size_text

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import namespaces

SIZES = [8, 1 << 10, *(1 << bits for bits in range(14, 28, 2))]


def open_mpi(build: Path, hosts: list[namespaces.Host], folder: Path) -> Contender:
    on_one_host = roster.open_mpi(build)[0]
    agent = hosts[1].write_launch_agent(folder)
    options = ["--host", ",".join(host.address for host in hosts)]
    settings = {"pml": "ob1", "btl": "tcp,self", "btl_tcp_if_include": "eth0"}
    return dataclasses.replace(
        on_one_host,
        setting="TCP",
        launcher=[*hosts[0].enter, *on_one_host.launcher, *options],
        environment={f"OMPI_MCA_{name}": value for name, value in settings.items()}
        | {"PRTE_MCA_plm_ssh_agent": str(agent)},
    )


def stretto(build: Path, hosts: list[namespaces.Host]) -> Contender:
    settings = {"STRETTO_NETWORK": "ucx", "UCX_NET_DEVICES": "eth0"}
    prefixes = [host.enter for host in hosts]
    return Contender("Stretto", "plain", build / "bench_stretto", [], settings, prefixes=prefixes)


def measure(link: str, options: argparse.Namespace) -> None:
    cases = [f"{op}:float32:{size}" for op in options.ops for size in options.sizes]
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with namespaces.hosts(2, namespaces.LINKS[link]) as hosts, tempfile.TemporaryDirectory() as at:
        both = [open_mpi(options.build, hosts, Path(at)), stretto(options.build, hosts)]
        for contender in both * options.rounds:
            rows, problem = native.run_once(contender, 2, cases)
            if problem or not all(row["right"] for row in rows):
                sys.exit(f"{contender.name}: {problem or 'wrong result'}")
            for row in rows:
                samples[row["case"], contender.library].append(row["microseconds"])
    print(f"\n{link}: Stretto's microseconds, and its speed over Open MPI's")
    print(f"{'':<16}", *(f"{size_text(size):>15}" for size in options.sizes), "   mean", sep="")
    for op in options.ops:
        times = [
            [statistics.median(samples[f"{op}:float32:{size}", c.library]) for c in both]
            for size in options.sizes
        ]
        mean = statistics.geometric_mean(theirs / ours for theirs, ours in times)
        cells = (f"{ours:>9.1f}{theirs / ours:>5.2f}x" for theirs, ours in times)
        print(f"{op:<16}", *cells, f"{mean:>6.2f}x", sep="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=lambda name: Path(name).resolve(), help="of bench_stretto")
    parser.add_argument("--links", nargs="+", choices=namespaces.LINKS, default=namespaces.LINKS)
    parser.add_argument("--ops", nargs="+", choices=native.OPERATIONS, default=native.OPERATIONS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    try:
        for link in options.links:
            measure(link, options)
    except (namespaces.NotAllowedError, roster.UnavailableError) as error:
        print(f"NOT MEASURED: C++ between hosts: {error}")


if __name__ == "__main__":
    main()
