"""Removes a stream wait or an owner from a copy of the installed package, one at a time, and checks
that the tests on the simulated device notice."""

import functools
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from mutants import try_each

COPY = Path("build/device-mutants").resolve()
KERNEL = ("_source/torch/kernel_calls.cpp", "test_kernel.py")
WORK = ("_source/torch/forwarded_work.cpp", "test_forwarding.py")
EMBEDDING = ("embedding/_device.py", "test_device_embedding.py")
PIPELINE = ("pipeline/_device.py", "test_device_pipeline.py")
# What is removed: the file, its tests, the text, and what replaces it.
MUTANTS = {
    "the kernel's wait for its input": (
        *KERNEL,
        "event_after(current_stream_for(tensor)).block(own_stream_);",
        "",
    ),
    "the wait for the kernel": (*KERNEL, "end_.block(current_stream_on(stream_.device()));", ""),
    "the wait between two launches": (*KERNEL, "last->end.block(stream);", "{}"),
    "a future's wait for the kernel": (
        *KERNEL,
        "future_after(stream_, outputs_)",
        "future_after(current_stream_on(stream_.device()), outputs_)",
    ),
    "the owner of a dropped call": (
        *KERNEL,
        "if (!is_captured) in_flight_",
        "if (false) in_flight_",
    ),
    "the wait before unpacking": (
        *WORK,
        "!inner_ || wait_for",
        "!inner_ || is_packed_ || wait_for",
    ),
    "a second stream's wait for the unpacking": (*WORK, "end_of_unpacking_->block(*stream);", "{}"),
    "a download's wait for its input": (
        *EMBEDDING,
        "self._stream.wait_stream(self._current())",
        "",
    ),
    "the host's wait for the ids": (*EMBEDDING, "self._stream.synchronize()", ""),
    "an upload's wait for its memory": (*EMBEDDING, "self._stream.wait_event(reserved.event)", ""),
    "the wait for an upload": (*EMBEDDING, "self._current().wait_stream(self._stream)", ""),
    "the owner of the gradients": (*EMBEDDING, "[*tensors, *copies]", "copies"),
    "the owner of the gradients' copies": (*EMBEDDING, "[*tensors, *copies]", "[*tensors]"),
    "a stage's wait for its input": (*PIPELINE, "work.wait()", "pass"),
}


def tests_pass(tests: str) -> bool:
    environment = os.environ | {"PYTHONPATH": str(COPY), "STRETTO_CACHE": str(COPY / "adapters")}
    subprocess.run(
        [sys.executable, "-m", "stretto", "build"], env=environment, check=True, capture_output=True
    )
    pytest = [sys.executable, "-m", "pytest", "-x", "-n", "2", f"tests/python/devices/{tests}"]
    return subprocess.run(pytest, env=environment, capture_output=True, check=False).returncode == 0


def main() -> str | None:
    installed = importlib.util.find_spec("stretto")
    assert installed is not None and installed.origin is not None
    shutil.rmtree(COPY / "stretto", ignore_errors=True)
    shutil.copytree(Path(installed.origin).parent, COPY / "stretto")
    if not all(map(tests_pass, {tests for _, tests, _, _ in MUTANTS.values()})):
        return "the tests fail with nothing broken"
    return try_each(
        {
            f"without {name}": (
                COPY / "stretto" / file,
                old,
                new,
                functools.partial(tests_pass, tests),
            )
            for name, (file, tests, old, new) in MUTANTS.items()
        }
    )


if __name__ == "__main__":
    sys.exit(main())
