"""Connects the ranks of a group that spans hosts, through Gloo."""

import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any, cast

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store


class ConnectError(Exception):
    """Its message completes a sentence that starts with the rank."""


def _address_towards(host: str) -> str:
    """The address of the interface that leads to `host`, or "" for loopback. Nothing is sent."""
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


def _address_towards_store(store: Any) -> str:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    host = getattr(store, "host", None) or os.environ.get("MASTER_ADDR")
    return _address_towards(host) if host else ""


def _interface() -> str:
    return os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]


def own_address(store: Store, peer: str) -> str:
    """The interface or address from which this rank reaches the other hosts, or "" if unknown.

    It is normally the one that leads to the store. On the store's own host that may be loopback, so
    there the route to `peer`, another rank's address, is used.
    """
    return _interface() or _address_towards_store(store) or (peer and _address_towards(peer))


class Connector:
    """The steps of making a ProcessGroupGloo. The adapter waits for all ranks between them."""

    def __init__(self, store: Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._gloo = cast(Any, dist.ProcessGroupGloo)  # Its type stub lacks the private options.
        self._options = self._gloo._Options()
        self._options._threads = 0
        self._source = ""
        self.address = _address_towards_store(store)

    def open_devices(self, addresses: list[str], count: int) -> None:
        """Opens `count` of Gloo's devices. `addresses` has every rank's `address`."""
        self._source = own_address(self._store, next(filter(None, addresses), ""))
        try:
            self._options._devices = [self._open_device() for _ in range(count)]
        except RuntimeError as error:
            raise self._failure(error) from None

    def _open_device(self) -> Any:
        if _interface():
            return self._gloo.create_device(interface=self._source, lazy_init=False)
        if self._source:
            return self._gloo.create_device(hostname=self._source, lazy_init=False)
        return self._gloo.create_default_device(lazy_init=False)

    def connect(self, key: str, limit: timedelta) -> Any:
        self._options._timeout = limit
        try:
            return self._gloo(PrefixStore(key, self._store), self._rank, self._size, self._options)
        except RuntimeError as error:
            # Closing the devices keeps a late peer from connecting to what has been given up.
            self._options._devices = []
            raise self._failure(error) from None

    def _failure(self, error: RuntimeError) -> ConnectError:
        return ConnectError(
            f"could not connect to the other hosts from {self._source or 'its host name'}; "
            f"GLOO_SOCKET_IFNAME chooses the interface. {error}"
        )
