import os
import signal
import sys
from pathlib import Path

import pytest

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["OMP_NUM_THREADS"] = "1"
for name in ("REPLACE_GLOO", "TIMEOUT", "LOOSE_DTYPES", "TRACE", "PRETEND_HOSTS"):
    os.environ.pop(f"STRETTO_{name}", None)
sys.path += [str(Path(__file__).parents[2] / folder) for folder in ("examples", "tools")]


def pytest_sessionstart():
    # A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Ranks are forked from this process, and inherit it.
    import torch._dynamo  # noqa: F401

    from stretto import _adapter

    _adapter.load()


# Their tests run twice, unless they are marked `one_host`.
ALSO_ACROSS_HOSTS = ("calls", "clients", "streams", "pipeline_replicas", "embedding_loop")


def pytest_generate_tests(metafunc):
    twice = metafunc.module.__name__.removeprefix("test_") in ALSO_ACROSS_HOSTS
    if twice and not metafunc.definition.get_closest_marker("one_host"):
        metafunc.parametrize("_hosts", ["", "a,b,a,b"], ids=["one host", "hosts"], indirect=True)


@pytest.fixture(autouse=True)
def _hosts(request, monkeypatch):
    if hosts := getattr(request, "param", ""):
        monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)
