"""Starts the ranks of a replay, and compares their times."""

import collections
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _adapter, _core
from .._parser import WrongCallError
from .._stream import Stream
from .._units import rounded_size
from .replay_calls import ReplayCall, ReplayChannel

_RANK_BYTES = 100 << 20  # An estimate of what a rank's process needs besides its buffers.
# For each channel: its group's index, name and ranks, and its stream's name.
Channels = Sequence[tuple[int, str, list[int], str]]


def _make_channels(channels: Channels, backend: str) -> list[ReplayChannel]:
    """Other backends have no streams, so each stream gets a group of its own there."""
    groups: dict[object, Any] = {}
    made = []
    for index, name, ranks, stream in channels:
        key = index if backend == "stretto" else (index, stream)
        if key not in groups:
            groups[key] = dist.new_group(ranks, group_desc=name)
        named = Stream(stream) if stream and backend == "stretto" else contextlib.nullcontext()
        p2p_group = groups.setdefault(index, groups[key])  # That of the group's first stream.
        made.append(ReplayChannel(groups[key], ranks, named, p2p_group))
    return made


def _sleep_until(moment: float) -> None:
    if (left := moment - time.monotonic()) > 0:
        time.sleep(left)


def _replay_rank(
    plan: _core.Replay, channels: Channels, backend: str, paced: bool, parent: Any
) -> dict[str, Any]:
    made, rank = _make_channels(channels, backend), dist.get_rank()
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    totals: dict[str, Any] = collections.defaultdict(collections.Counter)
    calls: dict[int, ReplayCall] = {}
    elapsed = 0.0
    for section in range(plan.sections):
        steps = plan.steps(rank, section)
        for kind, index, _, replay_op in steps:
            if kind != "wait":
                calls[index] = ReplayCall(replay_op, made[replay_op.channel], device)
        parent.send(None)
        start = parent.recv()
        _sleep_until(start)
        for kind, index, seconds, _ in steps:
            if paced:
                _sleep_until(start + seconds)
            try:
                calls[index].run_step(kind)
            except (RuntimeError, ValueError, TypeError) as error:
                replay_op = calls[index].replay_op
                raise RuntimeError(
                    f"call {replay_op.number}, {replay_op.operation} of {replay_op.dtype}: {error}"
                ) from None
        elapsed += time.monotonic() - start
        parent.send(None)
        parent.recv()
        for call in [calls.pop(index) for kind, index, *_ in steps if kind != "issue"]:
            call.verify()
            totals[call.replay_op.operation].update(
                calls=1, bytes=call.bytes, recorded=call.replay_op.seconds, replayed=call.seconds
            )
    return {"operations": dict(totals), "seconds": elapsed}


def _run(plan: _core.Replay, channels: Channels, backend: str, paced: bool) -> list[dict[str, Any]]:
    """Runs the ranks as child processes.

    Between sections they synchronise through this process and not by a barrier, so that a record
    of the replay shows only the trace's calls.
    """

    def child(rank: int, parent: Any) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        torch.set_num_threads(1)
        # With its copies of the parent's ends closed, a rank notices if the parent is killed.
        for pipe in pipes:
            pipe.close()
        with contextlib.suppress(KeyboardInterrupt, EOFError, ConnectionError):
            parent.send(result_or_failure(rank, parent))
            parent.recv()

    def result_or_failure(rank: int, parent: Any) -> dict[str, Any] | str:
        try:
            dist.init_process_group(
                backend, f"file://{folder}/store", rank=rank, world_size=plan.size
            )
            return _replay_rank(plan, channels, backend, paced, parent)
        except Exception as error:
            return f"rank {rank} failed on {backend}: {error}"

    def gather_and_release() -> list[Any]:
        """Waits for a message from every rank, and then tells all ranks when to go on."""
        replies = {}
        while waiting := [pipe for pipe in pipes if pipe not in replies]:
            for pipe in multiprocessing.connection.wait(waiting):
                try:
                    replies[pipe] = pipe.recv()  # type: ignore[union-attr, call-arg]
                except EOFError:
                    replies[pipe] = f"rank {pipes.index(pipe)} died on {backend}"
                if isinstance(replies[pipe], str):
                    raise RuntimeError(replies[pipe])
        start = time.monotonic() + 0.005
        for pipe in pipes:
            pipe.send(start)
        return [replies[pipe] for pipe in pipes]

    fork = multiprocessing.get_context("fork")
    pipes: list[Any] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank in range(plan.size):
            ours, theirs = fork.Pipe()
            pipes.append(ours)
            processes.append(fork.Process(target=child, args=(rank, theirs)))
            processes[-1].start()
            stack.callback(processes[-1].kill)
            theirs.close()
        # The ranks synchronise before and after each section.
        for half in range(2 * plan.sections):
            gather_and_release()
            if sys.stderr.isatty():
                print(
                    f"{backend}: {(half + 1) / (2 * plan.sections):.0%}\x1b[K",
                    end="\r",
                    file=sys.stderr,
                )
        results = gather_and_release()
        for process in processes:
            process.join(10)
    return results


def compare(
    plan: _core.Replay, channels: Channels, backends: list[str], *, paced: bool
) -> dict[str, Any]:
    for backend in backends:
        if not dist.is_backend_available(backend):
            raise WrongCallError(f"this PyTorch has no backend {backend!r}")
    needed = plan.peak_bytes + plan.size * _RANK_BYTES
    if needed > _core.obtainable_bytes():
        raise ValueError(
            f"{plan.size} ranks and their buffers need {rounded_size(needed)}, "
            f"but only {rounded_size(_core.obtainable_bytes())} are free"
        )
    if "stretto" in backends:
        _adapter.load()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    operations: dict[str, dict[str, Any]] = {}
    elapsed = {}
    for backend in backends:
        results = _run(plan, channels, backend, paced)
        elapsed[backend] = max(result["seconds"] for result in results)
        for name in sorted({name for result in results for name in result["operations"]}):
            ranks = [
                result["operations"][name] for result in results if name in result["operations"]
            ]
            row = operations.setdefault(
                name, {k: sum(r[k] for r in ranks) for k in ("calls", "bytes")}
            )
            row.setdefault("seconds", {"recorded": max(rank["recorded"] for rank in ranks) or None})
            row["seconds"][backend] = max(rank["replayed"] for rank in ranks)
    calls = {name: row["calls"] for name, row in operations.items()}
    return {"ranks": plan.size, "calls": calls, "operations": operations, "seconds": elapsed}


def table(result: dict[str, Any]) -> str:
    def line(name: str, calls: object, size: str, times: Sequence[object]) -> str:
        cells = [f"{t * 1e3:.2f}" if isinstance(t, float) else t or "-" for t in times]
        return f"{name:<16}{calls:>10}{size:>12}" + "".join(f"{cell:>14}" for cell in cells)

    lines = [
        line("operation", "calls", "bytes", [f"{n} ms" for n in ("recorded", *result["seconds"])])
    ]
    for name, row in result["operations"].items():
        lines.append(
            line(name, row["calls"], rounded_size(row["bytes"]), [*row["seconds"].values()])
        )
    lines.append(line("whole replay", "", "", [None, *result["seconds"].values()]))
    lines.append("Each time is that of the rank that took longest, not a sum over the ranks.")
    lines.append("Recorded is from start to finish; replayed is the time in a call and its wait.")
    return "\n".join([*lines, f"All results on {result['ranks']} ranks are right."])
