"""`stretto bench`: collectives through torch.distributed, with Gloo beside them.

As a program, it is one rank of the benchmark.
"""

import json
import sys
from typing import Any

import torch
import torch.distributed as dist

from . import _core, _timing, _units
from ._bench_cases import make_case

_HEADING = (
    f"{'operation':<15}{'size':>9}{'time (us)':>12}{'bus GB/s':>10}"
    f"{'Gloo (us)':>12}{'bus GB/s':>10}{'speed-up':>10}  verified"
)


def _measure(operation: str, size: int, dtype: torch.dtype, gloo: Any) -> dict[str, Any]:
    cases = {
        "stretto": make_case(operation, size, dtype, dist.group.WORLD),
        "gloo": make_case(operation, size, dtype, gloo),
    }
    seconds = _timing.compare({name: case.contender for name, case in cases.items()})
    row: dict[str, Any] = {"operation": operation, "bytes": cases["stretto"].size}
    for name, case in cases.items():
        time = seconds[name] / case.legs
        row[name] = {
            "microseconds": time * 1e6,
            "bus_gb_per_second": case.size * case.bus_factor / time / 1e9,
            "verified": _timing.slowest(float(not case.verify())) == 0,
        }
    return row | {"speedup": seconds["gloo"] / seconds["stretto"]}


def _line(row: dict[str, Any]) -> str:
    text = f"{row['operation']:<15}{_units.size_text(row['bytes']):>9}"
    for name in ("stretto", "gloo"):
        text += f"{row[name]['microseconds']:>12.1f}{row[name]['bus_gb_per_second']:>10.2f}"
    wrong = [name for name in ("stretto", "gloo") if not row[name]["verified"]]
    return f"{text}{row['speedup']:>9.1f}x  {'WRONG: ' + ', '.join(wrong) if wrong else 'yes'}"


def run(ranks: int, operations: list[str], sizes: list[int], dtype: str, *, as_json: bool) -> int:
    if not as_json:
        print(f"{ranks} ranks, {dtype}, PyTorch {torch.__version__}\n{_HEADING}", flush=True)
    rows = []
    request = json.dumps([operations, sizes, dtype])
    for line in _timing.lines_of_ranks(ranks, ["-m", __name__, request]):
        if line.startswith("{"):  # Gloo prints too.
            rows.append(json.loads(line))
            if not as_json:
                print(_line(rows[-1]), flush=True)
    if as_json:
        setting = {"stretto": _core.__version__, "pytorch": str(torch.__version__), "ranks": ranks}
        print(json.dumps(setting | {"dtype": dtype, "results": rows}, indent=2))
    return 0 if all(row["stretto"]["verified"] for row in rows) else 1


def _be_a_rank(operations: list[str], sizes: list[int], dtype: str) -> None:
    _timing.join()
    gloo = dist.new_group(backend="gloo")
    for operation in operations:
        for size in sizes:
            print(json.dumps(_measure(operation, size, getattr(torch, dtype), gloo)), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    _be_a_rank(*json.loads(sys.argv[1]))
