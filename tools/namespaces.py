"""Hosts on one machine, for tests and benchmarks: network namespaces around their own switch."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

# The rates of the benchmarks' links.
LINKS = {"1gbit": "1gbit", "10gbit": "10gbit", "unshaped": None}

_CLONE_NEWNS = 0x20000
_CLONE_NEWNET = 0x40000000


class NotAllowedError(Exception):
    pass


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


def _limit(rate: str) -> str:
    return f"tbf rate {rate} burst 256kb latency 50ms"


def limit_own_link(rate: str) -> None:
    """For a process inside a host: how fast that host sends from now on."""
    _run(f"tc qdisc replace dev eth0 root {_limit(rate)}")


@dataclass
class Host:
    namespace: str
    address: str

    @property
    def enter(self) -> list[str]:
        """What goes before a command that is to run there."""
        return ["ip", "netns", "exec", self.namespace]

    def move_in(self) -> None:
        """Puts the calling thread on this host, with all threads that it starts from now on."""
        libc = ctypes.CDLL(None, use_errno=True)
        with Path("/run/netns", self.namespace).open() as file:
            if libc.setns(file.fileno(), _CLONE_NEWNET) != 0 or libc.unshare(_CLONE_NEWNS) != 0:
                raise OSError(ctypes.get_errno(), f"cannot enter {self.namespace}")
        # UCX finds the interfaces in /sys, which shows those of the namespace that mounted it.
        _run("mount --make-rslave /")
        _run("mount -t sysfs sysfs /sys")

    def write_launch_agent(self, folder: Path) -> Path:
        """A program with which Open MPI reaches this host, in place of ssh."""
        # Open MPI tells hosts apart by their names.
        enter = f"{' '.join(self.enter)} unshare -u"
        agent = folder / "agent"
        agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        return agent

    def cut_link(self) -> None:
        rules = "add table inet t; add chain inet t c { type filter hook input priority 0; }; "
        subprocess.run(
            [*self.enter, "nft", rules + "add rule inet t c iifname eth0 drop"], check=True
        )


@contextlib.contextmanager
def hosts(count: int, rate: str | None = None) -> Iterator[list[Host]]:
    """With a `rate` such as "1gbit", each host's link is that fast in each direction."""
    switch = f"stretto-{os.getpid()}"
    made = [Host(f"{switch}-{n}", f"10.77.0.{n}") for n in range(1, count + 1)]
    if not (shutil.which("ip") and shutil.which("tc") and shutil.which("nft")):
        raise NotAllowedError("network namespaces need iproute2 and nftables")
    with contextlib.ExitStack() as stack:
        try:
            for name in (switch, *(host.namespace for host in made)):
                _run(f"ip netns add {name}")
                stack.callback(_run, f"ip netns delete {name}")
                _run(f"ip -n {name} link set lo up")
            _run(f"ip -n {switch} link add switch up type bridge")
            for port, (name, address) in enumerate((h.namespace, h.address) for h in made):
                _run(f"ip -n {switch} link add p{port} type veth peer name eth0 netns {name}")
                _run(f"ip -n {switch} link set p{port} master switch up")
                _run(f"ip -n {name} address add {address}/24 dev eth0")
                _run(f"ip -n {name} link set eth0 up")
                if rate:
                    _run(f"tc -n {name} qdisc add dev eth0 root {_limit(rate)}")
                    _run(f"tc -n {switch} qdisc add dev p{port} root {_limit(rate)}")
        except subprocess.CalledProcessError as error:
            cause = error.stderr.decode().strip()
            raise NotAllowedError(f"network namespaces cannot be made here: {cause}") from None
        yield made
