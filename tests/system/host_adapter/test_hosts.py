# SPDX-License-Identifier: GPL-2.0-or-later
"""Two hosts' adapters, as two rxe devices with a veth pair between them."""

import subprocess
from pathlib import Path

import pytest
from pvrdma_lab import Node
from pvrdma_lab.host import run
from pvrdma_lab.machine.addresses import IPV4_GID
from pvrdma_lab.machine.qemu import wait_until
from support import assert_pingpong_passed, pingpong, ports, rping

pytestmark = pytest.mark.adapter

HOSTS = {"near": "10.66.0.1", "far": "10.66.0.2"}


@pytest.fixture
def hosts():
    run(["sh", "-ec", "ip link add near type veth peer name far" + "".join(f"""
        sysctl net.ipv4.conf.{name}.accept_local=1
        ip address add {address}/24 dev {name}
        ip link set {name} up
        rdma link add {name} type rxe netdev {name}"""
        for name, address in HOSTS.items())])
    yield
    run("ip link delete near".split())
    wait_until(lambda: not any(Path(f"/sys/class/infiniband/{name}").exists()
                               for name in HOSTS), "the adapters to go")


def frames_between_hosts():
    return int(Path("/sys/class/net/far/statistics/rx_packets").read_text())


def test_gid_map(hosts, boot):
    pair = boot([Node("ibverbs", name) for name in HOSTS])
    for guest in pair:
        guest.device.set("gid-map", " ".join(
            f"{peer.ip}={address}"
            for peer, address in zip(pair, HOSTS.values())))
    pingpong(pair)
    rping(pair)
    assert frames_between_hosts() > 1000


@pytest.mark.long
def test_path_mtu_above_the_host_ports(hosts, boot):
    """If it were allowed, small messages would pass and large ones fail."""
    guest, = boot([Node("ibverbs", "near", mtu=9000)])
    port = next(ports)
    command = f"ibv_rc_pingpong -g {IPV4_GID} -m 2048 -s 1 -n 1 -p {port}"
    serving = guest.start(command)
    guest.wait_listen(port, "tcp")
    guest.start(f"{command} {guest.ip}").result()
    assert "Failed to modify QP to RTR" in serving.result().output
    assert "raise the MTU of its interface" in guest.qemu.log_tail()
    pingpong([guest] * 2, flags="-m 1024")


def test_old_command_line_reaches_a_plain_program(hosts, boot):
    """netdev implies native addresses. The tools meet over a second NIC."""
    guest, = boot([Node(
        "ibverbs", "near",
        properties={"ibport": "1", "netdev": "near",
                    "mad-chardev": "mads", "dev-caps-max-qp": "100"},
        arguments=("-chardev", "null,id=mads", "-netdev", "user,id=user",
                   "-device", "virtio-net-pci,netdev=user,romfile="))])
    assert guest.qemu.log_tail().count("mad-chardev is ignored") == 1
    guest.qemu.qmp("query-status")      # events come only after a greeting
    far_mac = Path("/sys/class/net/far/address").read_text().strip()
    guest.run(f"""
        modprobe virtio_net
        ip link set eth1 up
        ip address add 10.0.2.15/24 dev eth1
        ip address add {HOSTS['near']}/24 dev eth0
        ip neighbour add {HOSTS['far']} lladdr {far_mac} dev eth0""")
    guest.until("grep -q ffff /sys/class/infiniband/*/ports/1/gids/3")
    guest.qemu.qmp("query-status")
    assert guest.qemu.events[-1]["data"] == {
        "netdev": "near", "gid-status": True, "subnet-prefix": 0,
        "interface-id": int.from_bytes(b"\0\0\xff\xff\x0a\x42\0\1", "little")}

    for kind in "rc", "ud":
        command = f"ibv_{kind}_pingpong -c -s 1000 -n 100 -p {next(ports)}"
        with subprocess.Popen([*command.split(), "-d", "far", "-g", "1", "-e"],
                              stdout=subprocess.PIPE, text=True) as plain:
            try:
                wait_until(lambda: command[-5:] in run(["ss", "-ltn"]), "it")
                called = guest.run(f"{command} -g 3 -e 10.0.2.2")
                served, _ = plain.communicate(timeout=60)
                assert_pingpong_passed(served, called)
            finally:
                plain.kill()
    assert frames_between_hosts() > 200
