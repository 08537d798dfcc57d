"""From a rank's death to the end of the next training step, beside torchrun's restart and torchft.

Three ranks train the example's model, and one kills itself in mid-step. The whole benchmark runs in
a network namespace of its own, because torchft listens on all interfaces.
"""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, TCPStore

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("examples", "tools")]
import namespaces
import survive
import torchft
import torchft_job
from byte_model import loss_of
from text_file import read_text

RANKS, VICTIM, RUNS = 3, 1, 3
DIES_IN_STEP, LAST_STEP = 10, 20
TORCHRUN = [
    f"--nproc-per-node={RANKS}",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
]


class Worker:
    """One rank, which logs the time at which it has finished each step."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.rank = folder, int(os.environ["RANK"])
        self.replica = survive.Replica(read_text(None, 0))
        self.replica.optimizer.register_step_post_hook(self._log_step)
        self.replica.model[2].register_forward_hook(self._die_if_due)

    def _log_step(self, *_: object) -> None:
        with (self.folder / f"steps {self.rank}").open("a") as log:
            print(json.dumps([self.replica.steps_done, time.monotonic()]), file=log)

    def _die_if_due(self, *_: object) -> None:
        is_due = self.rank == VICTIM and self.replica.steps_done >= DIES_IN_STEP
        if is_due and not (self.folder / "killed").exists():
            (self.folder / "killed").write_text(
                json.dumps([self.replica.steps_done, time.monotonic()])
            )
            os.kill(os.getpid(), signal.SIGKILL)

    def shrink(self) -> None:
        dist.init_process_group("stretto")
        survive.train(self.replica, LAST_STEP, lambda: None)

    def restart(self) -> None:
        """The checkpoint is from just before the death, which is the best case."""
        replica, checkpoint = self.replica, self.folder / "checkpoint"
        store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
        life = PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
        dist.init_process_group("gloo", store=life, rank=self.rank, world_size=RANKS)
        if checkpoint.exists():
            model, optimizer, replica.steps_done = torch.load(checkpoint)
            replica.model.load_state_dict(model)
            replica.optimizer.load_state_dict(optimizer)
        ddp = torch.nn.parallel.DistributedDataParallel(replica.model)
        while replica.steps_done < LAST_STEP:
            replica.step(ddp)
            if replica.steps_done == DIES_IN_STEP:
                if self.rank == 0:
                    states = [replica.model.state_dict(), replica.optimizer.state_dict()]
                    torch.save([*states, replica.steps_done], checkpoint)
                dist.barrier()

    def torchft(self, backend: str) -> None:
        replica = self.replica
        with torchft_job.manager(backend, self.rank, replica.model, replica.optimizer) as manager:
            ddp = torchft.DistributedDataParallel(manager, replica.model)
            optimizer = torchft.Optimizer(manager, replica.optimizer)
            while manager.current_step() < LAST_STEP:
                optimizer.zero_grad()
                manager.wait_quorum()
                replica.steps_done = manager.current_step()
                batch = replica.share_of_batch(self.rank, RANKS)
                loss_of(ddp(batch[:, :-1]), batch[:, 1:]).backward()
                optimizer.step()


def under_launcher(*launcher: str, **settings: str) -> Callable[[str, str], None]:
    def run(mode: str, folder: str) -> None:
        command = [sys.executable, "-m", *launcher, *TORCHRUN, __file__, mode, folder]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | settings
        subprocess.run(command, env=environment, capture_output=True, check=True, timeout=300)

    return run


def under_torchft(mode: str, folder: str) -> None:
    with torchft_job.servers(min_replicas=RANKS - 1) as environment:
        replicas = [
            subprocess.Popen(
                [sys.executable, __file__, mode, folder],
                env=environment | {"RANK": str(rank)},
                stderr=subprocess.DEVNULL,
            )
            for rank in range(RANKS)
        ]
        for process in replicas:
            process.wait()


SURVIVE = ("stretto", "run", "--survive")
HOSTS = {"STRETTO_PRETEND_HOSTS": "a,b,c"}
CONTENDERS = {
    "shrink, one host": ("shrink", under_launcher(*SURVIVE)),
    "shrink, 3 hosts, UCX": ("shrink", under_launcher(*SURVIVE, **HOSTS, STRETTO_NETWORK="ucx")),
    "shrink, 3 hosts, Gloo": ("shrink", under_launcher(*SURVIVE, **HOSTS, STRETTO_NETWORK="gloo")),
    "torchrun's restart on Gloo": (
        "restart",
        under_launcher("torch.distributed.run", "--max-restarts=1"),
    ),
    "torchft on Gloo": ("gloo", under_torchft),
    "torchft on Stretto": ("stretto", under_torchft),
}


def read_times(folder: Path) -> tuple[float, float]:
    """The time until the last survivor has finished the step, and that of a step after it."""
    fatal_step, killed_at = json.loads((folder / "killed").read_text())
    ends = []
    for rank in set(range(RANKS)) - {VICTIM}:
        steps = map(json.loads, (folder / f"steps {rank}").read_text().splitlines())
        ends.append([at for step, at in steps if step >= fatal_step and at > killed_at])
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(ends[0]))
    return max(each[0] for each in ends) - killed_at, step


def compare() -> None:
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in CONTENDERS}
    for _ in range(RUNS):
        for name, (mode, run) in CONTENDERS.items():
            with tempfile.TemporaryDirectory() as folder:
                run(mode, folder)
                results[name].append(read_times(Path(folder)))
    print(f"{'seconds':<28}{'median':>8}{'worst':>8}{'a step':>8}")
    for name, times in results.items():
        recoveries, steps = zip(*times, strict=True)
        figures = statistics.median(recoveries), max(recoveries), statistics.median(steps)
        print(f"{name:<28}" + "".join(f"{figure:>8.2f}" for figure in figures))


def main(mode: str = "", folder: str = "") -> None:
    if not mode:
        with namespaces.hosts(1) as (host,):
            quiet = os.environ | {"RUST_LOG": "error"}
            subprocess.run(
                [*host.enter, sys.executable, __file__, "compare"], env=quiet, check=True
            )
    elif mode == "compare":
        compare()
    elif mode == "shrink":
        Worker(Path(folder)).shrink()
    elif mode == "restart":
        Worker(Path(folder)).restart()
    else:
        Worker(Path(folder)).torchft(backend=mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
