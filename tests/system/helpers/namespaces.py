# SPDX-License-Identifier: GPL-2.0-or-later
"""Hosts that are made of network namespaces, with taps and bridges.

Each host has two cables to one switch. The guests' Ethernet goes over one of
them, and the host's own traffic over the other.
"""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from pvrdma_lab.host import run
from pvrdma_lab.machine.qemu import wait_until

HOSTS_PREFIX = "10.55.0.0/24"
TAPS = 4


class Namespace:
    """It lasts until its process reads the end of its input."""

    def __init__(self, stack):
        self.process = stack.enter_context(subprocess.Popen(
            ["unshare", "--net", "cat"], stdin=subprocess.PIPE))
        self.path = Path(f"/proc/{self.process.pid}/ns/net")
        wait_until(lambda: not self.path.samefile("/proc/self/ns/net"),
                   "a network namespace")

    def run(self, script):
        return run(["nsenter", f"--net={self.path}", "sh", "-ec", script])


class Host(Namespace):
    def __init__(self, stack, switch, number):
        super().__init__(stack)
        self.ip = f"10.55.0.{number}"
        self._switch = switch
        self._port = f"hosts{number}"
        for network in "guests", "hosts":
            switch.run(f"""
                ip link add {network}{number} type veth \\
                    peer name {network} netns {self.process.pid}
                ip link set {network}{number} master {network} up""")
        self.run(f"""
            ip link set lo up
            ip address add {self.ip}/24 dev hosts
            ip link set hosts up
            ip link add name br0 up type bridge
            ip link set guests master br0 up
            for number in $(seq 0 {TAPS - 1}); do
                ip tuntap add wire$number mode tap
                ip link set wire$number master br0 up
            done""")

    def bytes_sent(self, cable):
        """The cable is guests or hosts."""
        for line in Path(f"/proc/{self.process.pid}/net/dev").open():
            name, *counters = line.split()
            if name == f"{cable}:":
                return int(counters[8])

    @contextlib.contextmanager
    def silenced(self):
        """The switch drops the host's own traffic, and tells nobody."""
        self._switch.run(f"ip link set {self._port} nomaster")
        yield
        self._switch.run(f"ip link set {self._port} master hosts")


@contextlib.contextmanager
def hosts(count):
    if os.geteuid() or not os.path.exists("/dev/net/tun"):
        pytest.skip("network namespaces with taps need root and /dev/net/tun")
    with contextlib.ExitStack() as stack:
        switch = Namespace(stack)
        switch.run("""
            ip link add name guests up type bridge
            ip link add name hosts up type bridge""")
        yield [Host(stack, switch, number + 1) for number in range(count)]
