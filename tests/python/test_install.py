"""The package and the C++ library, as they are installed and used outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import layers
import pytest
from ranks import ROOT, run

import stretto
from stretto import _adapter

USE = """
import torch, torch.distributed as dist
dist.init_process_group("stretto", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x := torch.ones(2))
print(x.sum().item(), __import__("stretto").__file__)
"""


@pytest.fixture
def bare(tmp_path):
    """A copy of the package, and an environment with no compiler, no home and no adapter."""
    skipped = shutil.ignore_patterns("adapter-*", "__pycache__")
    shutil.copytree(Path(stretto.__file__).parent, tmp_path / "stretto", ignore=skipped)
    return {
        "PYTHONPATH": str(tmp_path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PATH": "/nonexistent",
        "XDG_CACHE_HOME": "/proc/nonexistent",
        **dict.fromkeys(("HOME", "CXX", "STRETTO_CACHE")),
    }


def test_a_built_copy_works_anywhere_and_writes_nothing(tmp_path, bare):
    shutil.copy(_adapter.find(), tmp_path / "stretto")
    before = sorted(tmp_path.rglob("*"))
    done = run(sys.executable, "-c", USE, env=bare, cwd=tmp_path)
    assert done.stdout == f"2.0 {tmp_path}/stretto/__init__.py\n", done.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_without_an_adapter_or_a_compiler_one_line_names_the_fix(tmp_path, bare):
    done = run(sys.executable, "-c", USE, env=bare, cwd=tmp_path)
    assert "Run `stretto build`" in done.stderr.splitlines()[-1]
    done = run(sys.executable, "-m", "stretto", "build", env=bare, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (1, "stretto: no C++ compiler was found\n")


def test_ranks_that_start_together_build_once(tmp_path, bare):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        f"#!{sys.executable}\n"
        "import shutil, sys, time\n"
        f"time.sleep(1); shutil.copy({str(_adapter.find())!r}, sys.argv[-1])\n"
    )
    compiler.chmod(0o755)
    settings = os.environ | bare | {"CXX": str(compiler), "STRETTO_CACHE": str(tmp_path / "cache")}
    environment = {name: value for name, value in settings.items() if value}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen([sys.executable, "-c", USE], env=environment, **pipes) for _ in range(2)
    ]
    output = "".join(process.communicate(timeout=120)[0] for process in ranks)
    assert (output.count("compiling the adapter"), output.count("2.0 /")) == (1, 2), output
    assert [file.name for file in (tmp_path / "cache").iterdir()] == [_adapter.find().name]


def test_importing_either_package_loads_nothing_of_the_other():
    loaded = "import sys, {}; print([m for m in ({}) if m in sys.modules])"
    for first, others in {"torch": "'stretto._core',", "stretto._cli": "'torch',"}.items():
        assert run(sys.executable, "-c", loaded.format(first, others)).stdout == "[]\n"


@pytest.mark.skipif(not (ROOT / "build/core").exists(), reason="`make test` builds the library")
def test_the_cpp_example_builds_against_an_installed_library(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    for words in (
        ["--install", ROOT / "build/core", "--prefix", prefix],
        ["-S", ROOT / "examples/cpp", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"],
        ["--build", build],
    ):
        done = run("cmake", *words)
        assert done.returncode == 0, done.stdout + done.stderr
    commands = [[build / "example", tmp_path / "store", str(rank), "3"] for rank in range(3)]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    assert [process.communicate(timeout=60)[0] for process in ranks] == ["sum 6, last rank 2\n"] * 3


def test_the_layer_check_notices_an_upward_include(tmp_path):
    (folder := tmp_path / "src/shm").mkdir(parents=True)
    (folder / "a.h").write_text('#include "base/x.h"\n#include "sched/y.h"\n#include <c10/z.h>\n')
    assert [line.split()[-1] for line in layers.violations(tmp_path)] == [
        '"sched/y.h"',
        "<c10/z.h>",
    ]


def test_the_layer_check_notices_a_declaration_from_above(tmp_path):
    files = {
        "base/a.h": "class Low {};\n",
        "transport/shm/b.h": "class Low;\nclass High;\n",
        "transport/net/c.h": "class High {};\n",
    }
    for name, text in files.items():
        (tmp_path / "src" / name).parent.mkdir(parents=True)
        (tmp_path / "src" / name).write_text(text)
    assert [line.split(": ")[1] for line in layers.violations(tmp_path)] == ["may not declare High"]


IN_A_CONTAINER = """
import os, resource, torch, torch.distributed as dist
from ranks import run_ranks

def body(rank, size):
    groups = [dist.new_group() for _ in range(200)]
    dist.all_reduce(x := torch.ones(20_000_000), group=groups[-1])
    assert x.min() == x.max() == size
    for group in groups:
        dist.barrier(group)

run_ranks(1, lambda rank, size: None)  # Loads what the user below may not be allowed to read.
dist.init_process_group("stretto", store=dist.HashStore(), rank=0, world_size=1)
dist.destroy_process_group()
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
os.setuid(65534)
run_ranks(3, body)
print(os.listdir("/dev/shm"))
"""


def test_it_runs_as_nobody_with_no_network_and_a_tiny_dev_shm():
    shrink = 'mount -t tmpfs -o size=64k none /dev/shm && exec "$@"'
    isolated = ["unshare", "--mount", "--net", "sh", "-c", shrink, "sh"]
    if not shutil.which("unshare") or run(*isolated, "true").returncode != 0:
        pytest.skip("namespaces are not allowed here")
    done = run(*isolated, sys.executable, "-c", IN_A_CONTAINER, cwd=Path(__file__).parent)
    assert done.stdout == "[]\n", done.stderr
