"""The commands of the docs that build Stretto, in a fresh copy of the repository."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from manual import ON_LOOPBACK, command, commands, shell_settings, snippets
from ranks import ROOT, run

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def clone(tmp_path):
    for name in run("git", "ls-files", "-z", cwd=ROOT).stdout.split("\0")[:-1]:
        (tmp_path / "clone" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


def shell(line, folder, settings=None, status=0):
    done = run("sh", "-c", line, cwd=folder, env=settings, timeout=1800)
    assert done.returncode == status, f"{line}\n{done.stdout}{done.stderr}"
    return done.stdout + done.stderr


def test_the_demo(clone):
    assert "make test" in commands("README")  # It would run for as long again, and CI runs it.
    output = shell(command("README", "make demo"), clone, {"MAKEFLAGS": None})
    assert "The losses agree" in output and "ERROR" not in output
    assert re.search(r"^\[\d+/\d+\] Building CXX", output, re.M), "the build shows no progress"


def test_an_installed_package(clone, tmp_path):
    shell(f"{sys.executable} -m venv environment", tmp_path)
    packages = next(tmp_path.glob("environment/lib/*/site-packages"))
    (packages / "torch.pth").write_text(str(Path(torch.__file__).parents[1]))
    settings = shell_settings(tmp_path, str(tmp_path / "environment/bin/python")) | ON_LOOPBACK
    old, new = (line[1:] for line in snippets("README", "diff")[0].splitlines())
    (clone / "train.py").write_text(
        f"import torch, torch.distributed as dist\n{old}\n"
        "print(type(dist.group.WORLD._get_backend(torch.device('cpu'))).__module__)"
    )
    for line in dict.fromkeys(commands("pytorch") + commands("README")):
        if not line.startswith("make"):
            output = shell(line, clone, settings | {"XDG_CACHE_HOME": str(tmp_path / "cache")})
            assert output.count("_stretto_adapter") == 2 * ("train.py" in line), output
    assert (packages / "stretto/py.typed").exists() and [*packages.glob("stretto/adapter-*")]
    (tmp_path / "train.py").write_text((clone / "train.py").read_text().replace(old, new))
    shutil.rmtree(clone)
    assert "_stretto_adapter" in shell("torchrun train.py", tmp_path, settings)


def test_the_cpp_library(clone, tmp_path):
    for line in commands("cpp"):
        shell(line, clone, {"HOME": str(tmp_path), "CMAKE_BUILD_PARALLEL_LEVEL": "2"})
    (project := tmp_path / "project").mkdir()
    (project / "CMakeLists.txt").write_text(snippets("cpp", "cmake")[0])
    (project / "main.cpp").write_text(snippets("cpp", "cpp")[0])
    shell(f"cmake . -DCMAKE_PREFIX_PATH={tmp_path}/.local && cmake --build .", project)
    assert shell("./program 1 & ./program 0 && wait $!", project).count("sum 2") == 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="run `make gpu-check` itself")
def test_the_gpu_check_says_when_there_is_no_gpu(clone):
    offline, check = command("cuda", "make offline"), command("cuda", "make gpu-check")
    shell(offline, clone)
    assert (clone / "build/offline/hwy/highway.h").exists()
    assert "PyTorch sees no GPU" in shell(f"{check} PYTHON={sys.executable}", clone, status=2)
