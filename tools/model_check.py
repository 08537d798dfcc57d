"""Checks the model of the consensus with Spin, and shows that each broken rule fails the check."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = Path(__file__).parents[1] / "tests/model/consensus.pml"
# The definitions of each run, and whether Spin must find an error.
RUNS = [
    ("RANKS=3 BALLOTS=5 DEATHS=3", False),
    ("RANKS=4 BALLOTS=3 DEATHS=2", False),
    ("RANKS=4 BALLOTS=4 DEATHS=3 RELIABLE PROOF", False),
    ("RANKS=5 BALLOTS=3 DEATHS=2 RELIABLE", False),
    ("RANKS=3 BALLOTS=3 DEATHS=2 TIES_WIN", True),
    ("RANKS=3 BALLOTS=3 DEATHS=2 FORGETS_DEAD_VOTES", True),
    ("RANKS=3 BALLOTS=3 DEATHS=2 IGNORES_ACCEPTED", True),
]


def search(definitions: list[str]) -> str:
    """Returns the verifier's report."""
    # With unreliable links a rank may rightly wait for ever, so only the assertions count.
    options = [] if "RELIABLE" in definitions else ["-E"]
    commands = [
        ["spin", "-a", *(f"-D{definition}" for definition in definitions), MODEL.name],
        ["cc", "-O2", "-w", "-DSAFETY", "-DCOLLAPSE", "-DMEMLIM=8192", "-o", "pan", "pan.c"],
        ["./pan", "-m100000", "-w26", "-n", *options],
    ]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(MODEL, folder)
        for command in commands:
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            if done.returncode != 0:
                sys.exit(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def main() -> int:
    failures = 0
    for definitions, is_broken in RUNS:
        report = search(definitions.split())
        if is_broken:
            is_as_expected = "assertion violated" in report
        else:
            is_whole = not re.search("Search not completed|max search depth too small", report)
            is_as_expected = is_whole and "errors: 0" in report
        states = next(line for line in report.splitlines() if "states, stored" in line).split()[0]
        verdict = "a disagreement, as expected" if is_broken else "no error"
        print(
            f"{definitions}: {verdict if is_as_expected else report} ({states} states)", flush=True
        )
        failures += not is_as_expected
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
