"""The snippets of the README and the docs."""

import os
import re
import sys

from ranks import ROOT

PAGES = {
    page.stem: page
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
}


def blocks(page):
    """Each block's marker, language and text. A marker is a comment on the line before it."""
    pattern = r"^(?:<!-- ([^\n]*) -->\n)?```(\w*)\n(.*?)^```"
    return re.findall(pattern, PAGES[page].read_text(), re.M | re.S)


def snippets(page, language):
    return [text for _, kind, text in blocks(page) if kind == language]


def lines_of(script):
    return [line.split("  #")[0].strip() for line in script.splitlines()]


def commands(page):
    return lines_of("".join(snippets(page, "sh")))


def command(page, start):
    """The page's first command that starts so."""
    return next(line for line in commands(page) if line.startswith(start))


def programs(page):
    """The page's complete Python programs, each with the blocks that continue it."""
    found = []
    for marker, language, text in blocks(page):
        if language == "python" and marker == "continues":
            found[-1] += text
        elif language == "python" and not marker and "init_process_group(" in text:
            found.append(text)
    return found


def shell_settings(folder, python=sys.executable):
    """The programs that an environment with PyTorch has on its path."""
    (path := folder / "programs").mkdir()
    for name, words in {"torchrun": "-m torch.distributed.run", "python": ""}.items():
        (path / name).write_text(f'#!/bin/sh\nexec "{python}" {words} "$@"\n')
        (path / name).chmod(0o755)
    return {"PATH": os.pathsep.join([str(path), os.path.dirname(python), os.environ["PATH"]])}  # noqa: PTH120


ON_LOOPBACK = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}
