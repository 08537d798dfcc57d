"""Installs what the Makefile's targets need, and says so first.

environment.py python FOLDER [RELEASE]   a virtual environment with the tools and PyTorch
environment.py system PACKAGE...         Debian packages
environment.py clients                   other people's libraries, with the PyTorch that they need
environment.py releases                  prints the minor releases of PyTorch that are supported
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

# The releases of PyTorch that Stretto supports, from the oldest.
RELEASES = ("2.11.0", "2.12.0", "2.12.1", "2.13.0", "2.14.0", "2.14.1", "2.15.0", "2.16.0")
# The last patch of each, as in "2.14": "2.14.1".
MINOR_RELEASES = {release.rpartition(".")[0]: release for release in RELEASES}
CHAKRA = "mlc-chakra==1.0.0"  # Its reader needs only protobuf, and the rest a whole Jupyter.
REQUIREMENTS = Path(__file__).parent.parent / "requirements-dev.txt"
DOWNLOADS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "stretto-dev"
CLIENTS = DOWNLOADS / "clients"
CLIENT_REQUIREMENTS = REQUIREMENTS.with_name("requirements-clients.txt")


def run(*command: str | Path, output: int | None = None) -> None:
    if subprocess.run(command, stdout=output, check=False).returncode != 0:
        sys.exit(f"failed: {' '.join(map(str, command))}")


def is_installed(package: str) -> bool:
    query = ["dpkg-query", "-W", "-f=${Status}", package]
    return subprocess.run(query, capture_output=True, check=False).stdout.endswith(b" installed")


def install_system(packages: list[str]) -> None:
    """Elsewhere than on Debian, or without the right, CMake fetches what it can."""
    missing = [p for p in packages if shutil.which("apt-get") and not is_installed(p)]
    if not missing:
        return
    sudo = [] if os.geteuid() == 0 else ["sudo", "-n"]
    if sudo and not (shutil.which("sudo") and subprocess.call([*sudo, "true"]) == 0):
        print(f"If the next step fails, run: sudo apt-get install {' '.join(missing)}", flush=True)
        return
    print(f"Installing {', '.join(missing)} with apt-get", flush=True)
    subprocess.call([*sudo, "apt-get", "update", "-qq"])
    quietly = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "-y"]
    run(*sudo, *quietly, "--no-install-recommends", *missing, output=subprocess.DEVNULL)


def home_of_torch(release: str) -> Path:
    """All checkouts share it."""
    return DOWNLOADS / f"torch-{release}-{sysconfig.get_config_var('SOABI')}"


def download_torch(python: str | Path, release: str, home: Path, *options: str) -> None:
    DOWNLOADS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DOWNLOADS) as scratch:
        target = Path(scratch, "torch")
        # pip would warn of the packages in its own environment, which this does not change.
        install = ["install", "--no-warn-conflicts", "--root-user-action=ignore", *options]
        run(python, "-m", "pip", *install, "--target", target, f"torch=={release}")
        if not home.exists():  # Another checkout may have been faster.
            target.rename(home)


def install_torch(python: str | Path, release: str) -> Path:
    home = home_of_torch(release)
    if not home.exists():
        print(f"Installing PyTorch {release} (about 5 GB) into {home}", flush=True)
        download_torch(python, release, home)
    return home


def torch_to_compile_against(release: str) -> Path:
    """The folder of the package. Without the CUDA packages it takes 1 GB, and cannot be run."""
    home = home_of_torch(release)
    if not home.exists():
        home = home.with_name(f"{home.name}-alone")
    if not home.exists():
        print(f"Installing PyTorch {release} without its dependencies into {home}", flush=True)
        download_torch(sys.executable, release, home, "--quiet", "--no-deps", "--no-compile")
    return home / "torch"


def make_environment(folder: Path, asked_for: str | None) -> None:
    """Its PyTorch is the one asked for, or else the active environment's, or else the newest."""
    release = MINOR_RELEASES.get(asked_for, asked_for) if asked_for else RELEASES[-1]
    active = None if asked_for else importlib.util.find_spec("torch")
    torch = Path(active.origin).parents[1] if active and active.origin else home_of_torch(release)
    stamp = folder / "ready"
    wanted = f"{sys.base_prefix}\n{torch}\n{CHAKRA}\n{REQUIREMENTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted and torch.exists():
        return
    if importlib.util.find_spec("ensurepip") is None:
        install_system(["python3-venv"])
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        install_system(["python3-dev"])

    print(f"Installing the build and test tools into {folder}", flush=True)
    if stamp.exists() and not stamp.read_text().startswith(f"{sys.base_prefix}\n"):
        shutil.rmtree(folder)  # It was made for another Python.
    if not (folder / "bin/pip").exists():
        run(sys.executable, "-m", "venv", folder)
    stamp.unlink(missing_ok=True)  # If a step fails, the folder suits no release.
    pip: list[str | Path] = [folder / "bin/python", "-m", "pip", "install"]
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "torch-home.pth").write_text(f"{torch}\n")
    run(*pip, "--quiet", "--upgrade", "pip")
    # Some tools depend on PyTorch. If it came after them, pip would install the newest for them.
    if not torch.exists():
        install_torch(folder / "bin/python", release)
    run(*pip, "--quiet", "--no-warn-conflicts", "-r", REQUIREMENTS)  # Chakra lacks some on purpose.
    run(*pip, "--quiet", "--no-deps", CHAKRA)
    if asked_for and (packages / "torch").exists():
        sys.exit(
            f"{folder} has a PyTorch of its own, which would hide PyTorch {release}. "
            "Remove that folder, or name another with `make VENV=...`"
        )
    stamp.write_text(wanted)


def make_clients() -> None:
    """Installs this checkout there too."""
    stamp, wanted = CLIENTS / "ready", CLIENT_REQUIREMENTS.read_text()
    pip: list[str | Path] = [CLIENTS / "bin/python", "-m", "pip", "install", "--quiet"]
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {CLIENT_REQUIREMENTS.name} (about 6 GB) into {CLIENTS}", flush=True)
        run(sys.executable, "-m", "venv", CLIENTS)
        run(*pip, "--upgrade", "pip")
        run(*pip, "-r", CLIENT_REQUIREMENTS)
        # It asks for the CUDA build of fbgemm, which would replace the other.
        run(*pip, "--no-deps", "torchrec==1.9.2")
        stamp.write_text(wanted)
    run(
        *pip,
        "--no-build-isolation",
        "--no-deps",
        f"-Cbuild-dir={CLIENTS}/build",
        REQUIREMENTS.parent,
    )


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Stretto needs Python 3.11 or newer; name one with `make PYTHON=...`")
    if sys.argv[1] == "python":
        make_environment(Path(sys.argv[2]), next(iter(sys.argv[3:]), None))
    elif sys.argv[1] == "releases":
        print(*MINOR_RELEASES)
    elif sys.argv[1] == "clients":
        make_clients()
    else:
        install_system(sys.argv[2:])
