"""plot.py RESULTS.json PICTURE: all-reduce on 2 ranks, each library at its best setting."""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from stretto._units import size_text


def best_times(file: Path) -> dict[str, dict[int, float]]:
    times: dict[str, dict[int, float]] = defaultdict(dict)
    rows = [row for row in json.loads(file.read_text())["results"] if row["ranks"] == 2]
    for row in rows:
        wanted = (row["operation"], row["dtype"]) == ("all_reduce", "float32")
        if wanted and row["library"] != "limit":
            by_size, time = times[row["library"]], row["microseconds"]
            by_size[row["bytes"]] = min(time, by_size.get(row["bytes"], time))
    return times


def main() -> None:
    times = best_times(Path(sys.argv[1]))
    ours = times["Stretto"]
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    absolute, relative = figure.subplots(1, 2, sharex=True)
    for library, by_size in times.items():
        width, color = (2.5, "black") if library == "Stretto" else (1.2, None)
        sizes = sorted(by_size.keys() & ours.keys())
        absolute.loglog(sizes, [by_size[s] for s in sizes], label=library, lw=width, color=color)
        relative.loglog(sizes, [by_size[s] / ours[s] for s in sizes], ".-", lw=width, color=color)
    absolute.set(title="All-reduce, float32, 2 ranks", ylabel="microseconds")
    relative.set(title="Time relative to Stretto")
    factors = [1, 1.5, 2, 3, 5, 10, 30, 100]
    relative.set_yticks(factors, [f"{factor}x" for factor in factors])
    absolute.legend(frameon=False)
    for axes in (absolute, relative):
        ticks = sorted(ours)[::2]
        axes.set_xticks(ticks, map(size_text, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stretto"}):
        figure.savefig(sys.argv[2], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
