"""Ranks that end, and links that are cut, with bytes on a slow link between network namespaces."""

import contextlib
import os
import re
import select
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

import namespaces
import pytest
import torch
import torch.distributed as dist
from ranks import all_gather_single, reduce_scatter_single
from world import (
    FIRST,
    KILLED,
    LAST,
    SIZE,
    all_but,
    die,
    fails,
    join,
    meet,
    post,
    rank,
    run_world,
    set_timeout,
    wait_for,
    wait_for_ranks,
)

import stretto

pytestmark = pytest.mark.layouts("2+2", "3+1", "a rank a host")

RATE = "50mbit"
# At that rate these elements take five seconds, and the victim dies after a fifth of a second.
COUNT = 8_000_000
BYTES_BEFORE_DEATH = 1_000_000


@pytest.fixture
def hosts(_hosts, monkeypatch):
    """Gives each rank's host: a namespace in place of each pretend host of the layout."""
    names = os.environ["STRETTO_PRETEND_HOSTS"].split(",")
    monkeypatch.delenv("STRETTO_PRETEND_HOSTS")
    distinct = sorted(set(names))
    with contextlib.ExitStack() as stack:
        try:
            made = stack.enter_context(namespaces.hosts(len(distinct), RATE))
        except namespaces.NotAllowedError as error:
            pytest.skip(str(error))
        # Newer kernels let a socket's buffer grow to 32 MiB. It could then take a whole message for
        # a receiver that is stopped, and the send would succeed.
        for host in made:
            limit = "echo 4096 131072 6291456 > /proc/sys/net/ipv4/tcp_rmem"
            subprocess.run([*host.enter, "sh", "-c", limit], check=True)
        yield [made[distinct.index(name)] for name in names]


