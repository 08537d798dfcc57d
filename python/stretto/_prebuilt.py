"""The adapters that a wheel carries, and the check that one of them fits the installed PyTorch.

A release of PyTorch has many builds: for the CPU, for each CUDA, and conda's. A version number
does not tell whether they share an ABI. So each adapter comes with a description of the build that
it was compiled against, and with the hash of every header of that build that the compiler read.
If another build has the same headers, then compiling against it would give the same layouts,
virtual tables and inline code. Loading the file shows that the libraries have all its symbols.
"""

import ctypes
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

FOLDER = Path(__file__).parent / "_adapters"


class UnfitError(Exception):
    """It says why no adapter of the wheel can be used."""


def file_for(release: str) -> Path:
    return FOLDER / f"torch-{release}.so"


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def describe_build(torch: Path) -> str:
    """Tells builds apart by their version, commit and CUDA, and by the sizes of their libraries."""
    sizes = sorted((file.name, file.stat().st_size) for file in torch.glob("lib/libtorch_*.so"))
    return f"{_hash(torch / 'version.py')} {sizes}"


def write_manifest(adapter: Path, torch: Path, headers: Iterable[Path]) -> None:
    hashes = {str(header.relative_to(torch)): _hash(header) for header in sorted(headers)}
    manifest = {"build": describe_build(torch), "headers": hashes}
    adapter.with_suffix(".json").write_text(json.dumps(manifest))


def find(version: str, torch: Path) -> Path:
    """The adapter for the PyTorch in the folder `torch`, whose libraries must be loaded."""
    release = version.partition("+")[0]
    adapter = file_for(release)
    if not adapter.exists():
        carried = sorted(file.stem.removeprefix("torch-") for file in FOLDER.glob("*.so"))
        raise UnfitError(f"this Stretto has adapters for {', '.join(carried)}" if carried else "")
    unfit = f"this Stretto's adapter is for another build of {release}"
    try:
        manifest = json.loads(adapter.with_suffix(".json").read_bytes())
        if manifest["build"] != describe_build(torch):
            for name, expected in manifest["headers"].items():
                if _hash(torch / name) != expected:
                    raise UnfitError(f"{unfit}: {torch / name} differs")
        ctypes.CDLL(str(adapter), os.RTLD_NOW)
    except (OSError, json.JSONDecodeError) as error:
        raise UnfitError(f"{unfit}: {error}") from None
    return adapter
