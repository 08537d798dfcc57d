"""Breaks the protocols in a copy of the tree, one way at a time, and checks that the tests notice.

The random programs run under ThreadSanitizer, because x86 forgives a weakened ordering.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

COPY = Path("build/mutants")
# What is broken: the file, the text, and what replaces it.
MUTANTS = {
    "a relaxed store of the round": (
        "src/transport/shm/channel.h",
        "round.store(round_ + 1, std::memory_order_release)",
        "round.store(round_ + 1, std::memory_order_relaxed)",
    ),
    "no second buffer": ("src/transport/shm/channel.cpp", "parity * stride", "0 * stride"),
    "a relaxed store of a packet's number": (
        "src/transport/shm/ring.cpp",
        "number.store(++out_.sent, std::memory_order_release)",
        "number.store(++out_.sent, std::memory_order_relaxed)",
    ),
    "no wait for zero-copy readers": (
        "src/coll/shm/collective.cpp",
        "} else if (zero_copy_ranks_.empty()) {",
        "} else if (true) {",
    ),
}


def tests_pass() -> bool:
    build = ["cmake", "--build", f"{COPY}/build", "--target", "stretto_properties"]
    subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    on_two_and_three_ranks = ":".join(f"Sizes/*/{number}" for number in range(2, 6))
    test = [f"{COPY}/build/tests/stretto_properties", f"--gtest_filter={on_two_and_three_ranks}"]
    environment = {"TSAN_OPTIONS": "halt_on_error=1"}
    done = subprocess.run(test, capture_output=True, env=environment, timeout=600, check=False)
    return done.returncode == 0 and b"[  PASSED  ] 4 tests" in done.stdout


def try_each(mutants: dict[str, tuple[Path, str, str, Callable[[], bool]]]) -> str | None:
    """A mutant has a file, a text in it, what replaces that, and the tests that must fail."""
    survivors = []
    for name, (file, text, replacement, still_pass) in mutants.items():
        source = file.read_text()
        if source.count(text) != 1:
            return f"{file} no longer has exactly one {text!r}"
        file.write_text(source.replace(text, replacement))
        if still_pass():
            survivors.append(name)
        print(f"{name}: {'NOT CAUGHT' if name in survivors else 'caught'}", flush=True)
        file.write_text(source)
    return f"{len(survivors)} not caught" if survivors else None


def main() -> str | None:
    for name in ("cmake", "include", "src", "tests", "benchmarks"):
        shutil.copytree(name, COPY / name, dirs_exist_ok=True, copy_function=shutil.copy)
    for name in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(name, COPY)
    options = ["-DSTRETTO_TESTS=ON", "-DSTRETTO_SANITIZE=thread", "-DCMAKE_BUILD_TYPE=None"]
    configure = [
        "cmake",
        "-S",
        str(COPY),
        "-B",
        f"{COPY}/build",
        "-GNinja",
        "-DCMAKE_CXX_FLAGS=-O1",
    ]
    subprocess.run([*configure, *options], check=True, stdout=subprocess.DEVNULL)
    if not tests_pass():
        return "the tests fail with nothing broken"
    return try_each(
        {name: (COPY / file, old, new, tests_pass) for name, (file, old, new) in MUTANTS.items()}
    )


if __name__ == "__main__":
    sys.exit(main())
