"""Checks that a folder includes only folders of earlier layers, and that only one uses PyTorch."""

import re
import sys
from pathlib import Path

LAYERS = [
    "stretto",
    "base",
    "kernels",
    "shm",
    "call",
    "record",
    "sched",
    "collectives",
    "hosts",
    "cuda",
    "comm",
    "mpi",
    "pipeline",
    "embedding",
    "trace",
    "python",
    "torch",
]
_PYTORCH = re.compile(r"<(ATen|c10|torch)/")


def violations(root: Path) -> list[str]:
    found = []
    for file in sorted([*root.glob("include/*/*"), *root.glob("src/*/*")]):
        folder = file.parent.name
        if folder not in LAYERS:
            found.append(f"{file}: its folder is in no layer")
            continue
        allowed = LAYERS[: LAYERS.index(folder) + 1]
        for name in re.findall(r"^#include (\S+)", file.read_text(), re.MULTILINE):
            upward = name.startswith('"') and name[1:].split("/")[0] not in allowed
            if upward or (folder != "torch" and _PYTORCH.match(name)):
                found.append(f"{file}: may not include {name}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path())) or None)
