"""Stretto's C++ API against every MPI that installs here, and against the machine's limits."""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import contenders as roster
from contenders import Contender

from stretto._units import size_text

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
SIZES = [8, 64, *(256 * 4**i for i in range(10))]
LARGE = 4 << 20
ANYWHERE = ("any placement", "0 0")
Row = dict[str, Any]


def run_once(contender: Contender, ranks: int, cases: list[str]) -> tuple[list[Row], str]:
    """What the contender measured, and what went wrong if it did not finish."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        command = [str(contender.program), folder, str(ranks), contender.setting, *cases]
        prefixes = contender.prefixes or [[]] * ranks
        launches = [([*prefixes[rank], *command], {"RANK": str(rank)}) for rank in range(ranks)]
        if contender.launcher:
            launches = [([*contender.launcher, "-n", str(ranks), *command], {})]
        log = stack.enter_context(Path(folder, "log").open("a+"))
        processes = []
        for words, extra in launches:
            environment = os.environ | contender.environment | extra
            process = subprocess.Popen(words, env=environment, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        try:
            finished = all(process.wait(600) == 0 for process in processes)
        except subprocess.TimeoutExpired:
            finished = False
        log.seek(0)
        lines = log.read().splitlines()
    rows = [json.loads(line) for line in lines if line.startswith('{"case"')]
    others = " ".join(line for line in lines if not line.startswith('{"case"'))
    return rows, "" if finished else f"did not finish: {others[:300]}"


def usual_placement(contenders: list[Contender]) -> tuple[str, str]:
    """Its name, and its range of a cache line's latency. A virtual machine's cores may move."""
    probe = next(contender for contender in contenders if contender.setting == "line")
    usual = statistics.median(row["microseconds"] for row in run_once(probe, 2, ["placements"])[0])
    return f"a cache line in {usual:.2f} us", f"{usual / 2} {usual * 2}"


def cases_for(contender: Contender, ranks: int, options: argparse.Namespace) -> list[str]:
    series = [f"{operation}:float32" for operation in options.ops]
    if ranks == 2 and "all_reduce" in options.ops:
        series = ["all_reduce:bfloat16", "all_reduce:float16", *series]
    sizes = [8] if contender.setting in ("line", "bare") else options.sizes
    sizes = [size for size in sizes if ranks == 2 or size <= LARGE]
    # Sizes are the outer loop, so that the dtypes of one size are timed side by side.
    return [f"{name}:{size}" for size in sizes for name in series]


def measure(
    contenders: list[Contender], ranks: int, options: argparse.Namespace, problems: dict[str, str]
) -> list[Row]:
    crowded = ranks > len(os.sched_getaffinity(0))
    taking_part = [
        c
        for c in contenders
        if (c.yields if crowded else "yielding" not in c.setting)
        and (ranks == 2 or c.library != "limit")
    ]
    samples: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for turn in range(options.rounds):
        for contender in taking_part:
            print(f"{ranks} ranks, round {turn + 1}: {contender.name}", file=sys.stderr)
            rows, problem = run_once(contender, ranks, cases_for(contender, ranks, options))
            if problem:
                problems[f"{contender.name}, {ranks} ranks"] = problem
            for row in rows:
                if row["right"]:
                    key = (row["case"], contender.library, contender.setting)
                    samples[key].append(row["microseconds"])
                else:
                    problems[f"{contender.name}, {ranks} ranks, {row['case']}"] = "wrong result"
    results = []
    for (case, library, setting), times in samples.items():
        operation, dtype, size = case.split(":")
        results.append(
            {"ranks": ranks, "operation": operation, "dtype": dtype, "bytes": int(size)}
            | {"library": library, "setting": setting, "microseconds": statistics.median(times)}
        )
    return results


def compare(results: list[Row]) -> dict[tuple[Any, ...], list[tuple[Row, Row]]]:
    """For each series and size, Stretto's row and the fastest peer's."""
    keys = ("ranks", "placement", "operation", "dtype")
    series: dict[tuple[Any, ...], list[tuple[Row, Row]]] = defaultdict(list)
    for ours in (row for row in results if row["library"] == "Stretto"):
        peers = [
            row
            for row in results
            if row["library"] not in ("Stretto", "limit")
            and all(row[key] == ours[key] for key in (*keys, "bytes"))
        ]
        if peers:
            best = min(peers, key=lambda row: row["microseconds"])
            series[tuple(ours[key] for key in keys)].append((ours, best))
    return series


def report(results: list[Row], problems: dict[str, str]) -> None:
    for (ranks, placement, operation, dtype), pairs in compare(results).items():
        ratios = [best["microseconds"] / ours["microseconds"] for ours, best in pairs]
        mean = statistics.geometric_mean(ratios) if min(ratios) > 0 else float("nan")
        print(f"\n{operation}, {dtype}, {ranks} ranks, {placement}: ", end="")
        print(f"{mean:.2f}x, at least {min(ratios):.2f}x")
        for (ours, best), ratio in zip(pairs, ratios, strict=True):
            print(
                f"{size_text(ours['bytes']):>9}{ours['microseconds']:>12.2f} us"
                f"{best['microseconds']:>12.2f} us{ratio:>7.2f}x"
                f"  {best['library']} ({best['setting']})"
            )
    print()
    for row in results:
        # No peer has float16.
        if row["library"] == "limit" or row["dtype"] == "float16":
            print(
                f"{row['library']} ({row['setting']}), {row['dtype']}, {size_text(row['bytes'])}: "
                f"{row['microseconds']:.3f} us"
            )
    for name, problem in problems.items():
        print(f"NOT MEASURED: {name}: {problem}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that holds bench_stretto")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--ops", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="where to write every figure")
    options = parser.parse_args()
    contenders, problems = roster.assemble(options.build.resolve())
    results = []
    for ranks in options.ranks:
        name, line = usual_placement(contenders) if ranks == 2 else ANYWHERE
        placed = [
            dataclasses.replace(c, environment=c.environment | {"WANTED_LINE": line})
            for c in contenders
        ]
        failures: dict[str, str] = {}
        results += [row | {"placement": name} for row in measure(placed, ranks, options, failures)]
        problems |= {f"{who}, {name}": why for who, why in failures.items()}
    if options.json:
        record = {"versions": roster.versions(), "not_measured": problems, "results": results}
        options.json.write_text(json.dumps(record, indent=1))
    report(results, problems)
    return int(any(name.startswith("Stretto") for name in problems))


if __name__ == "__main__":
    sys.exit(main())
