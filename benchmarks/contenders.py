"""Who takes part in the native benchmark, how each is installed and built, and how it is run."""

import os
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

NATIVE = Path(__file__).parent / "native"
HOME: Path = runpy.run_path(str(NATIVE.parents[1] / "tools/environment.py"))["DOWNLOADS"] / "peers"


@dataclass(frozen=True)
class Contender:
    library: str
    setting: str
    program: Path
    launcher: list[str] = field(default_factory=list)  # Empty: the ranks are started one by one.
    environment: dict[str, str] = field(default_factory=dict)
    # Those that spin without yielding take milliseconds a call when ranks share a core.
    yields: bool = False
    # Without a launcher: what goes before each rank's command, if anything.
    prefixes: list[list[str]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.library} ({self.setting})"


class UnavailableError(Exception):
    pass


def _run(command: list[str | Path], what: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise UnavailableError(f"{what} failed: {done.stderr.strip()[-300:]}")


def _from_conda(name: str, *packages: str) -> Path:
    prefix = HOME / name
    if not (prefix / "bin/mpiexec").exists():
        tool = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if tool is None:
            raise UnavailableError("installing it needs micromamba, mamba or conda")
        print(f"installing {' and '.join(packages)} into {prefix}", file=sys.stderr)
        _run([tool, "create", "-y", "-p", prefix, "-c", "conda-forge", *packages], "installing it")
    return prefix


def _from_pip(name: str, package: str) -> Path:
    prefix = HOME / name
    if not (prefix / "bin/mpiexec").exists():
        print(f"installing {package} into {prefix}", file=sys.stderr)
        _run([sys.executable, "-m", "pip", "install", "--prefix", prefix, package], "installing it")
    return prefix


def _build(build: Path, name: str, source: str, prefix: Path, *libraries: str) -> Path:
    """With the very object file of the driver that Stretto is measured with."""
    program = build / f"bench_{name}"
    driver = next(build.rglob("driver.cpp.o"))
    inputs = [driver, NATIVE / source]
    if not program.exists() or any(i.stat().st_mtime > program.stat().st_mtime for i in inputs):
        paths = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        compiler = os.environ.get("CXX", "c++")
        _run([compiler, "-std=c++20", "-O3", *inputs, *paths, *libraries, "-o", program], compiler)
    return program


_UCX = {"UCX_TLS": "sm,self"}


def open_mpi(build: Path) -> list[Contender]:
    prefix = _from_conda("openmpi", "openmpi", "ucc")
    program = _build(build, "openmpi", "with_mpi.cpp", prefix, "-lmpi")
    launcher = [f"{prefix}/bin/mpiexec", "--allow-run-as-root", "--oversubscribe"]
    launcher += ["--bind-to", "none"]
    shared = {"pml": "ob1", "btl": "sm,self", "mpi_yield_when_idle": "0"}
    yielding = {"mpi_yield_when_idle": "1"}
    settings = {
        "single copy": shared,
        "two copies": shared | {"smsc": "^cma"},
        "UCX": shared | {"pml": "ucx", "pml_ucx_tls": "any", "pml_ucx_devices": "any"},
        "yielding": shared | yielding,
        "yielding, two copies": shared | yielding | {"smsc": "^cma"},
    }
    return [
        Contender(
            "Open MPI",
            name,
            program,
            launcher,
            _UCX | {f"OMPI_MCA_{key}": value for key, value in values.items()},
            yields="yielding" in name,
        )
        for name, values in settings.items()
    ]


def mpich(build: Path) -> list[Contender]:
    prefix = _from_conda("mpich", "mpich")
    program = _build(build, "mpich", "with_mpi.cpp", prefix, "-lmpi")
    own_shared_memory = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "shm"}
    settings = {
        "UCX": _UCX,
        "single copy": own_shared_memory | {"MPIR_CVAR_CH4_CMA_ENABLE": "1"},
        "two copies": own_shared_memory | {"MPIR_CVAR_CH4_CMA_ENABLE": "0"},
    }
    launcher = [f"{prefix}/bin/mpiexec"]
    return [Contender("MPICH", name, program, launcher, env) for name, env in settings.items()]


def ucc(build: Path) -> list[Contender]:
    prefix = _from_conda("openmpi", "openmpi", "ucc")
    program = _build(build, "ucc", "with_ucc.cpp", prefix, "-lucc")
    return [Contender("UCC", "UCX", program, environment=_UCX | {"UCC_TLS": "ucp,self"})]


def oneccl(build: Path) -> list[Contender]:
    prefix = _from_pip("oneccl", "oneccl-devel")
    program = _build(
        build, "oneccl", "with_oneccl.cpp", prefix, "-lccl", "-Wl,--allow-shlib-undefined"
    )
    environment = {
        "LD_LIBRARY_PATH": f"{prefix}/lib",
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "I_MPI_ROOT": str(prefix),
        "I_MPI_FABRICS": "shm",
        "I_MPI_PIN": "0",
        "CCL_ROOT": str(prefix),
        "CCL_KVS_IFACE": "lo",
        "CCL_ATL_TRANSPORT": "mpi",
        "CCL_WORKER_OFFLOAD": "0",  # Its worker threads would have no core of their own.
    }
    return [Contender("oneCCL", "Intel MPI", program, [f"{prefix}/bin/mpiexec"], environment)]


def ours(build: Path) -> list[Contender]:
    return [
        Contender("Stretto", "plain", build / "bench_stretto", yields=True),
        *(Contender("limit", name, build / "bench_limits") for name in ("line", "bare", "memcpy")),
    ]


def assemble(build: Path) -> tuple[list[Contender], dict[str, str]]:
    """The contenders, and why each missing library is missing."""
    contenders = ours(build)
    missing = {}
    for library, find in {
        "Open MPI": open_mpi,
        "MPICH": mpich,
        "UCC": ucc,
        "oneCCL": oneccl,
    }.items():
        try:
            contenders += find(build)
        except UnavailableError as error:
            missing[library] = str(error)
    return contenders, missing


def versions() -> dict[str, str]:
    found = {}
    for pattern in ("*/conda-meta/*.json", "oneccl/lib/*/site-packages/*.dist-info"):
        for record in HOME.glob(pattern):
            name, version, *_ = record.stem.split("-")
            if name in ("openmpi", "mpich", "ucc", "ucx", "oneccl", "impi_rt"):
                found[name] = version
    return found
