"""Compiles a Python extension against PyTorch, with nothing but a C++ compiler.

`torch` is the folder of PyTorch's package. It is not imported, so it need not be able to run.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


class BuildError(RuntimeError):
    pass


def find() -> list[str]:
    chosen = os.environ.get("CXX", "").strip()
    candidates = [shlex.split(chosen)] if chosen else [["c++"], ["g++"], ["clang++"]]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(f"CXX={chosen} was not found" if chosen else "no C++ compiler was found")


def torch_flags(torch: Path) -> list[str]:
    python = Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BuildError(f"Python.h is not in {python}; install python3-dev or its equivalent")
    # conda keeps some of PyTorch's headers with the environment's.
    folders = [torch / "include", torch / "include/torch/csrc/api/include", python]
    if not (torch / "include/pybind11").exists():
        folders.append(Path(sys.base_prefix) / "include")
    includes = [word for folder in folders for word in ("-isystem", str(folder))]
    return ["-std=c++20", "-DUSE_DISTRIBUTED", "-DNDEBUG", *includes]


def _run(command: list[str]) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        lines = [line for line in done.stderr.splitlines() if "error" in line][:5]
        raise BuildError(
            f"{command[0]} failed (GCC 12, Clang 16 or newer is needed):\n"
            + ("\n".join(lines) or done.stderr[-2000:])
        )


def build(
    compiler: list[str],
    torch: Path,
    units: Sequence[Sequence[Path]],
    target: Path,
    includes: Sequence[Path] = (),
    libraries: Sequence[Path] = (),
) -> None:
    """Builds `target`. Each of `units` is a list of files that is compiled as one translation unit.

    The units are compiled in parallel, and their object files are written next to `target`.
    """
    flags = [*torch_flags(torch), "-O2", "-fPIC", "-fvisibility=hidden", "-w"]
    flags += [word for folder in includes for word in ("-iquote", str(folder))]
    objects = [str(target.with_name(f"unit{i}.o")) for i in range(len(units))]

    def compile_unit(files: Sequence[Path], output: str) -> None:
        included = [word for file in files for word in ("-include", str(file))]
        _run([*compiler, *flags, *included, "-c", "-x", "c++", os.devnull, "-o", output])

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(compile_unit, units, objects))
    # The libraries are loaded before the extension is, so it needs no path to them.
    folders = [f"-L{torch / 'lib'}", f"-L{Path(sys.base_prefix) / 'lib'}"]
    names = ["-lc10", "-ltorch_cpu", "-ltorch_python", *map(str, libraries)]
    _run([*compiler, "-shared", *objects, *folders, *names, "-o", str(target)])


def build_adapter(compiler: list[str], torch: Path, package: Path, target: Path) -> None:
    """`package` is the folder of an installed Stretto, which holds the adapter's source."""
    sources = sorted((package / "_source/torch").glob("*.cpp"))
    # Each unit parses PyTorch's headers once, which is most of the time.
    with_python = [file for file in sources if file.name.startswith("python_")]
    units = [with_python, [file for file in sources if file not in with_python]]
    build(compiler, torch, units, target, [package / "_source"], [package / "libstretto.so"])
