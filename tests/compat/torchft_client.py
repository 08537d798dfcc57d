"""Three replicas train under torchft. One is killed, and is started again.

Each replica writes a line for every step that it commits, with the participants and its weights.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torchft
import torchft_job

KILL_AT_STEP = 5
STEPS_AFTER_REJOINING = 5


def be_a_replica(folder, replica, life):
    torch.manual_seed(replica + 10 * life)  # torchft must make the weights equal.
    model = torch.nn.Linear(4, 1)
    inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    with torchft_job.manager("stretto", replica, model, inner) as manager:
        ddp = torchft.DistributedDataParallel(manager, model)
        optimizer = torchft.Optimizer(manager, inner)
        while True:
            step = manager.current_step()
            optimizer.zero_grad()
            loss = ddp(torch.full((1, 4), replica + 1.0)).square().sum()
            if (
                (replica, life) == (0, 0)
                and step >= KILL_AT_STEP
                and manager.num_participants() == 3
            ):
                os.kill(os.getpid(), signal.SIGKILL)
            loss.backward()
            optimizer.step()
            if manager.current_step() > step:
                facts = [manager.current_step(), manager.num_participants(), model.weight.tolist()]
                with (folder / f"replica {replica}, life {life}").open("a") as log:
                    print(json.dumps(facts), file=log)
            time.sleep(0.02)


def wait_for_steps(log, count, participants):
    def has_them():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [json.loads(line)[1] for line in lines[-count:]] == [participants] * count

    deadline = time.monotonic() + 120
    while not has_them():
        assert time.monotonic() < deadline, f"{log.name} has no steps with {participants} replicas"
        time.sleep(0.05)


def run_job(folder):
    with torchft_job.servers(min_replicas=2, heartbeat_timeout_ms=1000) as environment:

        def start(replica, life):
            command = [sys.executable, __file__, folder, str(replica), str(life)]
            return subprocess.Popen(command, env=environment)

        replicas = [start(replica, 0) for replica in range(3)]
        try:
            assert replicas[0].wait(timeout=120) == -signal.SIGKILL
            wait_for_steps(folder / "replica 1, life 0", 3, participants=2)
            replicas.append(start(0, 1))
            wait_for_steps(folder / "replica 0, life 1", STEPS_AFTER_REJOINING, participants=3)
        finally:
            for process in replicas:
                process.kill()


if __name__ == "__main__":
    if sys.argv[2:]:
        be_a_replica(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        run_job(Path(sys.argv[1]))
