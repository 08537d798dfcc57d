"""Groups across hosts that are network namespaces. conftest.py runs other tests across hosts."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path

import namespaces
import pytest
import torch
import torch.distributed as dist
from manual import command, shell_settings
from ranks import ROOT, finish, run, run_forked, run_ranks
from test_trace import counts_for, json_of

TORCHRUN, MPIRUN, SRUN = (command("hosts", s) for s in ("torchrun --nnodes", "mpirun", "srun"))
BUILT = ROOT / "build/core/tests"
PROGRAM = f"""
    import sys, torch, torch.distributed as dist
    sys.path += {[str(ROOT / folder) for folder in ("tests/python", "examples", "tools")]}
    dist.init_process_group("stretto")
    rank, size = dist.get_rank(), dist.get_world_size()
    from test_trace import every_call
    every_call(rank, size)
    x = torch.arange(300_000.0) + rank
    dist.all_reduce(x)
    assert torch.equal(x, size * torch.arange(300_000.0) + sum(range(size)))
    print(f"rank {{rank}} of {{size}} is right\\n", end="", flush=True)
"""


@pytest.fixture
def cluster(monkeypatch, tmp_path):
    """Gives a function that makes hosts, and one that starts Python on one."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    programs = shell_settings(tmp_path)

    def make(count):
        try:
            return stack.enter_context(namespaces.hosts(count))
        except namespaces.NotAllowedError as error:
            pytest.skip(str(error))

    def start(host, *words, **environment):
        process = subprocess.Popen(
            [*host.enter, *map(str, words)],
            env=os.environ | programs | environment,
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        stack.enter_context(process)
        stack.callback(end, process)
        return process

    def end(process):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    (tmp_path / "train.py").write_text(textwrap.dedent(PROGRAM))
    with contextlib.ExitStack() as stack:
        yield make, start


@pytest.mark.parametrize("engine", ["ucx", "gloo"])
@pytest.mark.parametrize("layout", [(2, 2), (3, 1), (1, 1, 1)])
def test_torchrun_spans_hosts_with_no_interface_named(cluster, tmp_path, layout, engine):
    make, start = cluster
    hosts = make(len(layout))
    settings = {"STRETTO_TRACE": str(tmp_path / "t"), "STRETTO_TRACE_MIB": "1"}
    settings["STRETTO_NETWORK"] = engine
    agents = []
    for number, (host, ranks) in enumerate(zip(hosts, layout, strict=True)):
        command = TORCHRUN.replace("nnodes 2", f"nnodes {len(layout)}")
        command = command.replace("per-node 2", f"per-node {ranks}")
        # On the store's own host its name means loopback, as on many a Debian machine.
        first = hosts[0].address if number else "127.0.1.1"
        agents.append(
            start(host, "sh", "-c", command, NUMBER=str(number), FIRST_HOST=first, **settings)
        )
    for agent, ranks in zip(agents, layout, strict=True):
        status, output = finish(agent)
        assert (status, output.count("is right")) == (0, ranks), output
    size = sum(layout)
    calls = json_of("trace", "summary", tmp_path / "t")["calls"]
    assert calls == counts_for(size) | {"all_reduce": 2 * size}
    assert {f["kind"] for f in json_of("doctor", tmp_path / "t")["findings"]} <= {"straggler"}


@pytest.mark.parametrize(
    ("program", "expected"),
    [
        ("python train.py", {"of 4 is right": 4}),
        ("across_hosts", {"has 10 to 10": 4}),
        ("mpi_program", {"sum 64": 4, "rank 1 exited, so barrier() cannot finish": 3}),
    ],
)
def test_mpirun_spans_hosts(cluster, tmp_path, program, expected):
    make, start = cluster
    if not shutil.which("ompi_info") or not (BUILT / "across_hosts").exists():
        pytest.skip("it needs Open MPI, and `make core`")
    hosts = make(2)
    options = {
        "plm_rsh_agent": hosts[1].write_launch_agent(tmp_path),
        "pml": "ob1",
        "btl": "tcp,self",
        "orte_tmpdir_base": tmp_path,
    }
    options |= {"hwloc_base_binding_policy": "none", "rmaps_base_mapping_policy": "node"}
    settings = {f"OMPI_MCA_{name}": str(value) for name, value in options.items()}
    settings |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    settings |= {"FIRST_HOST": hosts[0].address, "SECOND_HOST": hosts[1].address}
    command = MPIRUN if " " in program else MPIRUN.replace("python train.py", str(BUILT / program))
    status, output = finish(start(hosts[0], "sh", "-c", command, **settings))
    assert status == 0 and {words: output.count(words) for words in expected} == expected, output


def test_ranks_meet_through_slurms_variables_alone(cluster):
    make, start = cluster
    hosts = make(2)
    nodes, each, program = re.fullmatch(
        r"srun --nodes (.) --ntasks-per-node (.) (.*)", SRUN
    ).groups()
    size = int(nodes) * int(each)
    step = {"SLURM_STEP_NUM_TASKS": str(size), "SLURM_STEP_NODELIST": "10.77.0.[1-2]"}
    ranks = [
        start(hosts[rank // int(each)], "sh", "-c", program, SLURM_PROCID=str(rank), **step)
        for rank in range(size)
    ]
    for status, output in map(finish, ranks):
        assert status == 0 and "of 4 is right" in output, output


@pytest.mark.parametrize("engine", ["ucx", "gloo"])
def test_machines_cloned_from_one_snapshot_are_different_hosts(cluster, tmp_path, engine):
    """Clones share the kernel's boot id, and the inode number of their network namespace."""
    hosts = cluster[0](2)
    (tmp_path / "net").touch()

    def body(rank):
        hosts[rank % 2].move_in()
        own = Path("/proc/thread-self/ns").resolve()
        assert run("mount", "--bind", tmp_path, own).returncode == 0
        os.environ.update(GLOO_SOCKET_IFNAME="eth0", STRETTO_NETWORK=engine)
        dist.init_process_group("stretto", f"file://{tmp_path}/store", rank=rank, world_size=4)
        dist.all_reduce(x := torch.full((100_000,), 10.0**rank))
        assert x.eq(1111).all()

    run_forked(body, [0] * 4, 60)


def test_a_group_on_one_host_opens_no_connection(monkeypatch, tmp_path):
    def body(rank, size):
        dist.all_reduce(torch.ones(10))
        own = {link.readlink().name for link in Path("/proc/self/fd").iterdir() if link.exists()}
        sockets = [line.split()[9] for line in Path("/proc/net/tcp").read_text().splitlines()]
        (tmp_path / str(rank)).write_text(json.dumps(any(f"socket:[{s}]" in own for s in sockets)))
        dist.barrier()

    for hosts in ("", "a,b"):
        monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)
        run_ranks(2, body)
        assert json.loads((tmp_path / "1").read_text()) == bool(hosts)
