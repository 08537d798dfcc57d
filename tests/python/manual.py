"""The snippets of the README and the docs."""

import os
import re
import sys

from ranks import ROOT

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def snippets(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.M | re.S)


def commands(page):
    return [line.split("  #")[0].strip() for line in "".join(snippets(page, "sh")).splitlines()]


def shell_settings(folder, python=sys.executable):
    """The programs that an environment with PyTorch has on its path."""
    (programs := folder / "programs").mkdir()
    for name, words in {"torchrun": "-m torch.distributed.run", "python": ""}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec "{python}" {words} "$@"\n')
        (programs / name).chmod(0o755)
    return {"PATH": os.pathsep.join([str(programs), os.path.dirname(python), os.environ["PATH"]])}  # noqa: PTH120


ON_LOOPBACK = {
    "PET_RDZV_BACKEND": "c10d",
    "PET_RDZV_ENDPOINT": "127.0.0.1:0",
    "PET_LOCAL_ADDR": "127.0.0.1",
}
