"""Checks the public names, flags and settings against surface.txt. `--write` rewrites that list."""

import argparse
import difflib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import stretto
from stretto._cli import make_parser

LIST = Path(__file__).with_name("surface.txt")


def cpp() -> Iterator[str]:
    for header in sorted(Path("include/stretto").glob("*.h")):
        text = re.sub(r"//.*|^#.*|STRETTO_API ", "", header.read_text(), flags=re.MULTILINE)
        text = re.sub(r"^namespace detail \{.*?^\} *$", "", text, flags=re.MULTILINE | re.DOTALL)
        text = re.sub(r"^( *) private:$.*?^\1\};", "", text, flags=re.MULTILINE | re.DOTALL)
        text = re.sub(r"namespace stretto \{|public:", "", text)
        for declaration in re.split(r";|\{\n|\}\n|,\s*\n(?=  k[A-Z])", text):
            if re.search(r"\w", declaration) and "return" not in declaration.split("{")[0]:
                yield f"c++ {header.name}: {' '.join(declaration.split('{ return')[0].split())}"


def parameters(function: object) -> str:
    if not callable(function):
        return ""
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def python(package: ModuleType) -> Iterator[str]:
    prefix = f"python {package.__name__}"
    for name in sorted(name for name in dir(package) if not name.startswith("_")):
        value = getattr(package, name)
        if inspect.ismodule(value):
            yield from python(value)
            continue
        yield f"{prefix}.{name}{parameters(value)}"
        classes = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("stretto")]
        for member in sorted({member for each in classes for member in vars(each)}):
            if not member.startswith("_"):
                yield f"{prefix}.{name}.{member}{parameters(getattr(value, member))}"
    for module in sorted(Path(package.__path__[0]).glob("[!_]*.py")):
        yield f"python module {package.__name__}.{module.stem}"


def commands(parser: argparse.ArgumentParser, name: str) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command, inner in action.choices.items():
                yield f"command {name} {command}"
                yield from commands(inner, f"{name} {command}")
        elif action.dest != "help":
            choices = f" {'|'.join(action.choices)}" if action.choices else ""
            yield f"flag {name} {' '.join(action.option_strings) or action.metavar}{choices}"


def settings() -> Iterator[str]:
    files = [*Path("src").rglob("*.*"), *Path("python/stretto").rglob("*.py")]
    names = {name for file in files for name in re.findall(r'"(STRETTO_\w+)"', file.read_text())}
    return (f"setting {name}" for name in sorted(names))


def main() -> str | None:
    now = [*cpp(), *python(stretto), *commands(make_parser(), "stretto"), *settings()]
    if "--write" in sys.argv:
        LIST.write_text("\n".join(now) + "\n")
    listed = LIST.read_text().splitlines()
    return "\n".join(difflib.unified_diff(listed, now, LIST.name, "the code", lineterm="")) or None


if __name__ == "__main__":
    sys.exit(main())
