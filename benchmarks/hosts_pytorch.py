"""Stretto on each engine beside plain Gloo, on hosts that are network namespaces."""

import argparse
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import steps
import torch
import torch.distributed as dist
from everyday import everyday_calls

from stretto import _timing, _units
from stretto._bench_cases import make_case

sys.path.append(str(Path(__file__).parents[1] / "tools"))
import namespaces

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
SIZES = [8, 1 << 10, *(1 << bits for bits in range(14, 28, 2))]
ENGINES = ("ucx", "gloo")
Groups = dict[str, Any]


def new_group(name: str) -> Any:
    """Under a world of Gloo's, each of Stretto's groups has an engine of its own."""
    if name == "plain":
        return dist.new_group()
    os.environ["STRETTO_NETWORK"] = name
    return dist.new_group(backend="stretto")


def use_a_new_group(name: str) -> None:
    group = new_group(name)
    dist.all_reduce(torch.zeros(256), group=group)
    dist.destroy_process_group(group)


def show(label: str, contenders: dict[str, _timing.Contender], rounds: int) -> None:
    plain, *ours = _timing.compare(contenders, rounds=rounds).values()
    cells = (f"{seconds * 1e6:>11.0f}{plain / seconds:>7.2f}x" for seconds in ours)
    print(f"{label:<26}{plain * 1e6:>11.0f}", *cells, sep="")


def collectives(groups: Groups, options: argparse.Namespace) -> None:
    for operation in options.ops:
        for size in options.sizes:
            cases = {n: make_case(operation, size, torch.float32, g) for n, g in groups.items()}
            if not all(case.verify() for case in cases.values()):
                raise RuntimeError("wrong result")
            contenders = {name: case.contender for name, case in cases.items()}
            show(f"{operation:<16}{_units.size_text(size):>8}", contenders, options.rounds)


def everyday(groups: Groups, options: argparse.Namespace) -> None:
    def contender(call: Callable[[], object]) -> _timing.Contender:
        return _timing.Contender(lambda _turn: call())

    calls = {
        name: everyday_calls(group) | {"new group": functools.partial(use_a_new_group, name)}
        for name, group in groups.items()
    }
    for label in calls["plain"]:
        show(label, {name: contender(calls[name][label]) for name in groups}, options.rounds)


def training(groups: Groups, options: argparse.Namespace) -> None:
    for label, make in {"DDP step": steps.ddp, "FSDP2 step": steps.fsdp2}.items():
        made = {name: make(group, True) for name, group in groups.items()}
        for turn in range(2):
            plain, *ours = (step(turn) for step in made.values())
            torch.testing.assert_close(ours, [plain] * len(ours))
        contenders = {name: _timing.Contender(step) for name, step in made.items()}
        show(label, contenders, 3 * options.rounds)


PARTS = {"collectives": collectives, "everyday": everyday, "training": training}


def launch(link: str, layout: str) -> None:
    count, each = map(int, layout.split("x"))
    print(f"\n{f'{layout}, {link} (us)':<26}{'plain Gloo':>11}{'on UCX':>19}{'on Gloo':>19}")
    with namespaces.hosts(count, namespaces.LINKS[link]) as hosts:
        prefixes = [
            [*host.enter, "env", "GLOO_SOCKET_IFNAME=eth0"] for host in hosts for _ in range(each)
        ]
        for line in _timing.lines_of_ranks(count * each, ["-u", *sys.argv], prefixes):
            if not line.startswith("[Gloo]"):
                print(line, end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--links", nargs="+", choices=namespaces.LINKS, default=namespaces.LINKS)
    parser.add_argument("--layouts", nargs="+", default=["2x1", "2x2", "3x1"], help="hosts x ranks")
    parser.add_argument("--ops", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if "BENCHMARK_STORE" in os.environ:
        _timing.join("gloo")
        groups = {name: new_group(name) for name in ("plain", *ENGINES)}
        for part in options.parts:
            PARTS[part](groups, options)
        return
    try:
        for link in options.links:
            for layout in options.layouts:
                launch(link, layout)
    except namespaces.NotAllowedError as error:
        print(f"NOT MEASURED: PyTorch between hosts: {error}")


if __name__ == "__main__":
    main()
