"""The `stretto` command. It imports PyTorch only for the commands that need it."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Sequence

from . import _bench_command, _core
from ._parser import Parser, WrongCallError, add_json
from ._trace import command as trace_command
from .pipeline import _command as schedule_command


def make_parser() -> Parser:
    parser = Parser(
        prog="stretto",
        description="A communication runtime for distributed PyTorch.",
        epilog="example: stretto run --nproc-per-node 2 train.py",
    )
    parser.add_argument("--version", action="version", version=f"stretto {_core.__version__}")
    run = parser.command(
        "run",
        'torchrun, with "gloo" meaning Stretto and a share of the cores for each rank',
        "--nproc-per-node 2 train.py --epochs 3",
        _launch,
    )
    run.usage = (
        "stretto run [--bind numa] [--survive] [torchrun's arguments] script.py [its arguments]"
    )
    run.add_argument("--bind", choices=["numa"], help="keep each rank on one NUMA node")
    run.add_argument(
        "--survive", action="store_true", help="let the other ranks go on when one fails"
    )

    add_json(parser.command("info", "show versions, instruction set and CPUs", "--json", _info))
    parser.command("build", "compile the PyTorch adapter now, into the package", "", _build)
    _bench_command.add_to(parser)
    schedule_command.add_to(parser)
    trace_command.add_to(parser)
    return parser


def _info(arguments: argparse.Namespace) -> int:
    import torch

    from . import _adapter, _ucx

    adapter = _adapter.find()
    network, reason = _ucx.choose_engine()
    built_in = ["cpu", "shared memory", "hosts"]
    if _core.has_cuda_kernels():
        built_in.append("cuda kernels")
    facts = {
        "stretto": _core.__version__,
        "pytorch": str(torch.__version__),
        "python": platform.python_version(),
        "instruction_set": _core.instruction_sets()[0],
        "cpus_allowed": len(os.sched_getaffinity(0)),
        "cpu_quota": _core.cpu_quota() or None,
        "numa_nodes": len(_core.numa_nodes(os.sched_getaffinity(0))),
        "l2_bytes": _core.l2_bytes(),
        "built_in": built_in,
        "network": network,
        "network_reason": reason,
        "adapter": None if adapter is None else str(adapter),
    }
    if arguments.json:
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
    count, own_options = 1, ("--bind", "--survive", "-h", "--help")
    while count < len(words) and words[count].partition("=")[0] in own_options:
        count += 2 if words[count] == "--bind" else 1
    return count


def _build(arguments: argparse.Namespace) -> int:
    from . import _adapter

    print(_adapter.build_ahead_of_time())
    return 0


def _launch(arguments: argparse.Namespace) -> int:
    from ._run import run

    return run(arguments.rest, bind_numa=arguments.bind == "numa", survive=arguments.survive)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    count = _own_words(words)
    arguments = make_parser().parse_args(words[:count], argparse.Namespace(rest=words[count:]))
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader has gone, as under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"stretto: {cause}", file=sys.stderr)
        return 2 if isinstance(error, FileNotFoundError | IsADirectoryError) else 1
    except (WrongCallError, RuntimeError, ValueError) as error:
        print(f"stretto: {error}", file=sys.stderr)
        return 2 if isinstance(error, WrongCallError) else 1
    except KeyboardInterrupt:
        return 130
    return status
