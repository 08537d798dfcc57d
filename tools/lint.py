"""Runs every static check, from the project's root. `--fix` reformats instead."""

import functools
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import units
from environment import DOWNLOADS
from units import Unit, together

FOLDERS = ("include", "src", "tests", "benchmarks", "examples")
CPP = sorted(
    str(f) for d in FOLDERS for f in Path(d).rglob("*") if f.suffix in (".h", ".cpp", ".cu")
)
PEERS = DOWNLOADS / "peers"
TIDY = ["clang-tidy", "--quiet", "--config-file=.clang-tidy", "--extra-arg=-Wno-everything"]
# It holds an empty file for each input that clang-tidy has found clean, in any checkout.
CLEAN = DOWNLOADS / "tidy"


def passes(command: list[str]) -> bool:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(f"FAILED: {' '.join(command[:5])}\n{done.stdout}{done.stderr}", flush=True)
    return done.returncode == 0


def units_to_tidy() -> list[Unit]:
    adapter = [*sorted(units.ADAPTER.rglob("*.cpp")), Path("benchmarks/null_backend.cpp")]
    torch_flags = units.adapter_flags(units.installed_torch())
    found = [
        together("adapter", adapter, torch_flags),
        together("simulated", sorted(units.SIMULATED.glob("*.cpp")), [*torch_flags, "-Itests"]),
        together("module", sorted(units.BINDINGS.rglob("*.cpp")), units.binding_flags()),
        together("example", [Path("examples/cpp/main.cpp")], units.OWN_FLAGS),
        *units.configured(),
    ]
    for name, peer in {"mpi": "openmpi", "ucc": "openmpi", "oneccl": "oneccl"}.items():
        source = Path(f"benchmarks/native/with_{name}.cpp")
        headers = PEERS / peer / "include"
        if headers.exists():
            found.append(together(name, [source], [*units.OWN_FLAGS, "-isystem", str(headers)]))
        else:
            print(f"clang-tidy skips {source} until `make bench` has installed its library")
    return found


@functools.cache
def tidy_settings() -> bytes:
    return subprocess.check_output(["clang-tidy", "--version"]) + Path(".clang-tidy").read_bytes()


def fingerprint(unit: Unit, command: list[str]) -> str | None:
    """Covers clang-tidy's version and settings, the command, and every file that the unit reads.

    It leaves out where the checkout is. It is None if the unit cannot be preprocessed.
    """
    try:
        files = unit.files_read()
    except subprocess.CalledProcessError:
        return None
    digest = hashlib.sha256(tidy_settings())
    digest.update(repr([*command, *map(str, files)]).replace(str(Path.cwd()), ".").encode())
    for file in files:
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def is_tidy(unit: Unit) -> bool:
    command = [*TIDY, str(unit.file), "--", *unit.flags]
    before = fingerprint(unit, command)
    if before is not None and (CLEAN / before).exists():
        return True
    if not passes(command):
        return False
    # A file may have been edited while clang-tidy ran.
    if before is not None and fingerprint(unit, command) == before:
        CLEAN.mkdir(parents=True, exist_ok=True)
        (CLEAN / before).touch()
    return True


def main() -> int:
    if "--fix" in sys.argv:
        fixes = [["clang-format", "-i", *CPP], ["ruff", "check", "--fix-only"], ["ruff", "format"]]
        return int(not all(map(passes, fixes)))
    commands = [
        ["mypy"],
        ["clang-format", "--dry-run", "--Werror", *CPP],
        ["ruff", "format", "--check"],
        ["ruff", "check"],
        [sys.executable, "tools/layers.py"],
        [sys.executable, "tools/surface.py"],
    ]
    checks: list[Callable[[], bool]] = [functools.partial(passes, words) for words in commands]
    checks += [functools.partial(is_tidy, unit) for unit in units_to_tidy()]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda check: check(), checks))
    print(f"lint: {sum(results)} of {len(results)} checks are clean")
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
