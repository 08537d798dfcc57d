"""`stretto run --survive`: keeps torchrun from learning that a rank has failed.

As a program, it takes a folder and a command. It runs the command, writes its status into a file
that is named after the rank, and exits with 0. It runs beside every rank, so it must not import
PyTorch.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

_FOLDER = "TORCHELASTIC_STRETTO_STATUSES"


def folder_for_world(rank: int, size: int) -> str:
    """The folder of exit statuses, if this is the launcher's world under --survive, or else "".

    The world's set-up reads it to learn of a rank that has ended before it connected to any other.
    """
    is_launchers = [os.environ.get("RANK"), os.environ.get("WORLD_SIZE")] == [str(rank), str(size)]
    return os.environ.get(_FOLDER, "") if is_launchers else ""


def _describe(status: int) -> str:
    if status > 0:
        return f"exited with the status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def report(folder: Path) -> int:
    """Says which ranks of this host were lost, and returns the launcher's exit status."""
    statuses = sorted((int(file.name), int(file.read_text())) for file in folder.iterdir())
    lost = [f"rank {rank} {_describe(status)}" for rank, status in statuses if status != 0]
    finished = len(statuses) - len(lost)
    if lost:
        print(
            f"stretto run: ranks that finished on this host: {finished} of {len(statuses)}. "
            f"Lost: {'; '.join(lost)}.",
            file=sys.stderr,
        )
    return 0 if finished else 1


def main() -> None:
    folder, *command = sys.argv[1:]
    rank = os.environ["RANK"]
    # torchrun and terminals signal the whole process group, so the rank gets these by itself.
    for number in (
        signal.SIGTERM,
        signal.SIGINT,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGUSR1,
        signal.SIGUSR2,
    ):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    Path(folder, rank).unlink(missing_ok=True)  # torchrun restarts all ranks when a host joins.
    try:
        status = subprocess.call(command, env=os.environ | {_FOLDER: folder}, close_fds=False)
    except OSError as error:
        sys.exit(f"stretto run: cannot start {command[0]!r}: {error.strerror}")
    if status != 0:
        # One write, so that the lines of several ranks do not mix.
        sys.stderr.write(f"stretto run: rank {rank} {_describe(status)}\n")
    Path(folder, rank).write_text(str(status))


if __name__ == "__main__":
    main()
