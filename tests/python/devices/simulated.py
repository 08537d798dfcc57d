"""Ranks with the simulated device "sim" of tests/simulated, which "stretto" takes for a GPU."""

import contextlib
import fcntl
import functools
import hashlib
import importlib.util
import os
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from device_ranks import run_with_device
from ranks import ROOT

from stretto import _compiler, _register

# Whether all streams share one queue, and the lags in seconds of the default stream and the others.
TIMINGS = {
    "late compute": (False, 0.02, 0.0),
    "late side streams": (False, 0.0, 0.02),
    "one queue": (True, 0.002, 0.002),
}
each_timing = pytest.mark.parametrize("timing", TIMINGS)
_SOURCES = [*sorted(ROOT.glob("tests/simulated/*.cpp")), ROOT / "tests/cuda/thread_device.cpp"]

sim = types.ModuleType("sim")  # In a rank it has the functions of tests/simulated/module.cpp.


@functools.cache
def built():
    """The extension's file. It is compiled once for each PyTorch and each state of its source."""
    headers = [*ROOT.glob("tests/simulated/*.h"), *ROOT.glob("tests/cuda/*.h")]
    digest = hashlib.sha256(f"{torch.__version__} {sys.version}".encode())
    for file in [*_SOURCES, *sorted([*headers, *ROOT.glob("src/cuda/*.h")])]:
        digest.update(file.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stretto-dev"
    cache.mkdir(parents=True, exist_ok=True)
    target = cache / f"simulated-{digest.hexdigest()[:24]}.so"
    with (cache / "simulated.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                draft = Path(scratch, target.name)
                includes = [ROOT / folder for folder in ("tests", "src", "include")]
                torch_folder = Path(torch.__file__).parent
                _compiler.build(_compiler.find(), torch_folder, [_SOURCES], draft, includes)
                draft.replace(target)
    return target


def _make_backend(request, options):
    options = options or sim.Options()
    options._timeout = request.timeout
    if getattr(request, "split_from", None):
        options.flavour = "split"
    return sim.make_backend(request.store, request.group_rank, request.group_size, options)


def start_device(file, timing, rank=None):
    spec = importlib.util.spec_from_file_location("_simulated", file)
    spec.loader.exec_module(extension := importlib.util.module_from_spec(spec))
    vars(sim).update(vars(extension))
    torch.utils.rename_privateuse1_backend("sim")
    sim.start(*TIMINGS[timing])
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        manual_seed_all=lambda seed: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        current_stream=torch.accelerator.current_stream,
        synchronize=torch.accelerator.synchronize,
        stretto_driver=sim.driver(),
    )
    torch._register_device_module("sim", module)
    dist.Backend.register_backend("simccl", _make_backend, extended_api=True, devices=["sim"])
    _register.accelerator = lambda: ("sim", "simccl")
    _register.register()
    return torch.device("sim", 0)


def run_simulated(body, exit_codes, *, timing="one queue", **options):
    """See `run_with_device`."""
    start = functools.partial(start_device, built(), timing)
    return run_with_device(start, body, exit_codes, **options)


def on_simulated(size, **options):
    """Makes a test run in each rank. A parameter `timing` names one of TIMINGS."""

    def decorate(test):
        @functools.wraps(test)
        def launch(**arguments):
            timing = {"timing": arguments["timing"]} if "timing" in arguments else {}
            run_simulated(launch, [0] * size, **options, **timing, arguments=arguments)

        return launch

    return decorate
