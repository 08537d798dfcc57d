"""The parts of a torchft job on loopback, for its test and its benchmark.

torchft's Manager listens on all interfaces, so these must run in a network namespace of their own.
"""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore
from torchft import Manager
from torchft.checkpointing.pg_transport import PGTransport
from torchft.coordination import LighthouseServer

LOOPBACK = "127.0.0.1"
_TIMEOUT = timedelta(seconds=60)


@contextlib.contextmanager
def servers(min_replicas: int, **options: int) -> Iterator[dict[str, str]]:
    """Runs the lighthouse and the replicas' common store, and gives the replicas' environment."""
    lighthouse = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=min_replicas, **options)
    store = TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
    port = lighthouse.address().rpartition(":")[2]
    try:
        yield os.environ | {
            "TORCHFT_LIGHTHOUSE": f"http://{LOOPBACK}:{port}",
            "MASTER_ADDR": LOOPBACK,
            "MASTER_PORT": str(store.port),
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
    finally:
        lighthouse.shutdown()


@contextlib.contextmanager
def manager(
    backend: str, replica: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> Iterator[Manager]:
    """For a replica of one process. A replica that joins late gets its state through the group."""
    shared = TCPStore(LOOPBACK, int(os.environ["MASTER_PORT"]))
    dist.init_process_group(
        backend, store=shared, rank=replica, world_size=replica + 1, enable_reconfigure=True
    )
    own = TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)

    def load(state: dict[str, dict[str, object]]) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    made = Manager(
        pg=dist.group.WORLD,
        load_state_dict=load,
        state_dict=lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr=LOOPBACK,
        store_port=own.port,
        replica_id=str(replica),
        hostname=LOOPBACK,
        checkpoint_transport=PGTransport(dist.group.WORLD, _TIMEOUT, torch.device("cpu")),
    )
    try:
        yield made
    finally:
        made.shutdown()
