import os
import signal
import sys
from pathlib import Path

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("STRETTO_REPLACE_GLOO", "STRETTO_TIMEOUT", "STRETTO_LOOSE_DTYPES", "STRETTO_TRACE"):
    os.environ.pop(name, None)
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("examples", "tools")]


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Ranks are forked from this process, and inherit it.
    import torch._dynamo  # noqa: F401
    from stretto import _adapter

    _adapter.load()
