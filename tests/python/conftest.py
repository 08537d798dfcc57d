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
    # Ranks are forked from this process, and inherit these imports.
    import torch._dynamo  # noqa: F401

    from stretto import _adapter, _backend, all_reduce  # noqa: F401

    _adapter.load()


# Their tests run twice, unless they are marked `one_host`.
ALSO_ACROSS_HOSTS = ("calls", "clients", "streams", "pipeline_replicas", "embedding_loop")
# The tests in the folder `failures` run on each of these, or on those that their mark names.
LAYOUTS = {"one host": "", "2+2": "a,a,b,b", "3+1": "a,a,a,b", "a rank a host": "a,b,c,d"}


def pytest_generate_tests(metafunc):
    test = metafunc.definition
    twice = metafunc.module.__name__.removeprefix("test_") in ALSO_ACROSS_HOSTS
    if test.path.parent.name == "failures":
        mark = test.get_closest_marker("layouts")
        names = mark.args if mark else list(LAYOUTS)
        metafunc.parametrize("_hosts", [LAYOUTS[name] for name in names], ids=names, indirect=True)
    elif twice and not test.get_closest_marker("one_host"):
        metafunc.parametrize("_hosts", ["", "a,b,a,b"], ids=["one host", "hosts"], indirect=True)


@pytest.fixture(autouse=True)
def _hosts(request, monkeypatch):
    if hosts := getattr(request, "param", ""):
        monkeypatch.setenv("STRETTO_PRETEND_HOSTS", hosts)