def bytes_on_own_link():
    for line in Path("/proc/thread-self/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == "eth0":
            received, sent = counters.split()[0], counters.split()[8]
            return int(received) + int(sent)
    raise LookupError("this process is not in a host's namespace")


def in_mid_transfer(action):
    enough = bytes_on_own_link() + BYTES_BEFORE_DEATH

    def watch():
        while bytes_on_own_link() < enough:
            time.sleep(0.005)
        action()

    threading.Thread(target=watch).start()


def kill_during(call, victim, hosts, involved=range(SIZE)):
    def body():
        x = torch.ones(COUNT)
        if rank() == victim:
            in_mid_transfer(die)
            call(x)
            threading.Event().wait()
        elif rank() in involved:
            with fails(f"rank {victim} died"):
                call(x)

    run_world(body, leavers={victim: KILLED}, hosts=hosts)


COLLECTIVES = {
    "all_reduce": dist.all_reduce,
    "asynchronous all_reduce": lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
    "broadcast": lambda x: dist.broadcast(x, FIRST),
    "all_gather": lambda x: all_gather_single(torch.empty(COUNT), x[: COUNT // SIZE]),
    "reduce_scatter": lambda x: reduce_scatter_single(torch.empty(COUNT // SIZE), x),
    "all_to_all": lambda x: dist.all_to_all_single(torch.empty(COUNT), x),
}
# Only in a broadcast do the victims differ in kind: the first rank sends and the last receives.
VICTIMS = [*((name, LAST) for name in COLLECTIVES), ("all_reduce", FIRST), ("broadcast", FIRST)]


@pytest.mark.parametrize(("name", "victim"), VICTIMS)
def test_a_rank_killed_in_mid_collective_is_named_on_all(hosts, name, victim):
    def call(x):
        COLLECTIVES[name](x)
        dist.barrier()  # A rank may finish a collective without the victim's remaining bytes.

    kill_during(call, victim, hosts)


@pytest.mark.parametrize(
    ("victim", "source"),
    [(FIRST, FIRST), (FIRST, None), (LAST, FIRST)],
    ids=["sender", "sender to a receive from any source", "receiver"],
)
def test_a_rank_killed_in_mid_message_is_named_on_its_peer(hosts, victim, source):
    def call(x):
        if rank() == FIRST:
            dist.send(x, LAST)
        else:
            dist.recv(x, source)

    kill_during(call, victim, hosts, involved=(FIRST, LAST))


def test_a_rank_that_dies_between_calls_is_named_though_its_child_lives(hosts):
    def body():
        if rank() == LAST and os.fork() == 0:
            wait_for_ranks("finished", all_but(LAST))
            os._exit(0)
        if rank() == LAST:
            die()
        with fails(r"rank 3 died \(killed or crashed\), so all_reduce"):
            dist.all_reduce(torch.ones(10_000))

    run_world(body, leavers={LAST: KILLED}, hosts=hosts)


@pytest.mark.layouts("2+2")
def test_a_cut_link_names_the_hosts(hosts):
    def body():
        set_timeout(3)
        meet("ready")
        if rank() == LAST:
            threading.Timer(0.3, hosts[LAST].cut_link).start()
        with fails("timed out after 3 s.*the link is cut") as caught:
            while True:
                dist.all_reduce(torch.ones(100_000))
        assert '" (ranks 0-1)' in str(caught.value) and '" (ranks 2-3)' in str(caught.value)

    run_world(body, hosts=hosts)


@pytest.mark.layouts("2+2", "3+1")
def test_after_a_cut_only_a_majority_shrinks(hosts):
    majority = [other for other in range(SIZE) if hosts.count(hosts[other]) > SIZE / 2]

    def body():
        set_timeout(1)
        meet("ready")
        if rank() == LAST:
            hosts[LAST].cut_link()
        meet("cut")
        with fails("timed out"):
            while True:  # The link is cut in one direction, so one barrier may still finish.
                dist.barrier()
        if rank() in majority:
            group = stretto.shrink()
            assert dist.get_process_group_ranks(group) == majority
            set_timeout(60, group)
            dist.barrier(group)
        else:
            with fails("cannot go on without a majority"):
                stretto.shrink()

    run_world(body, hosts=hosts)


def connections_to(host):
    for descriptor in sorted(map(int, os.listdir("/proc/self/fd"))):  # noqa: PTH208
        with contextlib.suppress(OSError):
            connection = socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM)
            with connection:
                if connection.getpeername()[:1] == (host.address,):
                    yield connection.dup()


@pytest.mark.engines("gloo")
@pytest.mark.layouts("a rank a host")
@pytest.mark.parametrize("which", [0, 1])
def test_the_loss_of_the_connection_in_either_direction_is_noticed(hosts, which):
    def body():
        if rank() == LAST:
            both = list(connections_to(hosts[FIRST]))
            assert len(both) == 2
            both[which].shutdown(socket.SHUT_RDWR)
            for connection in both:
                connection.close()
        elif rank() == FIRST:
            with fails("rank 3 died"):
                dist.recv(torch.ones(1), LAST)

    run_world(body, hosts=hosts)


def broadcast(x):
    dist.broadcast(x, FIRST)


@pytest.mark.layouts("3+1")
def test_a_receiver_that_stops_in_mid_broadcast_is_named(hosts):
    def body():
        if rank() == LAST:
            in_mid_transfer(lambda: os.kill(os.getpid(), signal.SIGSTOP))
        if rank() == FIRST:
            set_timeout(3)
        with fails("rank 0 timed out .* waiting for rank 3" if rank() == FIRST else None):
            broadcast(torch.ones(COUNT))
        if rank() == FIRST:
            os.kill(int(wait_for(f"started {LAST}")), signal.SIGCONT)

    run_world(body, hosts=hosts)


def message(x):
    if rank() == FIRST:
        dist.send(x, LAST)
    elif rank() == LAST:
        dist.recv(x, FIRST)


@pytest.mark.layouts("2+2")
@pytest.mark.parametrize("rendezvous", ["", "1k"], ids=["default", "UCX's rendezvous"])
@pytest.mark.parametrize("stopped", [FIRST, LAST], ids=["sender stops", "receiver stops"])
def test_a_failed_transfer_leaves_the_tensors_alone(hosts, monkeypatch, stopped, rendezvous):
    """The stopped rank goes on after its peer has raised, and has taken its tensor back."""
    if rendezvous and os.environ["STRETTO_NETWORK"] != "ucx":
        pytest.skip("the setting is UCX's")
    if rendezvous:
        monkeypatch.setenv("UCX_RNDV_THRESH", rendezvous)

    def body():
        other_group = dist.new_group()
        if rank() not in (FIRST, LAST):
            return
        x = torch.full((COUNT,), 1.0 if rank() == FIRST else 0.0)
        if rank() == stopped:
            in_mid_transfer(lambda: os.kill(os.getpid(), signal.SIGSTOP))
        else:
            set_timeout(2)
        with fails():
            message(x)
        if rank() == stopped:
            assert x.min() >= 0  # Nothing has come from the sender's tensor after its error.
            return post("the stopped rank has failed")
        x.fill_(-1)
        # Whether a transfer had to be cut off depends on what the sockets could take.
        set_timeout(1, other_group)
        with fails(f"rank {stopped} was disconnected|timed out .* waiting for rank {stopped}"):
            dist.recv(torch.ones(1), stopped, other_group)
        os.kill(int(wait_for(f"started {stopped}")), signal.SIGCONT)
        wait_for("the stopped rank has failed")
        time.sleep(1)  # What that rank had handed to its kernel arrives.
        assert x.min() == x.max() == -1

    run_world(body, hosts=hosts)


def polls_a_socket_for_writing():
    for file in Path("/proc/self/fdinfo").iterdir():
        with contextlib.suppress(FileNotFoundError):
            masks = re.findall(r"^tfd: +\d+ events: +(\w+)", file.read_text(), re.M)
            if any(int(mask, 16) & select.EPOLLOUT for mask in masks):
                return True
    return False


@pytest.mark.engines("ucx")
@pytest.mark.layouts("2+2", "a rank a host")
def test_a_cancelled_send_does_not_leave_ucx_spinning(hosts, monkeypatch):
    """In that state, UCX also uses freed memory as soon as the peer closes its endpoint."""
    # With these, a zero-copy send is always cut off half-written.
    for name in ("UCX_TCP_SNDBUF", "UCX_TCP_RCVBUF", "UCX_ZCOPY_THRESH"):
        monkeypatch.setenv(name, "64k")

    def body():
        x = torch.ones(COUNT)
        if rank() == LAST:
            in_mid_transfer(lambda: os.kill(os.getpid(), signal.SIGSTOP))
            with fails():
                message(x)
        elif rank() == FIRST:
            set_timeout(2)
            with fails():
                message(x)
            assert polls_a_socket_for_writing()
            os.kill(int(wait_for(f"started {LAST}")), signal.SIGCONT)
            while polls_a_socket_for_writing():
                time.sleep(0.01)

    run_world(body, hosts=hosts)


@pytest.mark.engines("ucx")
@pytest.mark.layouts("2+2")
def test_an_interface_that_does_not_reach_the_peers_is_named_on_all(hosts):
    def body():
        if rank() == LAST:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        with fails("rank 3 could not connect to rank 0 from lo.*GLOO_SOCKET_IFNAME"):
            join()

    run_world(body, hosts=hosts, joined=False)


def receive_what_the_first_rank_sends(call):
    """Returns at once on the first rank, while the kernel still holds much of the data."""
    expected = torch.arange(1_000_000.0)
    x = expected.clone() if rank() == FIRST else torch.zeros_like(expected)
    call(x)
    if call is broadcast or rank() == LAST:
        assert torch.equal(x, expected)


@pytest.mark.parametrize("call", [broadcast, message])
def test_after_os_exit_a_finished_calls_data_is_delivered_or_the_receiver_is_told(hosts, call):
    def body():
        try:
            receive_what_the_first_rank_sends(call)
        except dist.DistBackendError as error:
            assert rank() != FIRST and "rank 0 died" in str(error)
        if rank() == FIRST:
            os._exit(0)

    run_world(body, leavers={FIRST: 0}, hosts=hosts)


@pytest.mark.parametrize("call", [broadcast, message])
def test_after_a_normal_exit_a_finished_calls_data_is_delivered(hosts, call):
    run_world(lambda: receive_what_the_first_rank_sends(call), leavers={FIRST: 0}, hosts=hosts)
