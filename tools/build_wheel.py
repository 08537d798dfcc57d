"""Builds a manylinux wheel with adapters: build_wheel.py FOLDER, from the project's root."""

import importlib
import shutil
import sys
import tempfile
from pathlib import Path

import environment
import units
from environment import run

# Every patch of the three newest minor releases, since other packages pin exact ones.
RELEASES = [
    release
    for release in environment.RELEASES
    if release.rpartition(".")[0] in list(environment.MINOR_RELEASES)[-3:]
]
# They are loaded before an adapter is, and must not be copied into the wheel.
LOADED_BEFORE = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so", "libstretto.so")


def headers_of_adapter(torch: Path) -> set[Path]:
    files = {file.resolve() for file in units.whole_adapter(torch).files_read()}
    return {file for file in files if file.is_relative_to(torch)}


def add_adapters(package: Path) -> None:
    """The package's own code compiles them, as it would on a user's machine."""
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(package.parent))
    compiler = importlib.import_module("stretto._compiler")
    prebuilt = importlib.import_module("stretto._prebuilt")
    prebuilt.FOLDER.mkdir()
    for release in RELEASES:
        torch = environment.torch_to_compile_against(release).resolve()
        print(f"Compiling the adapter for PyTorch {release}", flush=True)
        adapter = prebuilt.file_for(release)
        with tempfile.TemporaryDirectory() as scratch:
            built = Path(scratch, adapter.name)
            compiler.build_adapter(compiler.find(), torch, package, built)
            shutil.copy(built, adapter)
        prebuilt.write_manifest(adapter, torch, headers_of_adapter(torch))


def main(destination: Path) -> None:
    python = [sys.executable, "-m"]
    with tempfile.TemporaryDirectory() as scratch:
        plain, unpacked, packed = (Path(scratch, name) for name in ("plain", "unpacked", "packed"))
        settings = ["-Cbuild-dir=build/wheel", "-Ccmake.args=--log-level=WARNING"]
        run(*python, "build", "--wheel", "--no-isolation", "--outdir", plain, *settings)
        run(*python, "wheel", "unpack", "--dest", unpacked, *plain.iterdir())
        (contents,) = unpacked.iterdir()
        add_adapters(contents / "stretto")
        packed.mkdir()
        run(*python, "wheel", "pack", "--dest-dir", packed, contents)
        # auditwheel gives it the oldest manylinux tag that its symbols allow, or fails.
        options = ["--strip", *(f"--exclude={name}" for name in LOADED_BEFORE)]
        run(
            *python, "auditwheel", "repair", *options, "--wheel-dir", destination, *packed.iterdir()
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
