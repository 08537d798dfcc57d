"""The `stretto` command. It imports PyTorch only for the commands that need it."""

import argparse
import json
import os
import platform
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import _core

OPERATIONS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "all_to_all",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "send_recv",
)
_UNITS = {"": 0, "k": 10, "m": 20, "g": 30}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _sizes(text: str) -> list[int]:
    sizes = []
    for word in text.split(","):
        match = re.fullmatch(r"(\d+) *([kmg]?)(?:i?b)?", word.strip().lower())
        if match is None or int(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{word!r} is not a size such as 8, 16K or 4MiB")
        sizes.append(int(match[1]) << _UNITS[match[2]])
    return sizes


def _operations(text: str) -> list[str]:
    names = list(OPERATIONS) if text == "all" else [word.strip() for word in text.split(",")]
    for name in names:
        if name not in OPERATIONS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(OPERATIONS)}")
    return names


def _ranks(text: str) -> int:
    if not text.isdecimal() or not 2 <= int(text) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 2 to 1024")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="stretto",
        description="Shared-memory collectives for distributed PyTorch.",
        epilog="example: stretto run --nproc-per-node 2 train.py",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"stretto {_core.version}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str, example: str) -> argparse.ArgumentParser:
        epilog = f"example: stretto {name} {example}"
        return commands.add_parser(
            name, help=text, description=text, epilog=epilog, allow_abbrev=False
        )

    run = command(
        "run",
        'torchrun, with "gloo" meaning Stretto and a share of the cores for each rank',
        "--nproc-per-node 2 train.py --epochs 3",
    )
    run.usage = "stretto run [--bind numa] [torchrun's arguments] script.py [its arguments]"
    run.add_argument("--bind", choices=["numa"], help="keep each rank on one NUMA node")

    info = command("info", "show versions, instruction set and CPUs", "--json")
    command("build", "compile the PyTorch adapter now, into the package", "")
    bench = command("bench", "time collectives beside Gloo", "--ranks 4 --sizes 1K,4M")
    bench.add_argument("--ranks", type=_ranks, default=2, help="default: 2")
    bench.add_argument(
        "--ops",
        type=_operations,
        default=",".join(OPERATIONS[:4]),
        help=f"all, or some of {', '.join(OPERATIONS)}; default: the first four",
    )
    bench.add_argument(
        "--sizes",
        type=_sizes,
        default="8,1K,16K,256K,4M,64M",
        help="bytes in a rank's larger buffer; default: %(default)s",
    )
    bench.add_argument(
        "--dtype", choices=["float32", "float64", "bfloat16", "float16"], default="float32"
    )
    for prints_figures in (info, bench):
        prints_figures.add_argument("--json", action="store_true", help="print JSON")
    return parser


def _info(as_json: bool) -> int:
    import torch

    from . import _adapter, _cpus

    adapter = _adapter.find()
    facts = {
        "stretto": _core.version,
        "pytorch": str(torch.__version__),
        "python": platform.python_version(),
        "instruction_set": _core.instruction_sets()[0],
        "cpus_allowed": len(os.sched_getaffinity(0)),
        "cpu_quota": _core.cpu_quota() or None,
        "numa_nodes": len(_cpus.numa_nodes()),
        "l2_bytes": _core.l2_bytes(),
        "built_in": ["cpu", "shared memory"],
        "adapter": adapter and str(adapter),
    }
    if as_json:
        print(json.dumps(facts, indent=2))
        return 0
    facts["adapter"] = facts["adapter"] or "not built yet (`stretto build`, or on first use)"
    for name, value in facts.items():
        text = ", ".join(value) if isinstance(value, list) else value
        print(f"{name.replace('_', ' '):<16} {'none' if text is None else text}")
    return 0


def _own_words(words: list[str]) -> int:
    """How many leading words are ours; after `run` and its own options, they are torchrun's."""
    if words[:1] != ["run"]:
        return len(words)
    count = 1
    while count < len(words) and words[count].partition("=")[0] in ("--bind", "-h", "--help"):
        count += 2 if words[count] == "--bind" else 1
    return count


def _dispatch(arguments: argparse.Namespace, rest: list[str]) -> int:
    if arguments.command == "info":
        return _info(arguments.json)
    if arguments.command == "build":
        from . import _adapter

        print(_adapter.build_for_keeps())
        return 0
    if arguments.command == "run":
        from . import _launch

        return _launch.run(rest, bind_numa=arguments.bind == "numa")
    from . import _bench

    return _bench.run(
        arguments.ranks, arguments.ops, arguments.sizes, arguments.dtype, as_json=arguments.json
    )


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    count = _own_words(words)
    arguments = make_parser().parse_args(words[:count])
    try:
        return _dispatch(arguments, words[count:])
    except RuntimeError as error:
        print(f"stretto: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
