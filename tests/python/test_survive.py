"""`stretto run --survive`, and the example that trains on after a death."""

import json
import os
import signal
import sys

import pytest
import survive
import torch
import torch.distributed as dist
from ranks import LOOPBACK, ROOT, run, run_ranks
from text_file import read_text
from torch.nn.parallel import DistributedDataParallel

import stretto

SURVIVE = [sys.executable, "-m", "stretto", "run", "--survive", *LOOPBACK]
STEPS = 4


def train_with_planned_change(folder, leaver, at_step):
    """Three ranks, of which one leaves in good order. Returns the final weights."""

    def body(rank, size):
        replica = survive.Replica(read_text(None, 0))
        rest = dist.new_group([other for other in range(size) if other != leaver])
        for group, end in [(None, at_step), (rest, STEPS)][: 1 if rank == leaver else 2]:
            ddp = DistributedDataParallel(replica.model, process_group=group)
            while replica.steps_done < end:
                replica.step(ddp)
            del ddp
        torch.save(list(replica.model.parameters()), folder / f"planned {rank}")

    run_ranks(3, body)
    return torch.load(folder / f"planned {(leaver + 1) % 3}")


def test_the_example_loses_rank_0_and_ends_as_a_run_that_planned_to(tmp_path):
    example = [ROOT / "examples/survive.py", f"--steps={STEPS}", "--kill=0", "--at-step=2"]
    done = run(*SURVIVE, "--nproc-per-node=3", *example)
    assert done.returncode == 0, done.stderr
    assert "on this host: 2 of 3. Lost: rank 0 was killed by signal 9" in done.stderr
    first, second, result = map(json.loads, done.stdout.splitlines())
    assert first == {"ranks": [0, 1, 2], "from_step": 0}
    # Rank 0 may die before the others have finished the step that it has.
    assert second["ranks"] == [1, 2] and second["from_step"] in (1, 2)
    weights = train_with_planned_change(tmp_path, leaver=0, at_step=second["from_step"])
    assert result["sum_of_weights"] == sum(weight.double().sum().item() for weight in weights)


def test_a_survivor_that_is_a_step_behind_catches_up(tmp_path):
    def body(rank, size):
        replica = survive.Replica(read_text(None, 0))
        update = replica.optimizer.step

        def fail_before_second_update():
            """All ranks have the gradients, but only rank 2 uses them."""
            if replica.steps_done != 1 or rank == 2:
                return update()
            if rank == 1:
                dist.recv(torch.ones(1), 0)
                dist.recv(torch.ones(1), 2)
                os.kill(os.getpid(), signal.SIGKILL)
            dist.send(torch.ones(1), 1)
            return dist.recv(torch.ones(1), 1)

        def before_step():
            if rank == 2 and replica.steps_done == 2 and stretto.failure() is None:
                dist.send(torch.ones(1), 1)

        replica.optimizer.step = fail_before_second_update
        survive.train(replica, STEPS, before_step)
        torch.save(list(replica.model.parameters()), tmp_path / f"survived {rank}")

    run_ranks(3, body, killed=[1])
    planned = train_with_planned_change(tmp_path, leaver=1, at_step=2)
    for rank in (0, 2):
        torch.testing.assert_close(
            torch.load(tmp_path / f"survived {rank}"), planned, rtol=0, atol=0
        )


def test_survive_fails_and_names_all_ranks_if_none_finishes(tmp_path):
    code = "import os, sys; sys.exit(3) if os.environ['RANK'] == '0' else os.abort()"
    (script := tmp_path / "a script.py").write_text(code)
    done = run(
        *SURVIVE[:5], "--bind", "numa", *LOOPBACK, "--nproc-per-node=2", script, cwd=tmp_path
    )
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == (
        "stretto run: ranks that finished on this host: 0 of 2. "
        "Lost: rank 0 exited with the status 3; rank 1 was killed by signal 6 (Aborted)."
    )


def test_a_rank_that_fails_before_the_world_is_made_is_named_by_the_others(tmp_path):
    code = "import os, sys; os.environ['RANK'] == '1' and sys.exit(3)\n"
    code += "import torch.distributed as dist; dist.init_process_group('gloo')"
    (script := tmp_path / "script.py").write_text(code)
    done = run(*SURVIVE, "--nproc-per-node=2", script)
    assert done.returncode == 1 and "set-up: rank 1 exited with an error" in done.stderr


def test_survive_still_ends_all_ranks_when_the_launcher_is_told_to(tmp_path):
    code = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), print("saved"), sys.exit()))
launcher = pathlib.Path(f"/proc/{os.getppid()}/stat").read_text().rpartition(") ")[2].split()[1]
time.sleep(1)
os.kill(int(launcher), signal.SIGTERM)
time.sleep(60)
"""
    (script := tmp_path / "script.py").write_text(code)
    done = run(*SURVIVE, script)
    assert (done.returncode, done.stdout) == (128 + signal.SIGTERM, "saved\n"), done.stderr


@pytest.mark.parametrize("option", ["--max-restarts=1", "--run-path"])
def test_survive_refuses_what_it_cannot_obey(option):
    done = run(*SURVIVE, option, __file__)
    assert done.returncode == 2
    assert f"--survive cannot be combined with {option.partition('=')[0]}" in done.stderr
