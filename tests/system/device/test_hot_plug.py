# SPDX-License-Identifier: GPL-2.0-or-later
"""Hot plug into the kind of slot that libvirt makes."""

from dataclasses import replace

import pytest
from pvrdma_lab.machine.qemu import option
from support import assert_log_is_clean, datapaths, nodes_for, reboot_by, rping

# The root port is the only bridge, so its slot is on bus 1.
NIC = "0000:01:00.0"
RDMA = "0000:01:00.1"
BARS_OF_EACH = 3


def with_root_port(node, rank):
    """The node on q35, with an empty port and a second wire to its peer."""
    wire = (f"dgram,id=second,local.type=unix,local.path=second{rank},"
            f"remote.type=unix,remote.path=second{1 - rank}")
    return replace(node, arguments=(
        *node.arguments, "-machine", "q35", "-netdev", wire,
        "-device", "pcie-root-port,id=bridge"))


def plug(guest, option_rom):
    properties = "".join(f",{name}={option(value)}"
                         for name, value in guest.device.properties().items())
    nic = ("vmxnet3,netdev=second,addr=0.0,multifunction=on,"
           f"mac=52:54:00:78:00:0{guest.rank + 1}")
    if not option_rom:
        nic += ",romfile="
    for function in f"pvrdma,id=plugged,addr=0.1{properties}", nic:
        assert guest.qemu.hmp(f"device_add {function},bus=bridge") == ""


def assigned_bars(guest, function):
    """Each line is a BAR's start, end and flags. The seventh is the ROM's."""
    lines = guest.run(f"head -n 6 /sys/bus/pci/devices/{function}/resource")
    starts = [int(line.split()[0], 16) for line in lines.splitlines()]
    return [start for start in starts if start]


def bring_up_plugged(guest):
    # Linux has assigned what it can by the time that it tries a driver.
    guest.until(f"dmesg | grep -q 'vmw_pvrdma {RDMA}'")
    for function in NIC, RDMA:
        assert len(assigned_bars(guest, function)) == BARS_OF_EACH, (
            guest.run(f"dmesg | grep {function}"))
    guest.until("[ -e /sys/class/infiniband/vmw_pvrdma1 ]")
    guest.run(f"ip address add 10.8.0.{guest.rank + 1}/24 dev eth1\n"
              "ip link set eth1 up")
    guest.until("grep -qs ffff /sys/class/infiniband/vmw_pvrdma1/ports/1/"
                "gids/*")


def assert_plugged_devices_work(pair):
    def received(guest):
        return guest.qemu.qmp("qom-get", path="plugged", property="rx-packets")

    for guest in pair:
        bring_up_plugged(guest)
    before = {guest: received(guest) for guest in pair}
    rping(pair, address="10.8.0.1")
    for guest in pair:
        assert received(guest) > before[guest]
        assert_log_is_clean(guest)


@pytest.fixture
def plugged(boot, datapath):
    """An option ROM takes some of the port's addresses, so one NIC has one."""
    nodes = [with_root_port(node, rank)
             for rank, node in enumerate(nodes_for(datapath))]
    pair = server, client = boot(nodes)
    plug(server, option_rom=True)
    plug(client, option_rom=False)
    return pair


@datapaths("ethernet", long="local")
def test_behind_a_default_root_port(plugged):
    assert_plugged_devices_work(plugged)


@datapaths("", long="ethernet")
def test_reboot_after_the_hot_plug(plugged):
    """Now it is the firmware that places the BARs."""
    assert_plugged_devices_work(plugged)
    for guest in plugged:
        reboot_by(guest, lambda: guest.start("reboot -f"))
    assert_plugged_devices_work(plugged)
