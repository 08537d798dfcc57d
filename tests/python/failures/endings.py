"""The ways in which a rank's program can end, and a program whose ranks end in each of them.

`endings.py script|spawn FOLDER` prints, as JSON, the error that rank 0 gets from each ending.
"""

import json
import os
import select
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

# With the status that the process exits with.
ENDINGS = {"return": 0, "sys.exit(0)": 0, "sys.exit(1)": 1, "SystemExit(2)": 2, "an exception": 1}
SIZE = 1 + len(ENDINGS)


class IntendedError(Exception):
    pass


def end(ending):
    if ending == "sys.exit(0)":
        sys.exit(0)
    if ending == "sys.exit(1)":
        sys.exit(1)
    if ending == "SystemExit(2)":
        raise SystemExit(2)
    if ending == "an exception":
        raise IntendedError


def error_of(call, *arguments):
    try:
        call(*arguments)
    except dist.DistBackendError as error:
        return str(error)
    return "no error"


def be_a_rank(rank, folder):
    store = dist.FileStore(f"{folder}/store", -1)
    timeout = timedelta(seconds=100)
    dist.init_process_group("stretto", store=store, rank=rank, world_size=SIZE, timeout=timeout)
    pairs = [dist.new_group([0, other]) for other in range(1, SIZE)]
    # The store holds the others back, since one that left now could fail rank 0's last set-up.
    if rank != 0:
        store.set(f"pid {rank}", str(os.getpid()))
        store.wait(["ready"])
        end(list(ENDINGS)[rank - 1])
        return
    processes = [os.pidfd_open(int(store.get(f"pid {other}"))) for other in range(1, SIZE)]
    store.set("ready", "")
    # On a busy machine, an interpreter takes longer to shut down than a call waits for its status.
    for process in processes:
        select.select([process], [], [])
    seen = {name: error_of(dist.barrier, pair) for name, pair in zip(ENDINGS, pairs, strict=True)}
    seen["receive"] = error_of(dist.recv, torch.ones(1))
    print(json.dumps(seen))


def main(launcher, folder):
    if os.environ.get("STRETTO_PRETEND_HOSTS"):
        os.environ["STRETTO_PRETEND_HOSTS"] = ",".join(f"host{rank}" for rank in range(SIZE))
    if launcher == "spawn":
        # The context's own join would end all ranks as soon as one has failed.
        context = torch.multiprocessing.spawn(be_a_rank, (folder,), SIZE, join=False)
        for process in context.processes:
            process.join()
        for file in filter(os.path.exists, context.error_files):
            os.unlink(file)  # noqa: PTH108
        return
    # Each child runs on to the end of this script, and so exits as a program of its own does.
    for rank in range(SIZE):
        if os.fork() == 0:
            be_a_rank(rank, folder)
            return
    for _ in range(SIZE):
        os.wait()


if __name__ == "__main__":
    main(*sys.argv[1:])
