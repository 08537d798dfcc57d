"""The wheel of `make wheel`, outside the checkout and with no compiler."""

import json
import shutil
import sys

import environment
import pytest
from ranks import LOOPBACK, ROOT, run

pytestmark = pytest.mark.timeout(1800)
*_, WITHOUT_ADAPTER, OLDEST, PREVIOUS, NEWEST = environment.MINOR_RELEASES.values()
PROGRAM = """
import stretto.embedding, torch, torch.distributed as dist
dist.init_process_group("gloo")
stretto.embedding.shard(torch.nn.Sequential(torch.nn.Embedding(4, 2)))  # It gathers objects.
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
model(torch.full((1,), 2.0 * dist.get_rank())).backward()
print(f"{stretto.serves()} {model.module.weight.grad.item()} {torch.__version__}\\n", end="")
"""


def without_compiler(folder, *command):
    settings = {"PATH": f"{folder}/venv/bin", "XDG_CACHE_HOME": f"{folder}/cache", "CXX": None}
    return run(*command, env=settings, cwd=folder)


def install(folder, release):
    """Returns the folder of the package."""
    wheel = max(ROOT.glob("dist/*.whl"), key=lambda file: file.stat().st_mtime)
    assert "-manylinux_" in wheel.name
    run(sys.executable, "-m", "venv", folder / "venv", check=True)
    packages = next(folder.glob("venv/lib/*/site-packages"))
    (packages / "torch.pth").write_text(str(environment.install_torch(sys.executable, release)))
    done = without_compiler(folder, "pip", "install", "--no-cache-dir", wheel)
    assert done.returncode == 0, done.stderr
    return packages / "stretto"


def train(folder):
    (folder / "train.py").write_text(PROGRAM)
    return without_compiler(folder, "stretto", "run", *LOOPBACK, "--nproc-per-node=2", "train.py")


@pytest.mark.parametrize("release", [OLDEST, PREVIOUS, NEWEST])
def test_the_first_call_compiles_nothing(tmp_path, release):
    install(tmp_path, release)
    done = train(tmp_path)
    assert done.stdout.count(f"True 1.0 {release}") == 2, done.stderr
    assert "compiling" not in done.stderr and not (tmp_path / "cache/stretto").exists()


def test_another_build_is_served_if_all_its_headers_are_the_same(tmp_path):
    file = install(tmp_path, NEWEST) / f"_adapters/torch-{NEWEST}.json"
    manifest = json.loads(file.read_text())
    for header in (
        "torch/csrc/distributed/c10d/Backend.hpp",
        "ATen/Config.h",
        "pybind11/pybind11.h",
    ):
        assert f"include/{header}" in manifest["headers"]
    file.write_text(json.dumps(manifest | {"build": "another"}))
    done = train(tmp_path)
    assert done.stdout.count(f"True 1.0 {NEWEST}") == 2, done.stderr


def test_another_release_gets_an_adapter_once_there_is_a_compiler(tmp_path):
    install(tmp_path, WITHOUT_ADAPTER)
    done = train(tmp_path)
    assert done.returncode == 1 and "no C++ compiler was found" in done.stderr
    assert f"{PREVIOUS}, {NEWEST})" in done.stderr
    run(tmp_path / "venv/bin/stretto", "build", check=True)
    assert train(tmp_path).stdout.count(f"True 1.0 {WITHOUT_ADAPTER}") == 2


def test_a_pytorch_with_the_same_number_and_another_abi_is_an_error(tmp_path):
    adapters = install(tmp_path, NEWEST) / "_adapters"
    for suffix in ("so", "json"):
        shutil.copy(adapters / f"torch-{PREVIOUS}.{suffix}", adapters / f"torch-{NEWEST}.{suffix}")
    done = train(tmp_path)
    assert done.returncode == 1 and f"is for another build of {NEWEST}" in done.stderr, done.stderr
