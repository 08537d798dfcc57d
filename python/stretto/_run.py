"""`stretto run`: torchrun, in an environment in which "gloo" means Stretto."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from . import _core, _cpus, _survive


def _wrong_call(message: str) -> NoReturn:
    print(f"stretto run: {message} (see stretto run --help)", file=sys.stderr)
    sys.exit(2)


def _parse(words: list[str]) -> argparse.Namespace:
    from torch.distributed.run import get_args_parser

    parser = get_args_parser()
    parser.error = _wrong_call  # type: ignore[method-assign]
    arguments = parser.parse_args(words)
    if arguments.training_script is None:
        _wrong_call("name the script to run")
    is_file = not (arguments.module or arguments.no_python)
    if is_file and not os.access(arguments.training_script, os.F_OK):
        _wrong_call(f"there is no script {arguments.training_script!r}")
    return arguments


def _wrap_command(arguments: argparse.Namespace, option: str, module: str, first: str) -> None:
    """Has each rank start through `module`, whose arguments are `first` and the command."""
    if arguments.run_path:
        _wrong_call(f"{option} cannot be combined with --run-path")
    command = [arguments.training_script, *arguments.training_script_args]
    if not arguments.no_python:
        python = os.environ.get("PYTHON_EXEC", sys.executable)
        command = [python, "-u", *(["-m"] if arguments.module else []), *command]
    arguments.training_script = module
    arguments.training_script_args = [first, *command]
    arguments.module, arguments.no_python = True, False


def _describe_replacement(arguments: argparse.Namespace) -> str:
    if arguments.run_path and arguments.start_method == "fork":
        from . import _replace_gloo

        _replace_gloo.install()  # These ranks inherit this process's `import torch`.
    elif os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") != "1":
        return '"gloo" stays real Gloo, since TORCH_DEVICE_BACKEND_AUTOLOAD keeps Stretto out'
    if arguments.no_python or "PYTHON_EXEC" in os.environ:
        return '"gloo" means Stretto in any Python that has it installed, and real Gloo in others'
    return '"gloo" means Stretto'


def run(words: list[str], *, bind_numa: bool, survive: bool) -> int:
    arguments = _parse(words)
    replacement = _describe_replacement(arguments)
    if bind_numa:
        # torchrun fills in the macro. Under --virtual-local-rank, LOCAL_RANK is always 0.
        _wrap_command(arguments, "--bind", _cpus.__name__, "${local_rank}")
    if not survive:
        return _run_torchrun(arguments, replacement)
    if arguments.max_restarts > 0:
        _wrong_call("--survive cannot be combined with --max-restarts, since it restarts no rank")
    with tempfile.TemporaryDirectory(prefix="stretto-run-") as folder:
        _wrap_command(arguments, "--survive", _survive.__name__, folder)
        return _run_torchrun(arguments, replacement) or _survive.report(Path(folder))


def _run_torchrun(arguments: argparse.Namespace, replacement: str) -> int:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from . import _adapter

    try:
        ranks = torchrun.determine_local_world_size(arguments.nproc_per_node)
        min_nodes, max_nodes = torchrun.parse_min_max_nnodes(arguments.nnodes)
    except (ValueError, RuntimeError) as error:
        _wrong_call(str(error))
    if not 0 < min_nodes <= max_nodes:
        _wrong_call(f"--nnodes is {arguments.nnodes}, but must be N or MIN:MAX, from 1")
    if arguments.max_restarts < 0:
        _wrong_call(f"--max-restarts is {arguments.max_restarts}, but must be at least 0")
    if ranks < 1:
        _wrong_call(f"--nproc-per-node is {ranks}, but must be at least 1")
    _adapter.load()  # Compiles once, here, and not while some rank's timeout runs.
    os.environ["STRETTO_REPLACE_GLOO"] = "1"
    if not os.environ.get("OMP_NUM_THREADS"):
        cores = _core.count_cores(os.sched_getaffinity(0))
        share = _cpus.threads_per_rank(ranks, cores, _core.cpu_quota())
        os.environ["OMP_NUM_THREADS"] = os.environ.get("MKL_NUM_THREADS") or str(share)
    print(
        f"stretto {_core.__version__}: {replacement} "
        f"(ranks on this host: {ranks}, threads for each: {os.environ['OMP_NUM_THREADS']})",
        file=sys.stderr,
        flush=True,
    )
    try:
        torchrun.run(arguments)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        return 1
    except SignalException as error:
        return 128 + int(error.sigval)
    return 0
