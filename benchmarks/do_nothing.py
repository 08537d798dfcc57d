"""Registers "null", a backend whose all-reduce, send and receive do nothing."""

import hashlib
import importlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from stretto import _compiler

SOURCE = Path(__file__).with_name("null_backend.cpp")
_DIGEST = hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]
FOLDER = Path(sys.prefix) / f"null-backend-{torch.__version__}-{_DIGEST}"


def build() -> None:
    """Call it before the ranks start."""
    if not (FOLDER / "null_backend.so").exists():
        FOLDER.mkdir(exist_ok=True)
        pytorch = Path(torch.__file__).parent
        _compiler.build(_compiler.find(), pytorch, [[SOURCE]], FOLDER / "null_backend.so")


def register() -> None:
    sys.path.append(str(FOLDER))
    null = importlib.import_module("null_backend").Backend
    dist.Backend.register_backend(
        "null", lambda _, rank, size, __: null(rank, size), devices=["cpu"]
    )
    # Stretto does without PyTorch's flight-recorder hook, so the baseline does too.
    getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add("null")
