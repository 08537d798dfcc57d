"""The package and the C++ library, as they are installed and used outside the checkout."""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import environment
import layers
import pytest
import torch
from ranks import ROOT, run

import stretto
from stretto import _adapter, _prebuilt, _releases

USE = """
import torch, torch.distributed as dist
dist.init_process_group("stretto", store=dist.HashStore(), rank=0, world_size=1)
dist.all_reduce(x := torch.ones(2))
print(x.sum().item(), __import__("stretto").__file__)
"""


@pytest.fixture
def bare(tmp_path):
    """A copy of the package, and an environment with no compiler, no home and no adapter."""
    skipped = shutil.ignore_patterns("adapter-*", "_adapters", "__pycache__")
    shutil.copytree(Path(stretto.__file__).parent, tmp_path / "stretto", ignore=skipped)
    return {
        "PYTHONPATH": str(tmp_path),
        "PYTHONDONTWRITEBYTECODE": "1",
        "PATH": "/nonexistent",
        "XDG_CACHE_HOME": "/proc/nonexistent",
        **dict.fromkeys(("HOME", "CXX", "STRETTO_CACHE")),
    }


def test_a_built_copy_works_anywhere_and_writes_nothing(tmp_path, bare):
    shutil.copy(_adapter.find(), tmp_path / "stretto" / _adapter._file_name())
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
    settings = {name: value for name, value in settings.items() if value}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [subprocess.Popen([sys.executable, "-c", USE], env=settings, **pipes) for _ in range(2)]
    output = "".join(process.communicate(timeout=120)[0] for process in ranks)
    assert (output.count("compiling the adapter"), output.count("2.0 /")) == (1, 2), output
    assert [file.name for file in (tmp_path / "cache").iterdir()] == [_adapter._file_name()]


TORCH = Path(torch.__file__).parent
RELEASE = torch.__version__.partition("+")[0]
HEADER = "include/torch/csrc/distributed/c10d/Backend.hpp"


@pytest.fixture
def prebuilt(tmp_path, bare):
    """Gives the copy of the package an adapter, as a wheel does."""
    adapter = tmp_path / "stretto/_adapters" / f"torch-{RELEASE}.so"
    adapter.parent.mkdir()
    shutil.copy(_adapter.find(), adapter)
    _prebuilt.write_manifest(adapter, TORCH, [TORCH / HEADER])
    return adapter


def claim_another_build(adapter, header, text):
    other = adapter.parents[2] / "another torch"
    (other / header).parent.mkdir(parents=True)
    (other / header).write_text(text)
    (other / "version.py").write_text(f"__version__ = '{RELEASE}+other'")
    _prebuilt.write_manifest(adapter, other, [other / header])


def compile_library(code, target):
    done = run("c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", target, input=code)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("build", ["this build", "another build with the same headers"])
def test_a_wheels_adapter_needs_no_compiler(tmp_path, bare, prebuilt, build):
    if build != "this build":
        claim_another_build(prebuilt, HEADER, (TORCH / HEADER).read_text())
    done = run(sys.executable, "-c", USE, env=bare, cwd=tmp_path)
    assert done.stdout == f"2.0 {tmp_path}/stretto/__init__.py\n", done.stderr
    done = run(sys.executable, "-m", "stretto", "build", env=bare, cwd=tmp_path)
    assert done.stdout == f"{prebuilt}\n", done.stderr


@pytest.mark.parametrize("fault", ["release", "header", "absent header", "symbol"])
def test_a_wheels_adapter_for_another_abi_is_never_run(tmp_path, bare, prebuilt, fault):
    crash = "static int loaded = (__builtin_trap(), 0);"
    compile_library(crash, prebuilt)
    if fault == "release":
        prebuilt.rename(prebuilt.with_name("torch-2.99.0.so"))
        reason = "has adapters for 2.99.0"
    elif fault == "symbol":
        compile_library(f"void absent(); void call() {{ absent(); }} {crash}", prebuilt)
        reason = "undefined symbol"
    elif fault == "header":
        claim_another_build(prebuilt, HEADER, (TORCH / HEADER).read_text().replace("virtual", ""))
        reason = f"{HEADER} differs"
    else:
        claim_another_build(prebuilt, "include/absent.h", "")
        reason = "include/absent.h"

    done = run(sys.executable, "-c", USE, env=bare, cwd=tmp_path)
    error = done.stderr.splitlines()[-1]
    assert done.returncode == 1 and reason in error and "Run `stretto build`" in error, error
    shutil.copy(_adapter.find(), tmp_path / "stretto" / _adapter._file_name())
    done = run(sys.executable, "-c", USE, env=bare, cwd=tmp_path)
    assert done.stdout.startswith("2.0 "), done.stderr


def test_the_supported_releases_are_those_that_are_tested():
    oldest, *_, newest = environment.MINOR_RELEASES
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert f"torch>={oldest}" in project["dependencies"]
    assert f"{oldest} to {newest}" == _releases.SUPPORTED


@pytest.mark.parametrize("is_tampered", [False, True])
def test_a_fetched_library_is_checked_by_its_hash(tmp_path, is_tampered):
    archive = tmp_path / "release.tar.gz"
    with tarfile.open(archive, "w:gz") as contents:
        contents.add(__file__, "library-1.0/header.h")
    sha256 = hashlib.sha256(archive.read_bytes()).hexdigest()
    if is_tampered:
        archive.write_bytes(archive.read_bytes() + b"\0")
    (script := tmp_path / "fetch.cmake").write_text(
        f"include({ROOT}/cmake/Dependencies.cmake)\n"
        f"stretto_fetch(library {archive.as_uri()} {sha256} library-dev folder)\n"
    )
    done = run("cmake", f"-DPROJECT_BINARY_DIR={tmp_path}", "-P", script)
    assert (done.returncode != 0, sha256 in done.stderr) == (is_tampered, is_tampered), done.stderr
    assert (tmp_path / "downloads/library-1.0/header.h").exists() != is_tampered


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
