"""What keeping the record costs, and how fast traces are read: traces.py BUILD_FOLDER."""

import importlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any


def nanoseconds(folder: str, calls: int, **settings: str) -> float:
    command = [f"{sys.argv[1]}/bench_recording", folder, str(calls)]
    return float(subprocess.check_output(command, env=os.environ | settings))


def run_command(*words: str) -> tuple[dict[str, Any], float, float]:
    """What it printed, its seconds, and its peak MiB."""
    command = [sys.executable, "-m", "stretto", *words, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
    return json.loads(output), time.perf_counter() - start, peak


def summarise(path: Path, calls: int) -> tuple[float, float]:
    summary, seconds, peak = run_command("trace", "summary", str(path))
    if summary["calls"]["all_reduce"] != calls:
        raise RuntimeError("wrong result")
    return seconds, peak


def write_hung_job(folder: Path, shape: tuple[int, int, int], steps: int) -> list[int]:
    """Returns the faulty ranks. The tests have the simulator."""
    sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
    job = importlib.import_module("hung_job").hung_job(1, shape, ["frozen", "gpu"], steps)
    job.write_dumps(folder)
    return list(job.shown())


def diagnose_dumps(shape: tuple[int, int, int], steps: int) -> None:
    # The simulator's memory would count towards the doctor's peak, so it runs in another process.
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1) as pool:
            faulty = pool.submit(write_hung_job, Path(folder), shape, steps).result()
        sizes = [file.stat().st_size for file in Path(folder).iterdir()]
        diagnosis, seconds, peak = run_command("doctor", folder)
    if diagnosis["suspects"] != faulty:
        raise RuntimeError("wrong result")
    print(f"{len(sizes)} dumps of {steps} steps, {sum(sizes) / 1e6:.0f} MB:", end=" ")
    print(f"diagnosed in {seconds:.1f} s and {peak:.0f} MiB")


def profile_training(folder: str) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("stretto", f"file://{folder}/store", rank=0, world_size=1)
    layer = torch.nn.TransformerEncoderLayer(32, 2, 64)
    model = torch.nn.parallel.DistributedDataParallel(layer)
    with torch.profiler.profile(record_shapes=True) as profile:
        for _ in range(10):
            model(torch.ones(4, 2, 32)).sum().backward()
    profile.export_chrome_trace(f"{folder}/small.json")


def grow(folder: str, size: int) -> tuple[Path, int]:
    """Repeats the events of a real trace. Returns the file, and the all-reduces in it."""
    text = Path(folder, "small.json").read_text()
    start = text.index("[", text.index('"traceEvents"')) + 1
    end = json.JSONDecoder().raw_decode(text, start - 1)[1] - 1
    times = size // (end - start) + 1
    with (path := Path(folder, "large.json")).open("w") as file:
        file.writelines([text[:start], *[text[start:end], ","] * (times - 1), text[start:]])
    return path, times * text.count('"Collective name": "allreduce"')


def main() -> None:
    diagnose_dumps((8, 125, 10), steps=7)
    diagnose_dumps((8, 5, 10), steps=113)
    with tempfile.TemporaryDirectory() as folder:
        pairs = [
            (
                nanoseconds(folder, 10**6),
                nanoseconds(folder, 10**6, STRETTO_TRACE=f"{folder}/short"),
            )
            for _ in range(7)
        ]
        off, on = map(statistics.median, zip(*pairs, strict=True))
        print(f"\na call: {off:.0f} ns, and {on:.0f} ns under STRETTO_TRACE")
        nanoseconds(folder, 10**7, STRETTO_TRACE=f"{folder}/long", STRETTO_TRACE_MIB="2048")
        seconds, peak = summarise(Path(folder, "long"), 10**7)
        print(f"10 million calls of one rank: summarised in {seconds:.1f} s and {peak:.0f} MiB")
        if os.fork() == 0:  # PyTorch's memory would count towards later peaks.
            profile_training(folder)
            os._exit(0)
        os.wait()
        path, calls = grow(folder, 500 * 10**6)
        (seconds, peak), megabytes = summarise(path, calls), path.stat().st_size / 1e6
        print(
            f"{megabytes:.0f} MB of Kineto trace: {megabytes / seconds:.0f} MB/s, in {peak:.0f} MiB"
        )


if __name__ == "__main__":
    main()
