# SPDX-License-Identifier: GPL-2.0-or-later
"""What a guest's administrator does to eth0, and how the port follows."""

import contextlib
import time

from programs import finish_ends, start_ends
from pvrdma_lab.machine.addresses import IPV4_GID, IPV6_GID
from pvrdma_lab.machine.qemu import wait_until
from support import by_ethernet, datapaths, pingpong, rping

OTHER_MAC = "52:54:00:77:01:99"
INBOX = "/dev/shm/steady-writes"


@contextlib.contextmanager
def link_down(guest):
    """Linux forgets a link's IPv6 addresses, so this gives them back."""
    port = f"/sys/class/infiniband/{guest.device.name}/ports/1"
    guest.run("ip link set eth0 down")
    guest.until(f"! grep -qs ^fd77 {port}/gids/{IPV6_GID}")
    yield
    guest.run("ip link set eth0 up")
    guest.until(f"grep -qs ffff {port}/gids/{IPV4_GID}")
    guest.run(f"ip address add {guest.ip6}/64 dev eth0")
    guest.until(f"grep -qs ^fd77 {port}/gids/{IPV6_GID}")
    guest.until(f"grep -q ACTIVE {port}/state")


def arrived(guest):
    """Return the number of the peer's last WRITE to reach this guest."""
    return int(guest.run(f"od -An -tu8 {INBOX}"))


def await_writes(guest):
    # One WRITE could be an old one, but the next shows that it was answered.
    goal = arrived(guest) + 2
    wait_until(lambda: arrived(guest) >= goal, f"WRITEs to {guest.name}")


def start_writing(pair):
    jobs = start_ends(pair, "steady-writes", INBOX)
    for guest in pair:
        guest.until(f"[ -s {INBOX} ]")
        await_writes(guest)
    return jobs


def assert_no_write_gets_through(server, client):
    """Check that no WRITE arrives for a second with the client's link down."""
    at_server, at_client = arrived(server), arrived(client)
    time.sleep(1)
    # The client's last WRITE may have been on the wire already.
    assert arrived(server) - at_server <= 1
    assert arrived(client) - at_client == 0


@datapaths("ethernet local", long="tcp to-rxe")
def test_link_down_pauses_traffic(pair):
    server, client = pair
    jobs = start_writing(pair)
    with link_down(client):
        assert_no_write_gets_through(server, client)
    for guest in pair:
        await_writes(guest)
    for guest in pair:
        guest.run(f"rm {INBOX}")
    finish_ends(jobs)
    rping(pair)


@datapaths("", long="ibverbs")
def test_link_down_ends_an_adapters_connections(pair):
    server, client = pair
    jobs = start_writing(pair)
    with link_down(client):
        assert_no_write_gets_through(server, client)
        for job in jobs:
            assert "completed in error" in job.result().output
    for guest in pair:
        guest.run(f"rm {INBOX}")
    rping(pair)
    pingpong(pair)


@datapaths("ethernet local", long="ibverbs")
@by_ethernet("local")
def test_mac_set_while_down(pair):
    server, client = pair
    # The second round gives the next test the guest that it expects.
    for mac in OTHER_MAC, client.mac:
        with link_down(client):
            client.run(f"ip link set eth0 address {mac}")
        server.run("ip neighbour flush dev eth0")
        for source, target in (server, client), (client, server):
            source.run(f"/.lab/busybox ping -c 1 -W 10 {target.ip}")
            rping([target, source], 5)
        assert mac in server.run(f"ip neighbour show {client.ip}")
        pingpong(pair, "ud", "-s 1000")


@datapaths("ethernet", long="local")
@by_ethernet("local")
def test_macvlan(pair):
    """Each end has an address on a MAC that is not the NIC's."""
    for number, guest in enumerate(pair, 1):
        guest.run(f"""
            ip link add shared link eth0 type macvlan mode bridge
            ip address add 10.9.0.{number}/24 dev shared
            ip link set shared up""")
        guest.until("grep -qs ffff:0a09 /sys/class/infiniband/*/ports/1/gids/*")
    rping(pair, address="10.9.0.1")
    for guest in pair:
        guest.run("ip link delete shared")
