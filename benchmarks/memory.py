"""What a backend adds to a rank's peak memory, and to its shared memory."""

import ctypes
import os
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from launch import run_as_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from stretto import _timing, _units

MIB = 1 << 20


class MallocInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = (("counts", ctypes.c_size_t * 10),)


def allocated_bytes() -> int:
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    counts = mallinfo2().counts
    return int(counts[4] + counts[7])  # In mappings of their own, and on the heap.


def status(name: str) -> float:
    """In MiB."""
    (kib,) = re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024


def shared_mib() -> float:
    """Of the largest arena that this rank knows, its own or a peer's."""
    descriptors = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    arenas = [link for link in descriptors if "memfd:stretto" in str(link.readlink())]
    return max(link.stat().st_blocks * 512 for link in arenas) / MIB


def distributing(backend: str) -> None:
    _timing.join(backend)
    mesh = init_device_mesh("cpu", (2,))
    distribute_tensor(torch.ones(8), mesh, [Shard(0)])
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak.
    before = status("VmRSS")
    shards = [distribute_tensor(torch.ones(16 * MIB), mesh, [Shard(0)]) for _ in range(32)]
    needed = 32 * len(shards) + 64  # The shards, and the whole tensor that is being distributed.
    added = _timing.slowest(status("VmHWM") - before - needed)
    print(
        f"distribute_tensor, 32 tensors of 64 MiB, {backend}: {added:.1f} MiB over their own need"
    )


def dropping() -> None:
    _timing.join()
    levels = []
    for _ in range(11):
        for _ in range(10_000):
            dist.all_reduce(torch.ones(256), async_op=True)
        dist.barrier()
        levels.append(status("VmRSS"))
    print(f"100,000 dropped asynchronous calls: {_timing.slowest(levels[-1] - levels[0]):+.1f} MiB")


def exchanging() -> None:
    _timing.join()
    size, rank = dist.get_world_size(), dist.get_rank()
    count = (3 << 30 if size == 2 else 64 * MIB) // size
    x = torch.arange(size, dtype=torch.uint8).add_(rank * size).repeat_interleave(count)
    y = torch.empty_like(x)
    dist.all_to_all_single(y, x)
    for peer, part in enumerate(y.split(count)):
        if not part.min() == part.max() == peer * size + rank:
            raise RuntimeError("wrong result")
    dist.all_reduce(y, dist.ReduceOp.MAX)  # More elements than 31 bits can count.
    for peer, part in enumerate(y.split(count)):
        if not part.min() == part.max() == peer * size + size - 1:
            raise RuntimeError("wrong result")
    what = _units.size_text(x.numel())
    print(f"{what} exchanged and reduced on {size} ranks: {shared_mib():.2f} MiB shared by a rank")


def measure() -> None:
    {"distributing": lambda: distributing(sys.argv[2]), "dropping": dropping}.get(
        sys.argv[1], exchanging
    )()


if __name__ == "__main__":
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(MIB)  # Freed tensors go back to the system at once.
    run_as_ranks(measure, "distributing", "gloo")
    run_as_ranks(measure, "distributing", "stretto")
    run_as_ranks(measure, "dropping")
    run_as_ranks(measure, "exchanging")
    run_as_ranks(measure, "exchanging", ranks=8)
