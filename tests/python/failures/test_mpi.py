"""Failures of a C++ group that is made from an MPI communicator. When a rank dies, mpirun acts."""

import re
import shutil

import pytest
from ranks import ROOT, run
from world import LIMIT_SECONDS, SIZE

PROGRAM = ROOT / "build/core/tests/mpi_program"
ON_LOOPBACK = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}

pytestmark = [
    pytest.mark.engines(""),
    pytest.mark.skipif(
        not shutil.which("ompi_info") or not PROGRAM.exists(),
        reason="it needs Open MPI, and `make core`",
    ),
]


def check(scenario, ranks, pattern, tmp_path):
    """The program plays the scenario. These ranks, and no others, must print such an error."""
    mpirun = ["mpirun", "-n", SIZE, "--oversubscribe", "--bind-to", "none"]
    settings = ON_LOOPBACK | {"OMPI_MCA_orte_tmpdir_base": str(tmp_path)}
    done = run(*mpirun, "--timeout", LIMIT_SECONDS, PROGRAM, scenario, env=settings)
    assert done.returncode == 0, done.stdout + done.stderr
    named = re.findall(rf"^rank (\d): {pattern}", done.stdout, re.MULTILINE)
    assert sorted(map(int, named)) == ranks, done.stdout


def test_a_mismatch_is_named(tmp_path):
    pattern = r"mismatch: .* rank 3 called all_reduce\(int32\[3\], sum\), but ranks 0-2 called"
    check("mismatch", [0, 1, 2, 3], pattern, tmp_path)


def test_a_timeout_names_the_absent_rank(tmp_path):
    pattern = r"timeout: .* timed out after 2 s in barrier\(\) waiting for rank 3"
    check("timeout", [0, 1, 2], pattern, tmp_path)


def test_set_up_obeys_the_timeout(tmp_path):
    check("absent from set-up", [0, 1, 2], "timeout: group_from_mpi: timed out", tmp_path)


@pytest.mark.parametrize("cause", ["an intercommunicator", "MPI_Finalize has been called"])
def test_a_communicator_that_cannot_be_used_is_refused(tmp_path, cause):
    check("unusable", [0, 1, 2, 3], f"invalid argument: group_from_mpi: {cause}", tmp_path)


def test_an_abort_reaches_every_rank(tmp_path):
    check("abort", [0, 1, 2, 3], "aborted: .* was aborted by rank 3", tmp_path)


def test_a_rank_that_destroys_its_group_has_left(tmp_path):
    pattern = r"rank lost: .* rank 3 left the group, so barrier\(\) cannot finish"
    check("destroy", [0, 1, 2], pattern, tmp_path)


def test_a_rank_that_finalizes_early_is_named_while_it_waits_in_mpi_finalize(tmp_path):
    pattern = r"rank lost: .* rank 3 (?:exited|left the group), so barrier\(\) cannot finish"
    check("finalize", [0, 1, 2], pattern, tmp_path)
