"""`stretto doctor`, `stretto trace` and `stretto replay`."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from .. import _core
from .._parser import Parser, WrongCallError, add_json
from .._units import counted, rounded_size

_PATH = (
    "a Stretto record, Kineto trace, execution trace, flight-recorder dump or job's log: "
    "a file, a folder or an archive"
)
_OUTPUTS = {"perfetto": "trace.pftrace", "chakra": "chakra", "param": "param"}
_SCRIPTS = ("common", "verdict", "timeline", "tables")
# For each format, the start of a note, and the operations that its usual reader cannot run.
_NOT_RUN = {
    "chakra": ("ASTRA-sim stops at", {"barrier", "reduce", "gather", "scatter"}),
    "param": ("PARAM's replayer stops at", {"broadcast"}),
}


def add_to(stretto: Parser) -> None:
    doctor = stretto.command("doctor", "say why a job hung, died or is slow", "traces/", _doctor)
    replay = stretto.command(
        "replay",
        "issue a trace's calls again, and time them",
        "traces/ --backend stretto,gloo",
        _replay,
    )
    trace = stretto.command("trace", "summarise, view or convert a trace", "summary traces/")
    summary = trace.command("summary", "count calls, bytes and time", "traces/ --json", _summary)
    report = trace.command("report", "write one HTML page", "traces/ -o report.html", _report)
    export = trace.command("export", "write another format", "traces/ --format chakra", _export)
    source = doctor.add_mutually_exclusive_group(required=True)
    source.add_argument("path", nargs="?", type=Path, metavar="PATH", help=_PATH)
    source.add_argument(
        "--pid", type=int, help="ask a running job instead: one of its ranks, or its launcher"
    )
    for command in (replay, summary, report, export):
        command.add_argument("path", type=Path, metavar="PATH", help=_PATH)
    replay.add_argument(
        "--backend", default="stretto", help="one or more, with commas; default: %(default)s"
    )
    replay.add_argument("--paced", action="store_true", help="keep the recorded gaps between calls")
    for command in (doctor, replay, summary):
        add_json(command)
    report.add_argument(
        "-o", "--output", type=Path, default="report.html", help="default: %(default)s"
    )
    export.add_argument("--format", choices=[*_OUTPUTS], required=True)
    export.add_argument(
        "-o",
        "--output",
        type=Path,
        help="a file for perfetto, and a folder for the others; default: "
        + ", ".join(_OUTPUTS.values()),
    )


def _load(path: Path, *, totals_only: bool = False) -> tuple[_core.Trace, dict[str, Any]]:
    from . import files

    trace, notes = files.load(path, totals_only=totals_only)
    summary = json.loads(trace.summary())
    summary["notes"] = notes + summary["notes"]
    return trace, summary


def _headline(summary: dict[str, Any]) -> str:
    calls, ranks = sum(summary["calls"].values()), len(summary["by_rank"])
    return f"{summary['format']}: {counted(calls, 'call')} of {counted(ranks, 'rank')}"


def _print_notes(notes: list[str]) -> None:
    for note in notes:
        print(f"note: {note}", file=sys.stderr)


def _doctor_of_running_job(arguments: argparse.Namespace) -> int:
    from . import running_job

    job = _core.diagnose_running_job(running_job.find_arenas(arguments.pid))
    if arguments.json:
        print(json.dumps(job, indent=2))
        return int(bool(job["findings"]))
    print(f"A running job of {counted(job['ranks'], 'rank')} on {counted(job['hosts'], 'host')}")
    verdicts = [finding["text"] for finding in job["findings"]] + job["notes"]
    for text in verdicts or ["Nothing is wrong: no call has failed, or has waited for a second."]:
        print(f"\n{text}")
    print("\nWhere the ranks are, innermost frame first:")
    for place in job["places"]:
        print(f"  {place['text']}")
    return int(bool(job["findings"]))


def _doctor(arguments: argparse.Namespace) -> int:
    if arguments.pid is not None:
        return _doctor_of_running_job(arguments)
    trace, summary = _load(arguments.path)
    diagnosis = json.loads(trace.diagnosis())
    if not diagnosis["findings"] and not summary["calls"] and diagnosis["outcome"] == "healthy":
        _print_notes(summary["notes"])
        raise ValueError(f"{arguments.path} has no call to examine")
    if arguments.json:
        del diagnosis["waits"]
        print(json.dumps(diagnosis | {"notes": summary["notes"]}, indent=2))
    else:
        evidence = [finding["text"] for finding in diagnosis["findings"]]
        print(diagnosis["verdict"], *evidence, _headline(summary), sep="\n\n", flush=True)
        _print_notes(summary["notes"])
    return int(diagnosis["outcome"] != "healthy")


def _summary(arguments: argparse.Namespace) -> int:
    summary = _load(arguments.path, totals_only=True)[1]
    if arguments.json:
        print(json.dumps(summary, indent=2))
        return 0
    _print_notes(summary["notes"])
    print(_headline(summary))
    tables = {
        "operation": [(row["operation"], row) for row in summary["by_operation"]],
        "group": [(row["title"], row) for row in summary["by_group"]],
        "size": [(f"to {rounded_size(row['most_bytes'])}", row) for row in summary["by_size"]],
    }
    width = max((len(name) for rows in tables.values() for name, _ in rows), default=0) + 2
    exposed, hidden = summary["exposed_seconds"], summary["hidden_seconds"]
    times = {"seconds": "seconds"} if summary["timed"] else {}
    if exposed + hidden > 0:
        times = {"exposed s": "exposed_seconds", "hidden s": "hidden_seconds"}
    for title, rows in tables.items():
        print(f"\n{title:<{width}}" + "".join(f"{name:>12}" for name in ("calls", "bytes", *times)))
        for name, row in rows:
            cells = f"{name:<{width}}{row['calls']:>12,}{rounded_size(row['bytes']):>12}"
            print(cells + "".join(f"{row[key]:>12.4f}" for key in times.values()))
    if exposed + hidden > 0:
        share = hidden / (exposed + hidden)
        print(f"\nOver all ranks, {exposed:.4f} s are exposed", end=" ")
        print(f"and {hidden:.4f} s ({share:.0%}) hidden.")
    else:
        print("\nThis trace does not tell how much time is exposed.")
    if count := summary["unfinished"]:
        print(f"Unfinished calls, whose time is left out: {count:,}. See stretto doctor.")
    return 0


def _write(outputs: dict[Path, Any], source: Path) -> None:
    """`outputs` maps files to functions that make their content."""
    from . import files

    inputs = {path.resolve() for path in files.paths_under(source)}
    for path in outputs:
        # No trace is a page, so an earlier report in the trace's folder may be replaced.
        if path.resolve() in inputs and path.suffix != ".html":
            raise WrongCallError(
                f"{path} is among the files that were read; choose another --output"
            )
    for path, make in outputs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(make())
    print(os.path.commonpath([path.absolute() for path in outputs]))


def _report(arguments: argparse.Namespace) -> int:
    trace, summary = _load(arguments.path)
    _print_notes(summary["notes"])
    diagnosis = json.loads(trace.diagnosis())
    data = {
        "title": str(arguments.path),
        "headline": _headline(summary),
        "summary": summary,
        "diagnosis": diagnosis,
        "timeline": json.loads(trace.timeline(diagnosis["suspects"])),
        "tables": json.loads(trace.tables()),
    }
    # With no "<", no name can end the script element that holds the data.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    folder = Path(__file__).parent / "report"
    script = "\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    page = (folder / "page.html").read_text("utf-8").replace("/*SCRIPT*/", script)
    _write({arguments.output: page.replace("/*DATA*/", text).encode}, arguments.path)
    return 0


def _export(arguments: argparse.Namespace) -> int:
    trace, summary = _load(arguments.path)
    _print_notes(summary["notes"])
    reader, operations = _NOT_RUN.get(arguments.format, ("", set()))
    if not_run := sorted(operations & summary["calls"].keys()):
        _print_notes([f"{reader} these operations of the export: {', '.join(not_run)}."])
    if arguments.format != "perfetto" and "unknown" in summary["calls"]:
        _print_notes(["The calls whose operation is unknown are left out."])
    output = arguments.output or Path(_OUTPUTS[arguments.format])
    ranks = [row["rank"] for row in summary["by_rank"]]
    outputs: dict[str, dict[Path, Any]] = {
        "perfetto": {output: trace.perfetto},
        "chakra": {output / f"trace.{r}.et": lambda r=r: trace.chakra(r) for r in ranks},
        "param": {output / f"{r}.json": lambda r=r: trace.param(r) for r in ranks},
    }
    _write(outputs[arguments.format], arguments.path)
    return 0


def _replay(arguments: argparse.Namespace) -> int:
    trace, summary = _load(arguments.path)
    try:
        plan = trace.replay()
    except ValueError as error:
        raise ValueError(f"{arguments.path} cannot be replayed: {error}") from None
    if arguments.paced and summary["format"] == "execution trace":
        raise WrongCallError("an execution trace has no times, so it cannot be --paced")
    # This is set before PyTorch is imported, so that "gloo" means the real Gloo.
    os.environ["STRETTO_REPLACE_GLOO"] = "0"
    from . import replay

    notes = summary["notes"] + plan.notes
    if not arguments.json:
        _print_notes(notes)
    backends = [name.strip() for name in arguments.backend.split(",")]
    result = replay.compare(plan, trace.channels(), backends, paced=arguments.paced)
    print(
        json.dumps(result | {"notes": notes}, indent=2) if arguments.json else replay.table(result)
    )
    return 0
