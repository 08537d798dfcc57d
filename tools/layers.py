"""Checks that a folder uses only the layers below it, and that only one uses PyTorch."""

import re
import sys
from pathlib import Path

# From the bottom up. "stretto" is include/stretto, and the rest are folders of src.
LAYERS = [
    "stretto",
    "base",
    "kernels",
    "shm",
    "call",
    "record",
    "status",
    "sched",
    "group",
    "transport",
    "transport/shm",
    "transport/net",
    "transport/ucx",
    "p2p",
    "coll/shm",
    "coll/hier",
    "bootstrap",
    "comm",
    "watch",
    "cuda",
    "mpi",
    "pipeline",
    "embedding",
    "trace",
    "python",
    "torch",
]
_PYTORCH = re.compile(r"<(ATen|c10|torch)/")
_INCLUDE = re.compile(r"^#include (\S+)", re.MULTILINE)
_DECLARATION = re.compile(r"^(?:class|struct) (\w+);", re.MULTILINE)
_DEFINITION = re.compile(r"^(?:class|struct) (?:STRETTO_API )?(\w+)[^;(\n]*\{", re.MULTILINE)


def violations(root: Path) -> list[str]:
    files = {
        file: file.parent.relative_to(root / top).as_posix()
        for top in ("include", "src")
        for file in sorted((root / top).rglob("*.*"))
    }
    defined: dict[str, set[str]] = {}
    for file, layer in files.items():
        defined.setdefault(layer, set()).update(_DEFINITION.findall(file.read_text()))

    found = []
    for file, layer in files.items():
        if layer not in LAYERS:
            found.append(f"{file}: its folder is in no layer")
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for name in _INCLUDE.findall(file.read_text()):
            upward = name.startswith('"') and name[1:].rpartition("/")[0] not in allowed
            if upward or (layer != "torch" and _PYTORCH.match(name)):
                found.append(f"{file}: may not include {name}")
        # The public handles hide their state behind declarations, which is their purpose.
        if layer == "stretto":
            continue
        for name in _DECLARATION.findall(file.read_text()):
            if not any(name in defined.get(lower, ()) for lower in allowed):
                found.append(f"{file}: may not declare {name}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path())) or None)
