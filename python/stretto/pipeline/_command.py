"""`stretto schedule`."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from .. import _core
from .._parser import Parser, WrongCallError, add_json
from .._units import counted
from ._schedule import UNIT_COSTS, Schedule, native_costs, read_file


def _costs(text: str) -> list[list[float]]:
    try:
        sets = [[float(word) for word in part.split(",")] for part in text.split("/")]
    except ValueError:
        sets = [[]]
    if any(len(times) not in (3, 4) for times in sets):
        raise argparse.ArgumentTypeError(f"{text!r} is not F,I,W or F,I,W,C, such as 2,2,1,0.1")
    return sets


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)


def add_to(stretto: Parser) -> None:
    schedule = stretto.command(
        "schedule", "plan, check and show pipeline schedules", "show plan.csv"
    )
    build = schedule.command(
        "build",
        "print a schedule as PyTorch's CSV",
        "auto --ranks 4 --microbatches 12 --costs 2,2,1,0.1 --memory 8 > plan.csv",
        _build,
    )
    build.add_argument("kind", metavar="KIND", help=", ".join(_core.SCHEDULE_KINDS))
    build.add_argument("--ranks", type=_count, required=True, metavar="P")
    build.add_argument("--microbatches", type=_count, required=True, metavar="M")
    build.add_argument(
        "--stages-per-rank",
        type=_count,
        metavar="V",
        help="for interleaved (default: 2), and 1 or 2 for auto",
    )
    build.add_argument(
        "--memory",
        type=float,
        metavar="X",
        help="a rank's limit, in one stage's activations for one microbatch; auto's default: the "
        "number of stages",
    )
    build.add_argument(
        "--transfers", action="store_true", help="add the sends and receives (compute_comms)"
    )
    build.add_argument(
        "--pytorch", metavar="VERSION", help="that is to run the transfers; default: the installed"
    )
    check = schedule.command(
        "check", "prove a schedule complete and free of deadlock", "plan.csv", _check
    )
    show = schedule.command("show", "draw a schedule's timeline", "plan.csv --svg plan.svg", _show)
    for reads in (check, show):
        reads.add_argument("file", metavar="FILE", help="a CSV file, or - for standard input")
    show.add_argument(
        "--svg", nargs="?", const="-", metavar="OUT", help="write SVG, by default to the output"
    )
    for command in (build, check, show):
        command.add_argument(
            "--costs",
            type=_costs,
            action="extend",
            metavar="F,I,W,C",
            help="a stage's times, and that of a transfer; give it once, or once for each stage; "
            "default: 1,1,1,0",
        )
        command.add_argument(
            "--weight-memory",
            type=float,
            default=_core.WEIGHT_MEMORY,
            metavar="R",
            help="the share of activations that is kept from I until W; default: %(default)s",
        )
        add_json(command)


def _costs_in(arguments: argparse.Namespace) -> _core.Costs:
    return native_costs(arguments.costs or UNIT_COSTS, arguments.weight_memory)


def _metrics(schedule: _core.Schedule, arguments: argparse.Namespace) -> dict[str, Any]:
    try:
        return schedule.simulate(_costs_in(arguments))
    except ValueError as error:
        raise WrongCallError(error) from None


def _summary(metrics: dict[str, Any], arguments: argparse.Namespace) -> str:
    text = (
        f"{counted(metrics['ranks'], 'rank')}, {counted(metrics['stages'], 'stage')}, "
        f"{counted(metrics['microbatches'], 'microbatch', 'microbatches')}; "
        f"bubble rate {metrics['bubble_rate']:.4f}, makespan {metrics['makespan']:.6g}, "
        f"peak memory {metrics['peak_memory']:.4g}"
    )
    return text if arguments.costs else f"{text}, at unit costs"


def _read(name: str) -> _core.Schedule:
    if name == "-":
        return read_file(sys.stdin.buffer, "standard input")
    with Path(name).open("rb") as file:
        return read_file(file, name)


def _build(arguments: argparse.Namespace) -> int:
    size = (arguments.ranks, arguments.microbatches, arguments.stages_per_rank)
    try:
        costs = _costs_in(arguments)
        schedule = _core.build_schedule(
            arguments.kind, *size, costs, arguments.memory, step_barrier=False
        )
        csv = Schedule._of(schedule).csv(transfers=arguments.transfers, pytorch=arguments.pytorch)
    except ValueError as error:
        raise WrongCallError(error) from None
    metrics = _metrics(schedule, arguments)
    if arguments.json:
        print(json.dumps(metrics | {"csv": csv}, indent=2))
    else:
        print(csv, end="", flush=True)
        print(_summary(metrics, arguments), file=sys.stderr)
    return 0


def _check(arguments: argparse.Namespace) -> int:
    try:
        schedule = _read(arguments.file)
    except ValueError as error:
        if arguments.json:
            print(json.dumps({"valid": False, "error": str(error)}, indent=2))
        raise
    metrics = _metrics(schedule, arguments)
    text = f"complete and free of deadlock: {_summary(metrics, arguments)}"
    print(json.dumps({"valid": True} | metrics, indent=2) if arguments.json else text)
    return 0


def _show(arguments: argparse.Namespace) -> int:
    schedule = _read(arguments.file)
    metrics, costs = _metrics(schedule, arguments), _costs_in(arguments)
    if arguments.svg == "-":
        print(schedule.draw_svg(costs), end="")
        return 0
    if arguments.svg:
        out = Path(arguments.svg)
        if arguments.file != "-" and out.exists() and out.samefile(arguments.file):
            raise WrongCallError(f"--svg would overwrite the schedule {arguments.file}")
        out.write_text(schedule.draw_svg(costs))
    elif not arguments.json:
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(schedule.draw_text(costs, shutil.get_terminal_size((120, 0)).columns, colour), end="")
    print(json.dumps(metrics, indent=2) if arguments.json else _summary(metrics, arguments))
    return 0
