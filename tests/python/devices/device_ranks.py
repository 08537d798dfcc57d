"""Ranks that have a device, be it the simulated one or a GPU.

PyTorch counts its devices once in a process, and CUDA does not survive a fork. So these ranks are
forked from a server that has only imported PyTorch.
"""

import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from lines import check
from ranks import run_forked

KERNELS = {"STRETTO_CUDA_KERNELS": "1"}
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])


def _be_a_rank(rank, *, start_device, environments, folder, init, test, arguments):
    os.environ.clear()
    os.environ.update(environments[rank])
    os.dup2(os.open(f"{folder}/{rank}.printed", os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    device = start_device(rank)
    init = {"backend": "stretto", "timeout": timedelta(seconds=600)} | init
    if init.pop("bound", False):
        init["device_id"] = device
    dist.init_process_group(init_method=f"file://{folder}/store", rank=rank, **init)
    module, name = test
    inspect.unwrap(getattr(importlib.import_module(module), name))(**arguments)


def run_with_device(
    start_device, body, exit_codes, *, environment=None, init=None, arguments=None, limit=120
):
    """Runs `body(**arguments)` in a rank for each exit code, and returns what each has printed.

    `start_device(rank)` returns the rank's device. It and `body` are functions of a module.
    `init` has further arguments for `init_process_group`, or `bound=True` for a `device_id`.
    `environment` may be a list, with an entry for each rank.
    """
    if not isinstance(environment, list):
        environment = [environment] * len(exit_codes)
    with tempfile.TemporaryDirectory() as folder:
        be_a_rank = functools.partial(
            _be_a_rank,
            start_device=start_device,
            environments=[os.environ | (each or {}) for each in environment],
            folder=folder,
            init={"world_size": len(exit_codes)} | (init or {}),
            test=(body.__module__, body.__name__),
            arguments=arguments or {},
        )

        def printed():
            return [file.read_text() for file in sorted(Path(folder).glob("*.printed"))]

        try:
            run_forked(
                be_a_rank,
                exit_codes,
                limit_seconds=limit,
                context=_SERVER,
            )
        except AssertionError as error:
            error.add_note("\n".join(printed()))
            raise
        return printed()


def check_failed(printed, *patterns):
    """For ranks that Stretto has made exit with 1. A failed assertion gives that status too."""
    for text in printed:
        check(text, "this process exits with the status 1, because", *patterns)
        assert "Traceback" not in text, text
