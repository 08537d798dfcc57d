"""Trains a small transformer on 2 ranks, once on Gloo and once on Stretto, and compares them."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from text_file import read_text

MIN_BYTES = 65  # One sample, and the byte that follows it.


def train(backend: str, text: Path, steps: int) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [str(Path(__file__).with_name("train.py")), f"--backend={backend}", f"--steps={steps}"]
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "STRETTO_REPLACE_GLOO": "0"}
    command = [*torchrun, *script, str(text)]
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=False)
    if done.returncode != 0:
        sys.exit(f"training on {backend} failed")
    result: dict[str, float] = json.loads(done.stdout.splitlines()[-1])
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="?", help="default: Python's own help texts")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    try:
        if options.steps < 1:
            raise ValueError(f"--steps is {options.steps}, but must be at least 1")
        data = read_text(options.text, MIN_BYTES)
    except ValueError as error:
        parser.exit(2, f"{error}\n")
    print(f"Training on {len(data):,} bytes of {options.text or 'Python help'}", flush=True)
    with tempfile.NamedTemporaryFile() as copy:  # The file may be a pipe, which reads only once.
        Path(copy.name).write_bytes(data)
        gloo, ours = (train(name, Path(copy.name), options.steps) for name in ("gloo", "stretto"))
    print(f"\n{'backend':<10}{'step (ms)':>10}{'final loss':>12}")
    for name, result in (("gloo", gloo), ("stretto", ours)):
        print(f"{name:<10}{result['step_seconds'] * 1e3:>10.1f}{result['loss']:>12.5f}")
    agree = math.isclose(gloo["loss"], ours["loss"], rel_tol=1e-4)
    speed = gloo["step_seconds"] / ours["step_seconds"]
    print(f"\nThe losses {'agree' if agree else 'DISAGREE'}; Stretto's speed-up is {speed:.2f}x.")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
