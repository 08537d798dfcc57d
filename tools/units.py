"""The translation units of the project, and the flags that compile them."""

import importlib.util
import json
import os
import re
import runpy
import shlex
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pybind11

BUILD = Path("build/core")
ADAPTER = Path("src/torch")
SIMULATED = Path("tests/simulated")
BINDINGS = Path("src/python")
COMPILER = shlex.split(os.environ.get("CXX", "c++"))
OWN_FLAGS = ["-std=c++20", "-Iinclude", "-Isrc", '-DSTRETTO_VERSION=""']


@dataclass
class Unit:
    file: Path
    flags: list[str]

    def members(self) -> list[Path]:
        """The source files that a unity file includes. Any other file has none."""
        if "Unity" not in self.file.parts:
            return []
        names = re.findall(r'^#include "(.*)"', self.file.read_text(), re.MULTILINE)
        return [Path(name) for name in names]

    def files_read(self) -> list[Path]:
        """Raises CalledProcessError if the unit cannot be preprocessed."""
        listing = [*COMPILER, *self.flags, "-M", str(self.file)]
        rule = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
        return [Path(name) for name in shlex.split(rule.replace("\\\n", " "))[1:]]


def together(name: str, files: list[Path], flags: list[str]) -> Unit:
    """As one unit, which parses the large headers once."""
    unit = Path("build/units") / f"{name}.cpp"
    unit.parent.mkdir(parents=True, exist_ok=True)
    unit.write_text("".join(f'#include "{file}"\n' for file in files))
    # The filter of headers in .clang-tidy matches absolute paths.
    folders = [f"-I{Path(folder).resolve()}" for folder in (".", "include", "src")]
    return Unit(unit, [*folders, *flags])


def configured() -> list[Unit]:
    """The units that CMake compiles. All their paths are absolute."""
    units = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        units.append(Unit(Path(entry["file"]), words[1 : words.index("-o")]))
    return units


def installed_torch() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def adapter_flags(torch: Path) -> list[str]:
    # The file is run by its path, so that the package need not be built.
    torch_flags = runpy.run_path("python/stretto/_compiler.py")["torch_flags"]
    return [*OWN_FLAGS, *torch_flags(torch)]


def whole_adapter(torch: Path) -> Unit:
    return together("whole_adapter", sorted(ADAPTER.glob("*.cpp")), adapter_flags(torch))


def binding_flags() -> list[str]:
    folders = (pybind11.get_include(), sysconfig.get_path("include"))
    return [*OWN_FLAGS, *(word for folder in folders for word in ("-isystem", folder))]
