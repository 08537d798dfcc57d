"""Connects the ranks of a group that spans hosts, through Gloo."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store


def _address_towards(host: str) -> str:
    """That of the interface which leads there, or "" if none but loopback does. Nothing is sent."""
    try:
        for family, kind, _, _, target in socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM):
            with socket.socket(family, kind) as probe:
                if probe.connect_ex(target) == 0:
                    own: str = probe.getsockname()[0]
                    if not ipaddress.ip_address(own).is_loopback:
                        return own
    except OSError:
        pass
    return ""


def _own_address(store: Any, rank: int, size: int) -> str:
    """On the store's own host its name may mean loopback, so there the way to a peer counts."""
    server = store
    while isinstance(server, PrefixStore):
        server = server.underlying_store
    host = getattr(server, "host", None) or os.environ.get("MASTER_ADDR")
    own = _address_towards(host) if host else ""
    store.set(f"address/{rank}", own)
    for other in range(0 if own else size):
        if theirs := store.get(f"address/{other}").decode():
            return _address_towards(theirs)
    return own


def _device(address: str) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return gloo.create_device(interface=names.split(",")[0], lazy_init=False)
    if address:
        return gloo.create_device(hostname=address, lazy_init=False)
    return gloo.create_default_device(lazy_init=False)


def _hear_all(store: Store, size: int) -> None:
    """Gloo would wait out the timeout for a rank that cannot connect, and name nobody."""
    for other in range(size):
        try:
            trouble = store.get(f"trouble/{other}").decode()
        except dist.DistError as error:
            trouble = f"rank {other} did not come to connect the hosts: {error}"
        if trouble:
            raise dist.DistBackendError(trouble)


def connect(store: Store, key: str, rank: int, size: int, timeout: timedelta) -> Any:
    gloo: Any = dist.ProcessGroupGloo
    store = PrefixStore(key, store)
    address = _own_address(store, rank, size)
    source = os.environ.get("GLOO_SOCKET_IFNAME") or address or "its host name"
    failure = f"rank {rank} could not connect to the other hosts from {source}"
    failure += "; GLOO_SOCKET_IFNAME chooses the interface."
    options, trouble = gloo._Options(), ""
    options._timeout, options._threads = timeout, 0
    try:
        options._devices = [_device(address)]
    except RuntimeError as error:
        trouble = f"{failure} {error}"
    store.set(f"trouble/{rank}", trouble)
    _hear_all(store, size)
    try:
        return gloo(store, rank, size, options)
    except RuntimeError as error:
        raise dist.DistBackendError(f"{failure} {error}") from None
