"""What a small all-reduce costs from Python, beside a backend that does nothing."""

import importlib
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from launch import run_as_ranks

import stretto
from stretto import _compiler, _timing
from stretto._timing import Contender

SOURCE = Path(__file__).with_name("null_backend.cpp")
FOLDER = Path(sys.prefix) / f"null-backend-{torch.__version__}"


def measure() -> None:
    sys.path.append(str(FOLDER))
    null = importlib.import_module("null_backend").Backend
    dist.Backend.register_backend(
        "null", lambda _, rank, size, __: null(rank, size), devices=["cpu"]
    )
    # Stretto does without PyTorch's flight-recorder hook, so the baseline does too.
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("null")
    _timing.join()
    nothing: Any = dist.new_group(backend="null")
    ours: Any = dist.new_group()
    x, out = torch.zeros(256), torch.zeros(256)
    contenders = {
        "dist.all_reduce, doing nothing": Contender(lambda _: dist.all_reduce(x, group=nothing)),
        "dist.all_reduce": Contender(lambda _: dist.all_reduce(x, group=ours)),
        "stretto.all_reduce(x, out=)": Contender(lambda _: stretto.all_reduce(x, out=out)),
    }
    print("\n1 KiB on 2 ranks, microseconds")
    for name, seconds in _timing.compare(contenders, rounds=101, round_seconds=0.01).items():
        print(f"{name:<32}{seconds * 1e6:>8.2f}")


if __name__ == "__main__":
    if not (FOLDER / "null_backend.so").exists():
        FOLDER.mkdir(exist_ok=True)
        pytorch = Path(torch.__file__).parent
        _compiler.build(_compiler.find(), pytorch, [[SOURCE]], FOLDER / "null_backend.so")
    run_as_ranks(measure)
