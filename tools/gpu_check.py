"""Builds Stretto once and runs its checks on a GPU, in under 8 minutes and with no network.

Every check runs even if an earlier one has failed, and each leaves a log in the given folder.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

BUILD = Path("build/gpu")
PACKAGE = (BUILD / "package").resolve()
TOTAL_SECONDS = 460
_START = time.monotonic()


def passes(logs: Path, name: str, command: list[str], seconds: float = TOTAL_SECONDS) -> bool:
    """Runs one part, for that long or until the total time is up, and prints its log."""
    log, start = logs / f"{name}.log", time.monotonic()
    environment = os.environ | {"PYTHONPATH": str(PACKAGE)}
    with log.open("w") as output:
        part = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        with suppress(subprocess.TimeoutExpired):
            part.wait(min(seconds, _START + TOTAL_SECONDS - start))
        outcome = {0: "passed", None: "RAN OUT OF TIME"}.get(part.returncode, "FAILED")
        with suppress(ProcessLookupError):  # Stuck ranks would hold the GPU.
            os.killpg(part.pid, signal.SIGKILL)
    print(log.read_text(errors="replace"), end="")
    print(f"gpu-check: {name} {outcome} after {time.monotonic() - start:.0f} s; see {log}")
    return outcome == "passed"


def builds(logs: Path) -> bool:
    """The package and the program that checks the kernel share one build of the core."""
    pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--target", str(PACKAGE)]
    offline = ["--no-index", "--no-build-isolation", "--no-deps"]
    settings = [f"-Cbuild-dir={BUILD}/core", "-Ccmake.define.STRETTO_TESTS=gpu"]
    return passes(logs, "build", [*pip, *offline, *settings, "."])


def main(logs: Path) -> str | None:
    import torch

    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    logs.mkdir(parents=True, exist_ok=True)
    if not builds(logs):
        return "nothing can run without the build"
    program = BUILD / "core/tests/stretto_gpu_check"
    if not program.exists():
        print("gpu-check: the kernel's program was not built, since there is no CUDA toolkit")
    pytest = [sys.executable, "-m", "pytest", "-s", "-v", "-rfEs", "--tb=short", "tests/gpu"]
    results = {
        "kernel": program.exists() and passes(logs, "kernel", [str(program)], 60),
        "adapter": passes(logs, "adapter", [sys.executable, "-m", "stretto", "build"]),
    }
    results["pytorch"] = results["adapter"] and passes(logs, "pytorch", pytest)
    failed = [name for name, has_passed in results.items() if not has_passed]
    return f"these parts have not passed: {', '.join(failed)}" if failed else None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
