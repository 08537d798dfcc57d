"""The translation units of the project, and the flags that compile them."""

import json
import re
import runpy
import shlex
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import pybind11

BUILD = Path("build/core")
ADAPTER = Path("src/torch")
BINDINGS = Path("src/python")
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


def configured() -> list[Unit]:
    """The units that CMake compiles. All their paths are absolute."""
    units = []
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        units.append(Unit(Path(entry["file"]), words[1 : words.index("-o")]))
    return units


def adapter_flags() -> list[str]:
    # The file is run by its path, so that the package need not be built.
    torch_flags = runpy.run_path("python/stretto/_compiler.py")["torch_flags"]
    return [*OWN_FLAGS, *torch_flags()]


def binding_flags() -> list[str]:
    folders = (pybind11.get_include(), sysconfig.get_path("include"))
    return [*OWN_FLAGS, *(word for folder in folders for word in ("-isystem", folder))]
