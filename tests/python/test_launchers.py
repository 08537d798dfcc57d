"""The variables of mpirun and Slurm. test_hosts.py starts ranks with them."""

import sys

import pytest
from ranks import run

from stretto import _launchers

STEP = {
    "SLURM_PROCID": "5",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "10007",
    "SLURM_STEP_NODELIST": "r[1-2]gpu[07,09-12],login",
}
MASTER = {"MASTER_ADDR": "r1gpu07", "MASTER_PORT": "29493"}
OWN_MASTER = {"MASTER_ADDR": "mine", "MASTER_PORT": "1"}


@pytest.mark.parametrize(
    ("url", "own", "added"),
    [
        ("env://", {}, {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"} | MASTER),
        ("env://", OWN_MASTER | {"RANK": "5"}, {"WORLD_SIZE": "8", "LOCAL_RANK": "1"}),
        ("env://", {"RANK": "0", "WORLD_SIZE": "2"}, MASTER),
        ("env://?rank=5&world_size=8", {}, MASTER),
        # These work without Stretto.
        ("env://", OWN_MASTER | {"RANK": "5", "WORLD_SIZE": "8"}, {}),
        ("env://?rank=0", OWN_MASTER | {"WORLD_SIZE": "2", "SLURM_JOB_ID": "none"}, {}),
    ],
)
def test_only_a_program_that_lacks_a_variable_is_given_any(url, own, added):
    assert _launchers.additions(url, STEP | own) == added


def test_a_program_that_gives_its_own_ranks_gets_none_from_slurm():
    code = (
        "import os, torch.distributed as dist\n"
        "dist.init_process_group('gloo', rank=0, world_size=1)\n"
        "print(sorted({'RANK', 'LOCAL_RANK', 'WORLD_SIZE', 'MASTER_ADDR'} & {*os.environ}))"
    )
    place = {"SLURM_STEP_NODELIST": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    done = run(sys.executable, "-c", code, env=STEP | place)
    assert done.stdout.splitlines()[-1] == "['MASTER_ADDR']", done.stderr


def test_the_steps_of_a_job_get_different_ports():
    steps = [STEP | {"SLURM_STEP_ID": str(step)} for step in range(100)]
    assert len({_launchers.translate(step)["MASTER_PORT"] for step in steps}) == 100


def test_mpirun_in_a_slurm_job_gives_all_nodes_one_master():
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "OMPI_COMM_WORLD_SIZE": "3"}
    daemons = {"SLURM_STEP_NODELIST": "n[2-3]", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "4"}
    first = _launchers.translate(job | {"OMPI_COMM_WORLD_RANK": "0", "SLURM_PROCID": "0"})
    second = _launchers.translate(
        job | daemons | {"OMPI_COMM_WORLD_RANK": "1", "SLURM_PROCID": "0"}
    )
    assert first["MASTER_ADDR"] == second["MASTER_ADDR"] == "n1"
    assert first["MASTER_PORT"] == second["MASTER_PORT"]


def test_ranks_that_share_a_daemon_of_mpiruns_get_one_port():
    daemon = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_ID": "1"}
    ranks = [daemon | {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": "2"} for rank in "01"]
    assert len({_launchers.translate(given)["MASTER_PORT"] for given in ranks}) == 1


def test_srun_with_pmi_uses_the_nodes_of_its_step():
    given = STEP | {"PMI_RANK": "5", "PMI_SIZE": "8", "SLURM_JOB_NODELIST": "other,r1gpu07"}
    assert _launchers.translate(given)["MASTER_ADDR"] == "r1gpu07"
