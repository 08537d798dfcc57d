"""The `stretto` command, and the demo, under the real torchrun."""

import gzip
import json
import os
import sys

import pytest
import torch
from ranks import LOOPBACK, ROOT, run
from text_file import read_text

from stretto import _bench_command, _cli, _core, _cpus

STRETTO = (sys.executable, "-m", "stretto")
UNEDITED = """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group(*sys.argv[2:])
dist.all_reduce(x := torch.ones(1))
backend = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__module__
facts = [backend, x.item(), os.environ["OMP_NUM_THREADS"], sys.argv[1]]
if dist.get_rank() == 0:
    print(json.dumps(facts))
"""


@pytest.mark.parametrize(("ours", "backend"), [([], ["gloo"]), (["--bind", "numa"], [])])
def test_run_gives_an_unedited_program_stretto_and_its_share_of_threads(tmp_path, ours, backend):
    (script := tmp_path / "a script.py").write_text(UNEDITED)
    torchrun = ["--nproc-per-node=2", *LOOPBACK, script, "--bind $HOME", *backend]
    threads = "3" if ours else None
    done = run(*STRETTO, "run", *ours, *torchrun, env={"OMP_NUM_THREADS": threads})
    assert done.returncode == 0, done.stderr
    module, total, given, argument = json.loads(done.stdout)
    assert (module, total, argument) == ("_stretto_adapter", 2, "--bind $HOME")
    assert given == threads if threads else 1 <= int(given) <= max(1, os.cpu_count() // 2)


@pytest.mark.parametrize(
    ("options", "autoload", "is_replaced"),
    [(["--start-method=fork", "--run-path"], None, True), ([], "0", False)],
)
def test_run_says_whether_gloo_is_replaced(tmp_path, options, autoload, is_replaced):
    (script := tmp_path / "script.py").write_text(UNEDITED)
    settings = {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload}
    done = run(*STRETTO, "run", *options, *LOOPBACK, script, "word", "gloo", env=settings)
    assert ("_stretto_adapter" in done.stdout, done.returncode) == (is_replaced, 0), done.stderr
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("stretto ")]
    assert ("means Stretto" if is_replaced else "stays real Gloo") in line


def test_run_fails_when_a_rank_does(tmp_path):
    (script := tmp_path / "bad.py").write_text("raise SystemExit(3)")
    assert run(*STRETTO, "run", *LOOPBACK, script).returncode == 1


def test_run_ends_quietly_on_ctrl_c(tmp_path):
    code = "import os, signal, time; signal.signal(2, signal.SIG_DFL)\n"  # No traceback of its own.
    code += "time.sleep(1); os.kill(os.getppid(), 2); time.sleep(60)"
    (script := tmp_path / "interrupted.py").write_text(code)
    done = run(*STRETTO, "run", *LOOPBACK, script)
    assert done.returncode == 130 and "Traceback" not in done.stderr


def test_ranks_get_neighbouring_nodes_and_a_share_of_the_cores():
    first, second = nodes = [{0, 1, 4, 5}, {2, 3, 6}]
    assert [_cpus.cpus_of_rank(r, 4, nodes) for r in range(4)] == [first, first, second, second]
    assert _cpus.cpus_of_rank(0, 1, nodes) == set(range(7))
    shares = [(2, 0), (1, 2.5), (9, 0)]
    assert [_cpus.threads_per_rank(ranks, 4, quota) for ranks, quota in shares] == [2, 2, 1]


def test_a_rank_binds_itself_to_its_node_without_importing_pytorch():
    code = "import os; print(sorted(os.sched_getaffinity(0)))"
    binder = [sys.executable, "-X", "importtime", "-m", _cpus.__name__]
    done = run(*binder, 0, sys.executable, "-c", code, env={"LOCAL_WORLD_SIZE": "99"})
    assert json.loads(done.stdout) == sorted(_core.numa_nodes(os.sched_getaffinity(0))[0])
    assert "stretto._core" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("setting", "engine", "reason"),
    [("", "ucx", "is installed"), ("UCX", "ucx", "with UCX 1."), ("gloo", "gloo", "=gloo")],
)
def test_info_says_which_engine_would_be_used(setting, engine, reason):
    done = run(sys.executable, "-m", "stretto", "info", "--json", env={"STRETTO_NETWORK": setting})
    facts = json.loads(done.stdout)
    assert facts["network"] == engine and reason in facts["network_reason"]


def test_info(capsys):
    assert _cli.main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["pytorch"] == torch.__version__
    assert facts["cpus_allowed"] == len(os.sched_getaffinity(0))
    assert facts["instruction_set"] in ("AVX-512", "AVX2", "NEON", "scalar")


def test_bench_verifies_every_operation_beside_gloo():
    done = run(*STRETTO, "bench", "--ranks=3", "--ops=all", "--sizes=12KiB", "--json")
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)["results"]
    assert [row["operation"] for row in rows] == list(_bench_command.OPERATIONS)
    assert all(
        row["bytes"] == 12288 and row["stretto"]["verified"] and "gloo" in row for row in rows
    )


@pytest.mark.parametrize(
    ("words", "quoted"),
    [
        ([], "command"),
        (["bench", "--sizes", "4X"], "'4X'"),
        (["bench", "--ops", "sum"], "'sum'"),
        (["bench", "--ranks", "0"], "'0'"),
        (["run", "--bind", "core", "x.py"], "'core'"),
        (["run", "missing.py"], "'missing.py'"),
        (["run"], "script"),
        (["run", "--nnodes", "0", __file__], "--nnodes is 0"),
        (["run", "--nnodes", "x", __file__], "'x'"),
        (["run", "--max-restarts=-1", __file__], "--max-restarts is -1"),
    ],
)
def test_a_wrong_call_gets_one_line(capsys, words, quoted):
    with pytest.raises(SystemExit) as caught:
        _cli.main(words)
    (line,) = capsys.readouterr().err.splitlines()
    assert caught.value.code == 2
    assert quoted in line


def test_the_demo_learns_and_both_backends_agree():
    done = run(sys.executable, ROOT / "examples/demo.py", "--steps=25")
    assert done.returncode == 0, done.stderr
    rows = [
        line.split() for line in done.stdout.splitlines() if line.startswith(("gloo", "stretto"))
    ]
    assert rows[0][2] == rows[1][2]
    assert float(rows[0][2]) < 4  # Guessing gives 5.5.


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    text, file = "café\nnaïve\n", tmp_path / "text"
    saved = [text.replace("\n", "\r\n").encode(name) for name in ("utf-8-sig", "utf-16", "cp1252")]
    for data in [*saved, gzip.compress(text.encode())]:
        file.write_bytes(data)
        assert read_text(file, 1) == text.encode()
    late = b"plain words\n" * 100_000 + "café".encode()
    file.write_bytes(late)
    assert read_text(file, 1) == late
    for data, message in {
        b"": "has 0 bytes",
        b"\0\1": "not text",
        b"\x1f\x8b": "cannot read",
    }.items():
        file.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            read_text(file, 1)
