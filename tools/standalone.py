"""Compiles each source file and each header by itself, from the project's root.

The build compiles many files as one unit, where a file can lean on what another has included.
The adapter is also compiled against the oldest PyTorch that Stretto supports.
Arguments, if there are any, name the files or folders to check.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import environment
import units
from units import Unit

FOLDERS = ("include", "src", "tests")


def include_flags(configured: list[Unit]) -> list[str]:
    """Finds the headers of the tests, and of every library that the build uses."""
    folders: dict[str, None] = {}
    for unit in configured:
        for flag, value in zip(unit.flags, unit.flags[1:], strict=False):
            if flag == "-isystem":
                folders[value] = None
    libraries = [word for folder in folders for word in ("-isystem", folder)]
    return [*units.OWN_FLAGS, "-Itests", *libraries]


def single_files() -> list[Unit]:
    """Leaves out the source files that the build itself compiles alone, or does not compile."""
    configured = units.configured()
    in_unity = {member.resolve() for unit in configured for member in unit.members()}
    common = include_flags(configured)
    adapter_flags = units.adapter_flags(units.installed_torch())
    special = {
        units.ADAPTER: adapter_flags,
        units.BINDINGS: units.binding_flags(),
        units.SIMULATED: [*adapter_flags, "-Itests"],
    }
    found = []
    for file in sorted(file for folder in FOLDERS for file in Path(folder).rglob("*")):
        flags = next((special[folder] for folder in file.parents if folder in special), None)
        is_grouped = flags is not None or file.resolve() in in_unity
        if file.suffix == ".h" or (file.suffix == ".cpp" and is_grouped):
            found.append(Unit(file, flags or common))
    return found


def compiles(unit: Unit) -> bool:
    command = [
        *units.COMPILER,
        *unit.flags,
        "-w",
        "-fsyntax-only",
        "-c",
        "-x",
        "c++",
        str(unit.file),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line][:5]
        print(f"FAILED: {unit.file}", *errors, sep="\n", flush=True)
    return done.returncode == 0


def main() -> int:
    wanted = sys.argv[1:] or FOLDERS
    files = [unit for unit in single_files() if any(map(unit.file.is_relative_to, wanted))]
    if any(map(units.ADAPTER.is_relative_to, wanted)):
        oldest = environment.RELEASES[0]
        print(f"Checking the adapter against the headers of PyTorch {oldest} too", flush=True)
        files.insert(0, units.whole_adapter(environment.torch_to_compile_against(oldest)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(compiles, files))
    print(f"standalone: {sum(results)} of {len(results)} files compile by themselves")
    return int(not results or not all(results))


if __name__ == "__main__":
    sys.exit(main())
