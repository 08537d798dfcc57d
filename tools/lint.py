"""Runs every static check, from the project's root. `--fix` reformats instead."""

import json
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environment import DOWNLOADS

FOLDERS = ("include", "src", "tests", "benchmarks", "examples")
CPP = sorted(
    str(f) for d in FOLDERS for f in Path(d).rglob("*") if f.suffix in (".h", ".cpp", ".cu")
)
PEERS = DOWNLOADS / "peers"
TIDY = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "--extra-arg=-Wno-everything"]


def tidy_together(name: str, files: list[Path], flags: list[str]) -> list[str]:
    """As one unit, which parses the large headers once."""
    unit = Path("build/lint") / f"{name}.cpp"
    unit.parent.mkdir(exist_ok=True)
    unit.write_text("".join(f'#include "{file.resolve()}"\n' for file in files))
    own = [f"-I{Path(folder).resolve()}" for folder in ("include", "src")]
    return [*TIDY, str(unit), "--", "-std=c++20", *own, '-DSTRETTO_VERSION=""', *flags]


def tidy_commands() -> list[list[str]]:
    import pybind11

    from stretto._compiler import torch_flags

    adapter = [*sorted(Path("src/torch").glob("*.cpp")), Path("benchmarks/null_backend.cpp")]
    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    commands = [
        tidy_together("adapter", adapter, torch_flags()),
        tidy_together("module", sorted(Path("src/python").glob("*.cpp")), python),
        tidy_together("example", [Path("examples/cpp/main.cpp")], []),
    ]
    for unit in json.loads(Path("build/core/compile_commands.json").read_text()):
        commands.append([*TIDY, "-p", "build/core", unit["file"]])
    for name, peer in {"mpi": "openmpi", "ucc": "openmpi", "oneccl": "oneccl"}.items():
        source = Path(f"benchmarks/native/with_{name}.cpp")
        if (PEERS / peer / "include").exists():
            commands.append(tidy_together(name, [source], ["-isystem", f"{PEERS}/{peer}/include"]))
        else:
            print(f"clang-tidy skips {source} until `make bench` has installed its library")
    return commands


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(f"FAILED: {' '.join(command[:5])}\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def main() -> int:
    if "--fix" in sys.argv:
        fixes = [["clang-format", "-i", *CPP], ["ruff", "check", "--fix-only"], ["ruff", "format"]]
        return int(not all(map(passes, fixes)))
    commands = [
        *tidy_commands(),
        ["mypy"],
        ["clang-format", "--dry-run", "--Werror", *CPP],
        ["ruff", "format", "--check"],
        ["ruff", "check"],
        [sys.executable, "tools/layers.py"],
        [sys.executable, "tools/surface.py"],
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, commands))
    print(f"lint: {sum(results)} of {len(results)} checks are clean")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
